"""`inspect`: the plan that `reinit` would carry out, with each tensor's present standard deviation."""

import math
from dataclasses import replace

import numpy as np

from onnxinit.draw.rules import DEFAULT_SLOPE, FactorType, FanRule, RndType, Scheme
from onnxinit.graph.stored import Stored
from onnxinit.init.plan import make_plan
from onnxinit.init.report import report
from onnxinit.ops.facts import Role
from onnxinit.options import Options, Patterns
from onnxinit.passes.order import COMPLETING, edits
from onnxinit.pipeline.family import Member
from onnxinit.pipeline.public import public
from onnxinit.results.rewrites import Inspection
from onnxinit.storage.load import ModelLike
from onnxinit.structure.unscaled import Unscaled
from onnxinit.verdicts.findings import Finding


@public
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
    """Return each stored tensor's role, fans, standard deviation and verdict. Nothing is run or written.

    Example: `[each.name for each in onnxinit.inspect("model.onnx").tensors if each.evidence == "assumed"]`
    """
    return inspect_file(Member.alone(model, Options.of(locals())))


def inspect_file(member: Member) -> Inspection:
    """The steps of `inspect`, for a lone file or for one of several."""
    job = member.load()
    job.run([*COMPLETING, *edits(job.options)])
    selection = job.selection
    member.require_patterns_used()
    plan = make_plan(selection, job.options)
    rows = zip(report(plan), job.analysis.findings, strict=True)
    tensors = tuple(replace(row, spread=_std(finding.stored), labels=_labels(finding)) for row, finding in rows)
    return Inspection(job.model.path, plan.rule, tensors, selection.learned_remaining)


def _labels(finding: Finding) -> tuple[str, ...] | None:
    if finding.verdict.role is not Role.LABEL:
        return None
    values = finding.stored.read().tolist()
    return tuple(value.decode(errors="replace") if isinstance(value, bytes) else str(value) for value in values)


def _std(stored: Stored) -> float | None:
    if stored.absent or stored.size < 2 or stored.dtype.kind in "Oc":
        return None
    with np.errstate(all="ignore"):
        values = Unscaled(stored).sample().astype(np.float64)
        values -= values.mean()  # in place, which takes half the time of `std`
        std = math.sqrt(np.square(values, out=values).mean())
    return std if math.isfinite(std) else None
