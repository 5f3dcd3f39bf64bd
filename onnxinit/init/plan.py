"""Decide what each chosen tensor becomes. The plan that is printed is the plan that is carried out."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from onnxinit.draw.overlays import Along, ChannelAffine, Sparse
from onnxinit.draw.rules import Rule
from onnxinit.draw.values import Draw, Orthogonal
from onnxinit.errors import OnnxInitError
from onnxinit.graph import walks
from onnxinit.graph.nodes import Node
from onnxinit.graph.stored import Stored
from onnxinit.init import starts
from onnxinit.init.layers import Layer, find_layers
from onnxinit.init.selection import TIED_ROLES, Selection
from onnxinit.ops.facts import COUNTED, DRAWN, Role, Trait
from onnxinit.options import Options
from onnxinit.structure.context import Context
from onnxinit.structure.inherited import Inherited
from onnxinit.structure.ties import matrix_shape
from onnxinit.structure.unscaled import Unscaled
from onnxinit.verdicts.findings import NEUTRAL, Finding

SMALL_STD = 0.02  # for position tables and class tokens, as in BERT and ViT
MAX_ORTHOGONAL_VALUES = 2**29  # Llama 3 8B's embedding fits
PIXEL_PEAK = 250  # Every rule assumes inputs near 1. A layer that reads larger ones was trained to divide them.
LEAKY_RELU_ALPHA = 0.01  # the operator's default
_NOT_DRAWN = {Role.CODING, Role.ORDER, *COUNTED}


class ChannelScales(NamedTuple):
    """The sizes of a quantized weight's channels, which its scales carry so that each channel uses all its levels."""

    of_weight: Along
    of_scales: Along


@dataclass
class Plan:
    """A draw for each chosen tensor. Nothing has been written to the model yet."""

    selection: Selection
    rule: Rule
    seed: int
    slope: float
    draws: dict[Finding, Draw] = field(default_factory=dict)  # scales and zero points follow from these
    repeated: set[Finding] = field(default_factory=set)  # They repeat an earlier file's draws, and must not change.
    pinned: set[Finding] = field(default_factory=set)  # They get no jitter, and calibration leaves them.
    channel_scales: dict[Finding, ChannelScales] = field(default_factory=dict)
    # For the user alone. No step reads them.
    reasons: dict[Finding, str] = field(default_factory=dict)  # where there is more to say than the verdict does
    notes: list[str] = field(default_factory=list)

    @property
    def context(self) -> Context:
        return self.selection.analysis.context

    @cached_property
    def layers(self) -> list[Layer]:
        return find_layers(self.selection.analysis)

    @cached_property
    def biases_under_a_division(self) -> set[Finding]:
        return starts.biases_under_a_division(self.selection.analysis)

    def pin(self, finding: Finding, draw: Draw, reason: str | None = None) -> None:
        """Give a tensor this draw, which no jitter then moves. One that is kept or repeated stays as it is."""
        if finding not in self.draws or finding in self.repeated:
            return
        self.draws[finding] = draw
        self.pinned.add(finding)
        if reason:
            self.reasons[finding] = reason

    def scale(self, finding: Finding, gain: float) -> None:
        draw = self.draws[finding]
        self.draws[finding] = replace(draw, mean=draw.mean * gain, std=draw.std * gain)

    def is_zero(self, finding: Finding) -> bool:
        """Whether it is to be all zeros."""
        draw = self.draws.get(finding)
        return draw is not None and draw.is_fill and not draw.mean

    def identity(self, finding: Finding) -> str:
        """Tied copies have the same one."""
        return self.selection.identities.of(finding.stored).table

    def key(self, finding: Finding) -> str:
        """What seeds its random values."""
        return f"{self.seed}/{self.identity(finding)}"

    def dequantized(self, finding: Finding) -> Draw:
        """Its draw with the part that its scales carry."""
        draw = self.draws[finding]
        if finding not in self.channel_scales:
            return draw
        return replace(draw, affines=(*draw.affines, ChannelAffine(self.channel_scales[finding].of_weight)))

    def by_identity(self) -> dict[str, Draw]:
        """The draws for later files to repeat."""
        found: dict[str, Draw] = {}
        for finding in self.draws:
            identity, is_transposed = self.selection.identities.of(finding.stored)
            draw = self.dequantized(finding)
            found.setdefault(identity, draw.transpose() if is_transposed else draw)
        return found


def make_plan(selection: Selection, options: Options, earlier: Mapping[str, Draw] = {}) -> Plan:
    """Apply the rule. `earlier` has the draws of the files before this one, by identity."""
    plan = Plan(selection, options.resolve_rule(), options.draw.seed, options.slopes.slope)
    ties = selection.identities.ties
    transposed = selection.transposed | {tie.table for tie in ties.values() if tie.transposed}
    # The first tensor of each identity gives the fans to all, whether or not it is chosen itself.
    firsts: dict[str, Finding] = {}
    for finding in sorted(selection.analysis.learned, key=lambda each: each.stored.key in ties):
        firsts.setdefault(plan.identity(finding), finding)
    for finding in selection.chosen_in_order():
        role = finding.verdict.role
        if role in _NOT_DRAWN or finding.verdict.refusal:
            continue
        identity, is_transposed = selection.identities.of(finding.stored)
        if finding.stored.size == 1 and role is not Role.DATA:  # A lone number may recur in another role.
            draw = _draw(plan, finding)
        elif identity in earlier:
            draw = earlier[identity]
            plan.repeated.add(finding)
            plan.reasons[finding] = f"shared with {identity}"
        else:
            draw = _draw_of_identity(plan, finding, firsts[identity], identity in transposed)
        plan.draws[finding] = draw.transpose() if is_transposed else draw
    return plan


def _draw_of_identity(plan: Plan, finding: Finding, first: Finding, has_transposed_copy: bool) -> Draw:
    if first.verdict.role not in TIED_ROLES or finding.verdict.role not in TIED_ROLES:
        first = finding
    draw = _draw(plan, first)
    if has_transposed_copy:
        draw = draw.transposable(matrix_shape(first.stored) or first.stored.shape)
    if plan.selection.identities.of(first.stored).transposed:
        draw = draw.transpose()
    if first.stored is not finding.stored:
        plan.reasons[finding] = f"tied to {first.stored.name}"
    return draw


def _draw(plan: Plan, finding: Finding) -> Draw:
    role = finding.verdict.role
    key = plan.key(finding)
    inherited = plan.selection.inherited_by(finding.stored)
    if finding.stored.dtype.kind == "b" and role is not Role.FACTOR:  # True where it is positive
        return Draw(0, 1, "uniform", key)
    if role in (Role.WEIGHT, Role.BIAS) and any(map(starts.must_be_positive, finding.layers)):
        return _positive(plan, finding)
    if role in DRAWN:
        return _with_zeros(_weight(plan, finding), finding.stored, inherited)
    if role is Role.DATA and inherited.positive:  # perhaps a scale, or a variance
        return Draw(1, SMALL_STD, "uniform", key)
    if role is Role.DATA:
        return Draw(0, SMALL_STD, "gaussian", key)
    if finding in plan.biases_under_a_division:
        plan.reasons[finding] = "off zero, since a division with no epsilon follows"
        return Draw(0, SMALL_STD, "gaussian", key)
    if role in NEUTRAL:
        return Draw(starts.off_the_kink(plan.selection.analysis, finding, NEUTRAL[role]))
    return Draw(plan.slope * _slope_sign(finding))


def _positive(plan: Plan, finding: Finding) -> Draw:
    """The weights average the inputs, and the bias keeps the result off zero. Both signs would give NaN."""
    plan.reasons[finding] = "positive, since a root or a logarithm follows"
    if not finding.verdict.layout:
        return Draw(mean=1)
    mean = 1 / finding.verdict.layout.fans.connected_in
    return Draw(mean, mean / 2, "uniform", plan.key(finding))  # from 0.13 to 1.87 times the mean


def _with_zeros(draw: Draw, stored: Stored, inherited: Inherited) -> Draw:
    if inherited.padding_rows:
        gains = np.ones(stored.shape[0], np.float32)
        gains[list(inherited.padding_rows)] = 0
        draw = replace(draw, affines=(ChannelAffine(Along(gains, inherited.row_values)),))
    if inherited.sparse:
        draw = replace(draw, sparse=Sparse(*inherited.sparse))
    return draw


def _slope_sign(finding: Finding) -> int:
    """A PReLU that is spelled out may store minus its slope."""
    use = finding.uses[0]
    sign = walks.slope_sign(use.end.node) if use.end.node and use.end.slot >= 0 else None
    if sign is None:
        return 1
    negations = sum(node.has(Trait.NEGATES) for node in use.between)
    return -sign if negations % 2 else sign


def _weight(plan: Plan, finding: Finding) -> Draw:
    layout = finding.verdict.layout
    layer = finding.weight_use.end.node
    assert layout and layer
    rule = plan.rule
    follows_slope = rule.follows_slope and finding.verdict.role is Role.WEIGHT
    std = rule.std(layout.fans, _slope_after(layer, plan.slope) if follows_slope else 0)
    peak = _input_peak(plan, layer)
    if peak >= PIXEL_PEAK:
        std = std * 2 / peak  # The input's RMS is about half its peak.
        plan.reasons[finding] = f"drawn smaller, since its input reaches {peak:.0f}"
    if rule.rnd_type == "orthogonal" and finding.stored.sparse_shape is None:
        return _orthogonal(plan, finding, std)
    rnd_type = "gaussian" if rule.rnd_type == "orthogonal" else rule.rnd_type
    tensor = Unscaled.of(finding.stored, plan.context.quantization)
    return Draw(0, std, rnd_type, plan.key(finding)).narrowed(tensor.size, tensor.bits)


def _orthogonal(plan: Plan, finding: Finding, std: float) -> Draw:
    stored = finding.stored
    shape, out_axis = plan.selection.analysis.matrix(finding, finding.weight_use) or (stored.shape or (1,), 0)
    if math.prod(shape) > MAX_ORTHOGONAL_VALUES:
        raise OnnxInitError(
            f"{stored.name!r} has over {MAX_ORTHOGONAL_VALUES:,} values, too many to make orthogonal. "
            "Choose another --scheme."
        )
    return Orthogonal(0, std, "gaussian", plan.key(finding), shape, out_axis=out_axis)


def _input_peak(plan: Plan, layer: Node) -> float:
    """The largest value of the quantized graph input that the layer reads, if it reads one."""
    first = next(iter(walks.activations(layer)), None)
    inputs = [quantized for quantized in plan.context.quantization.behind(first) if quantized.is_input]
    return max(map(plan.selection.input_peak, inputs), default=0)


def _slope_after(layer: Node, prelu_slope: float) -> float:
    if Trait.LEAKS in layer.fused_traits:
        parameters = layer.attribute("activation_params") or [layer.attribute("activation_alpha", LEAKY_RELU_ALPHA)]
        return float(parameters[0])
    after = walks.activation_after(layer)
    if after is None or after.has(Trait.RECTIFIES):
        return 0
    if after.facts.role(1) is Role.SLOPE:
        return prelu_slope
    return float(after.attribute("alpha", LEAKY_RELU_ALPHA))
