"""Decide what each chosen tensor becomes. The plan that is printed is the plan that is carried out."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from onnxinit.draw.overlays import Along, ChannelAffine, Sparse, period_for
from onnxinit.draw.rules import Rule
from onnxinit.draw.values import Draw, Orthogonal
from onnxinit.errors import OnnxInitError
from onnxinit.graph import walks
from onnxinit.graph.nodes import Node, origin
from onnxinit.graph.stored import Stored
from onnxinit.init.prepare import Prepared
from onnxinit.ops.facts import COUNTED, DRAWN, Role, Trait
from onnxinit.results import Action, TensorReport
from onnxinit.storage.tensors import name_of
from onnxinit.structure.inherited import Inherited
from onnxinit.structure.residuals import branch_ends
from onnxinit.structure.unscaled import Unscaled
from onnxinit.verdicts.findings import NEUTRAL, Finding

SMALL_STD = 0.02  # for position tables and class tokens, as in BERT and ViT
MAX_VARIANCE_JITTER = 0.4  # a truncated normal of this std stays above -1, so a variance stays positive
MAX_ORTHOGONAL_VALUES = 2**29  # Llama 3 8B's embedding fits
PIXEL_PEAK = 250  # Every rule assumes inputs near 1. A layer that reads larger ones was trained to divide them.
LSTM_BIAS, FORGET_REASON = 3, "an LSTM's bias, with its forget gates set"
LEAKY_RELU_ALPHA = 0.01  # the operator's default
_CARRIERS = {Role.WEIGHT, Role.SCALE, Role.FACTOR}  # any of which, at zero, silences a branch
_NOT_DRAWN = {Role.CODING, *COUNTED}
_JITTERED = {Role.BIAS, Role.SCALE, Role.VARIANCE, Role.FACTOR}


class ChannelScales(NamedTuple):
    """The sizes of a quantized weight's channels, which its scales carry so that each channel uses all its levels."""

    of_weight: Along
    of_scales: Along


@dataclass
class Plan:
    """A draw for each chosen tensor. Nothing has been written to the model yet."""

    prepared: Prepared
    rule: Rule
    seed: int
    slope: float
    draws: dict[Finding, Draw] = field(default_factory=dict)  # scales and zero points follow from these
    reasons: dict[Finding, str] = field(default_factory=dict)  # where there is more to say than the verdict does
    settled: set[Finding] = field(default_factory=set)  # They repeat an earlier file's draws, and must not change.
    channel_scales: dict[Finding, ChannelScales] = field(default_factory=dict)

    def key(self, finding: Finding) -> str:
        return f"{self.seed}/{self.prepared.identity(finding.stored).table}"

    def scale(self, finding: Finding, gain: float) -> None:
        draw = self.draws[finding]
        self.draws[finding] = replace(draw, mean=draw.mean * gain, std=draw.std * gain)

    def real(self, finding: Finding) -> Draw:
        """Its values with the part that its scales carry."""
        draw, scales = self.draws[finding], self.channel_scales.get(finding)
        return replace(draw, affines=(*draw.affines, ChannelAffine(scales.of_weight))) if scales else draw

    def by_identity(self) -> dict[str, Draw]:
        """The draws for later files to repeat."""
        identities = ((self.prepared.identity(each.stored), self.real(each)) for each in reversed(self.draws))
        return {identity.table: draw.transpose() if identity.transposed else draw for identity, draw in identities}


def make_plan(prepared: Prepared, rule: Rule, seed: int, slope: float, earlier: Mapping[str, Draw] = {}) -> Plan:
    """`earlier` has the draws of the files before this one, by identity."""
    plan, findings = Plan(prepared, rule, seed, slope), prepared.analysis.findings
    both_ways = prepared.transposed | {tie.table for tie in prepared.ties.values() if tie.transposed}
    # The first tensor of each identity gives the fans to all, whether or not it is chosen itself.
    firsts: dict[str, Finding] = {}
    for finding in sorted(findings, key=lambda each: each.stored.key in prepared.ties):
        if finding.verdict.learned:
            firsts.setdefault(prepared.identity(finding.stored).table, finding)
    for finding in findings:
        role, (identity, transposed) = finding.verdict.role, prepared.identity(finding.stored)
        if finding not in prepared.chosen or role in _NOT_DRAWN or finding.verdict.refusal:
            continue
        first = firsts[identity]
        if finding.stored.size == 1 and role is not Role.DATA:  # A lone number may recur in another role.
            draw = _draw(plan, finding)
        elif identity in earlier:
            draw, plan.reasons[finding] = earlier[identity], f"shared with {identity}"
            plan.settled.add(finding)
        else:
            first = first if first.verdict.role in DRAWN and role in DRAWN else finding
            draw = _draw(plan, first)
            draw = draw.transposable(first.stored.shape) if identity in both_ways else draw
            draw = draw.transpose() if prepared.identity(first.stored).transposed else draw
            if first.stored is not finding.stored:
                plan.reasons[finding] = f"tied to {first.stored.name}"
        plan.draws[finding] = draw.transpose() if transposed else draw
    return plan


def _draw(plan: Plan, finding: Finding) -> Draw:
    role, key = finding.verdict.role, plan.key(finding)
    if finding.stored.dtype.kind == "b" and role is not Role.FACTOR:  # True where it is positive
        return Draw(0, 1, "uniform", key)
    if role in DRAWN:
        return _with_zeros(_weight(plan, finding), finding.stored, plan.prepared.form(finding.stored))
    if role is Role.DATA and plan.prepared.form(finding.stored).positive:  # perhaps a scale, or a variance
        return Draw(1, SMALL_STD, "uniform", key)
    if role is Role.DATA:
        return Draw(0, SMALL_STD, "gaussian", key)
    return Draw(NEUTRAL[role] if role in NEUTRAL else plan.slope * _slope_sign(finding))


def _with_zeros(draw: Draw, stored: Stored, form: Inherited) -> Draw:
    if form.padding_rows:
        gains = np.ones(stored.shape[0], np.float32)
        gains[list(form.padding_rows)] = 0
        draw = replace(draw, affines=(ChannelAffine(Along(gains, form.row_values)),))
    return replace(draw, sparse=Sparse(*form.sparse)) if form.sparse else draw


def make_compressible(plan: Plan) -> None:
    if plan.rule.rnd_type == "orthogonal":
        raise OnnxInitError("A matrix cannot be both orthogonal and --compressible. Choose another --scheme.")
    for finding, draw in plan.draws.items():
        stored = finding.stored  # A copy in half precision must get the same period.
        plan.draws[finding] = replace(draw, period=period_for(stored.size, max(stored.dtype.itemsize, 4)))


def _slope_sign(finding: Finding) -> int:
    """A PReLU that is spelled out may store minus its slope."""
    use = finding.uses[0]
    sign = walks.slope_sign(use.end.node) if use.end.node and use.end.slot >= 0 else None
    return 1 if sign is None else sign * (-1) ** sum(node.has(Trait.NEGATES) for node in use.between)


def zero_residuals(plan: Plan) -> int:
    analysis, carriers = plan.prepared.analysis, dict[Node, Finding]()
    for finding in analysis.findings:
        if finding.verdict.learned and finding.verdict.role in _CARRIERS and len(finding.readers) == 1:
            carriers.setdefault(finding.readers[0], finding)
    ends = [carriers[node] for node in branch_ends(analysis.graph, carriers) if carriers[node] in plan.draws]
    for finding in set(ends) - plan.settled:
        plan.draws[finding], plan.reasons[finding] = Draw(), "ends a residual branch"
    return len(ends)


def open_forget_gates(plan: Plan, value: float) -> int:
    """Set the input's half of each forget gate's bias, as MXNet's LSTMBias does, and return how many LSTMs have one."""
    if not math.isfinite(value):
        raise OnnxInitError(f"The forget bias must be finite, not {value}. MXNet's default is 1.")
    biases = {each.stored: each for each in plan.draws if each not in plan.settled}
    cells = [node for node in plan.prepared.analysis.graph.nodes if node.has(Trait.FORGETS)]
    for node in (node for node in cells if origin(node.input(1)) in biases or origin(node.input(LSTM_BIAS)) in biases):
        stored, hidden = origin(node.input(LSTM_BIAS)), node.attribute("hidden_size", 0)
        finding = biases.get(stored) if stored else None
        if (
            not stored
            or not finding
            or stored.shape[-1] != 8 * hidden
            or any(not each.has(Trait.FORGETS) for each in finding.readers)
        ):
            raise OnnxInitError(
                f"{node.name!r} has no one chosen bias of its own for --forget-bias. Leave it out with --keep."
            )
        shifts = Along(np.eye(8)[2] * value, hidden)
        plan.draws[finding], plan.reasons[finding] = (
            Draw(affines=(ChannelAffine(Along(np.ones(8), hidden), shifts),)),
            FORGET_REASON,
        )
    opened = sum(reason is FORGET_REASON for reason in plan.reasons.values())
    if not opened and not plan.prepared.prefix:
        raise OnnxInitError("--forget-bias needs an LSTM among the chosen layers, and there is none. Leave it out.")
    return opened


def checked_jitter(std: float) -> float:
    if not 0 <= std < math.inf:
        raise OnnxInitError(f"The jitter must be finite and not negative, not {std}. Try --jitter 0.01.")
    return float(std)


def add_jitter(plan: Plan, std: float) -> None:
    quantized_inputs = plan.prepared.analysis.quantization.of_tensor
    for finding, draw in plan.draws.items():
        role, is_real = finding.verdict.role, finding.stored.is_float or finding.stored in quantized_inputs
        is_exponent = any(node.has(Trait.RAISES) for node in finding.readers)
        is_lone_attribute = not finding.stored.shape and finding.uses[0].slot < 0
        if std and role in _JITTERED and is_real and not (is_exponent or is_lone_attribute or finding in plan.reasons):
            bounded = Draw(draw.mean, min(std, MAX_VARIANCE_JITTER), "truncated", plan.key(finding))
            plan.draws[finding] = bounded if role is Role.VARIANCE else Draw(draw.mean, std, key=plan.key(finding))


def report(plan: Plan, replaced: Action | None = None) -> tuple[TensorReport, ...]:
    rows = []
    for finding in plan.prepared.analysis.findings:
        stored, verdict, draw = finding.stored, finding.verdict, plan.draws.get(finding)
        action: Action = replaced or ("drawn" if draw and draw.std and verdict.role not in _JITTERED else "reset")
        sparse = draw.sparse if draw else None
        reason, evidence = plan.reasons.get(finding, verdict.reason), verdict.evidence
        reason += f", {sparse.kept}:{sparse.group} sparse" if sparse and sparse.group > 1 else ""
        if refusal := plan.prepared.refusal(finding):
            action, reason = "refused", refusal
        elif finding not in plan.prepared.chosen:
            action = "kept"
            reason, evidence = ("learned, but not chosen", "user") if verdict.learned else (reason, evidence)
        fan_in, fan_out = plan.rule.fans(verdict.layout.fans) if verdict.layout else (None, None)
        mean, std = plan.real(finding).moments() if draw and not replaced else (None, None)
        layer = next((node.name for node in finding.layers[:1]), None) if verdict.learned else None
        rows.append(
            TensorReport(stored.name, stored.shape, name_of(stored.data_type), stored.size, verdict.role.value, layer,
                         verdict.learned, action, reason, fan_in, fan_out, mean, std, evidence=evidence,
                         unproven=verdict.unproven)
        )  # fmt: skip
    return tuple(rows)


def _weight(plan: Plan, finding: Finding) -> Draw:
    layout, layer, rule, stored = finding.verdict.layout, finding.weight_use.end.node, plan.rule, finding.stored
    assert layout and layer
    follows = rule.follows_slope and finding.verdict.role is Role.WEIGHT
    std = rule.std(layout.fans, _slope_after(layer, plan.slope) if follows else 0)
    if (peak := _input_peak(plan, layer)) >= PIXEL_PEAK:
        std, plan.reasons[finding] = std * 2 / peak, f"drawn smaller, since its input reaches {peak:.0f}"
    if rule.rnd_type == "orthogonal" and stored.sparse_shape is None:
        shape, out_axis = plan.prepared.analysis.matrix(finding, finding.weight_use) or (stored.shape or (1,), 0)
        if math.prod(shape) > MAX_ORTHOGONAL_VALUES:
            raise OnnxInitError(
                f"{stored.name!r} has over {MAX_ORTHOGONAL_VALUES:,} values, too many to make orthogonal. "
                "Choose another --scheme."
            )
        return Orthogonal(0, std, "gaussian", plan.key(finding), shape, out_axis=out_axis)
    rnd_type = "gaussian" if rule.rnd_type == "orthogonal" else rule.rnd_type
    real = Unscaled.of(stored, plan.prepared.analysis.quantization)
    return Draw(0, std, rnd_type, plan.key(finding)).narrowed(real.size, real.bits)


def _input_peak(plan: Plan, layer: Node) -> float:
    """The largest value of the quantized graph input that the layer reads, if it reads one."""
    behind = (plan.prepared.analysis.quantization.behind(value) for value in walks.activations(layer)[:1])
    return max(
        (plan.prepared.input_peak(quantized) for found in behind for quantized in found if quantized.is_input),
        default=0,
    )


def _slope_after(layer: Node, prelu_slope: float) -> float:
    if Trait.LEAKS in layer.fused_traits:
        fused = layer.attribute("activation_params") or [layer.attribute("activation_alpha", LEAKY_RELU_ALPHA)]
        return float(fused[0])
    after = walks.activation_after(layer)
    if after is None or after.has(Trait.RECTIFIES):
        return 0
    return prelu_slope if after.facts.role(1) is Role.SLOPE else after.attribute("alpha", LEAKY_RELU_ALPHA)
