"""`inspect`: the plan that `reinit` would carry out, with each tensor's present spread."""

import math
from dataclasses import replace

import numpy as np

from onnxinit.draw.rules import DEFAULT_SLOPE, FactorType, FanRule, RndType, Scheme, checked_slope, resolve
from onnxinit.graph.stored import Stored
from onnxinit.init.choice import Choice, Patterns
from onnxinit.init.plan import make_plan, report
from onnxinit.ops.facts import Role
from onnxinit.pipeline.family import Member
from onnxinit.results import Inspection
from onnxinit.storage.load import ModelLike, load
from onnxinit.structure.unscaled import Unscaled
from onnxinit.verdicts.findings import Finding


def inspect(
    model: ModelLike,
    *,
    kaiming: bool = False,
    scheme: Scheme | None = None,
    rnd_type: RndType | None = None,
    factor_type: FactorType | None = None,
    magnitude: float | None = None,
    fan_rule: FanRule = "shape",
    slope: float = DEFAULT_SLOPE,
    only: Patterns | None = None,
    keep: Patterns = (),
    op_types: Patterns | None = None,
    learned: Patterns = (),
    without_data: bool = False,
) -> Inspection:
    """Return each stored tensor's role, fans, spread and verdict. Nothing is run or written.

    Example: `[each.name for each in onnxinit.inspect("model.onnx").tensors if each.evidence == "assumed"]`
    """
    rule = resolve(
        scheme=scheme, kaiming=kaiming, rnd_type=rnd_type, factor_type=factor_type, magnitude=magnitude,
        fan_rule=fan_rule, slope=checked_slope(slope),
    )  # fmt: skip
    loaded = load(model, without_data)
    prepared = Member.of(model, Choice(only, keep, op_types, learned)).prepare(loaded, must_change=False)
    rows = zip(report(make_plan(prepared, rule, 0, slope)), prepared.analysis.findings, strict=True)
    tensors = tuple(replace(row, spread=_spread(finding.stored), labels=_labels(finding)) for row, finding in rows)
    return Inspection(loaded.path, rule, tensors, prepared.learned_remaining)


def _labels(finding: Finding) -> tuple[str, ...] | None:
    if finding.verdict.role is not Role.LABEL:
        return None
    values = finding.stored.read().tolist()
    return tuple(value.decode(errors="replace") if isinstance(value, bytes) else str(value) for value in values)


def _spread(stored: Stored) -> float | None:
    if stored.absent or stored.size < 2 or stored.dtype.kind in "Oc":
        return None
    with np.errstate(all="ignore"):
        values = Unscaled(stored).sample().astype(np.float64)
        values -= values.mean()  # in place, which takes half the time of `std`
        spread = math.sqrt(np.square(values, out=values).mean())
    return spread if math.isfinite(spread) else None
