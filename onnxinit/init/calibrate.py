"""Scale each layer's fresh weights so that its output has RMS 1, the aim of LSUV (arXiv 1511.06422), in one run.

The probe applies each layer's gain as soon as it has measured it, so every layer sees the input that it will have once
those before it are scaled. A layer that is proportional to its weight gets its gain from its output. Any other, such
as an LSTM, gets the one that gives its first product RMS 1, from its input.
"""

import math
from collections.abc import Container

from onnx import GraphProto, TensorProto

from onnxinit.graph import walks
from onnxinit.graph.nodes import Node, Scope, origin
from onnxinit.init.layers import Carrier, find_carriers, is_proportional
from onnxinit.init.plan import Plan
from onnxinit.ops.facts import Role
from onnxinit.results import LayerGain
from onnxinit.runtime.devices import CPU
from onnxinit.runtime.inputs.maker import InputMaker
from onnxinit.runtime.probe.observe import FITTING_SEED, Probe

SILENT_RMS = 1e-15  # below it, float32 squares vanish
BATCH = 4  # where the batch size is free
MIN_WEIGHT_SHARE = 0.25  # of the mean square, which the weights keep however large a bias is
EXPONENT_RMS = 0.25  # for a layer ahead of an Exp, whose result then stays within a factor of about 3


class _GainProbe(Probe):
    """Reports, for the first reader of each weight, what its output must be divided by."""

    def __init__(self, plan: Plan, carriers: list[Carrier]) -> None:
        analysis = plan.prepared.analysis
        super().__init__(analysis.graph, analysis.quantization)
        self.plan, zero = plan, {each.stored for each, draw in plan.draws.items() if not (draw.std or draw.mean)}
        is_biased = {each.layer for each in carriers if _has_bias(each.layer, zero)}
        by_output = [each for each in carriers if is_proportional(each.layer) or not _spread(plan, each)]
        self.at_output = {each.output: each for each in by_output}
        self.at_input = {each.layer: each for each in carriers if each.output not in self.at_output}
        self.biased = {each.layer for each in by_output if each.layer in is_biased and each.output is each.layer.output}
        self.divisors: dict[str, tuple[Scope, str]] = {}  # by the weight's identity

    def rewrites(self, node: Node) -> bool:
        return node.output in self.at_output

    def reading(self, node: Node, inputs: list[str], into: GraphProto) -> list[str]:
        if not (carrier := self.at_input.get(node)):
            return inputs
        scale = node.facts.quantized_inputs.get(0, (None,))[
            0
        ]  # Of quantized inputs, it is the scale that gets divided.
        real = inputs[0] if scale is None else self.decoded(into, inputs[0], node, 0)
        product = self.op(into, "Mul", real, self.constant((_spread(self.plan, carrier),)))
        slot, divisor = scale or 0, self._divisor(carrier, node, into, product)
        return [*inputs[:slot], self.op(into, "Div", inputs[slot], self.scalar(into, divisor)), *inputs[slot + 1 :]]

    def computed(self, node: Node, raw: str, into: GraphProto) -> str:
        if not (carrier := self.at_output.get(node.output) if node.output else None):
            return raw
        if node not in self.biased or node.fused_traits:
            return self.op(into, "Div", raw, self.scalar(into, self._divisor(carrier, node, into, raw)))
        bias = self.at_zero(node, into)
        product = self.op(into, "Sub", raw, bias)
        divisor = self._divisor(carrier, node, into, product, bias)
        return self.op(into, "Add", self.op(into, "Div", product, self.scalar(into, divisor)), bias)

    def _divisor(self, carrier: Carrier, node: Node, into: GraphProto, product: str, bias: str | None = None) -> str:
        weight = identity(self.plan, carrier)
        if weight not in self.divisors or not node.scope.within(self.divisors[weight][0]):
            square, aim = self.mean_square(into, product), self.constant((aim_of(carrier) ** 2,))
            if bias:
                least = self.op(into, "Mul", aim, self.constant((MIN_WEIGHT_SHARE,)))
                aim = self.op(into, "Max", self.op(into, "Sub", aim, self.mean_square(into, bias)), least)
            rms = self.op(into, "Sqrt", self.op(into, "Div", square, aim))
            self.report(carrier.layer, rms, node)
            silent = self.op(
                into, "Cast", self.op(into, "Less", rms, self.constant((SILENT_RMS,))), to=TensorProto.FLOAT
            )
            self.divisors[weight] = node.scope, self.op(into, "Add", rms, silent)
        return self.divisors[weight][1]


def calibrate(plan: Plan, maker: InputMaker) -> tuple[tuple[LayerGain, ...], bool]:
    """Scale the plan's draws, and say whether the run was finite. The model must be filled before and after."""
    carriers = find_carriers(plan)
    probe = _GainProbe(plan, [each for each in carriers if not each.obstacle])
    found = probe.measure(maker, maker.guesses(BATCH, FITTING_SEED, large=True), CPU)
    gains, firsts = [], dict[str, tuple[Carrier, float, set[object]]]()
    for carrier in carriers:
        reason, rms = carrier.obstacle, found.get(carrier.layer)
        if not reason and (first := firsts.get(identity(plan, carrier))):
            reason = f"it shares its weight with {first[0].layer.name}"
            if first[2].isdisjoint(carrier.findings):  # a tied copy
                first[2].update(carrier.findings)
                carrier.scale(plan, first[1])
        elif not reason and rms is None:
            reason = "the run did not reach it"
        elif not reason and rms is not None and not SILENT_RMS <= rms < math.inf:
            reason = "its output is all zero" if rms < SILENT_RMS else "its output is not finite"
        gains.append(LayerGain(carrier.layer.name, None if reason or not rms else 1 / rms, reason, aim_of(carrier)))
        if not reason and rms:
            firsts[identity(plan, carrier)] = carrier, 1 / rms, {*carrier.findings}
            carrier.scale(plan, 1 / rms)
    return tuple(gains), probe.is_finite and all(map(math.isfinite, found.values()))


def identity(plan: Plan, carrier: Carrier) -> str:
    return plan.prepared.identity(carrier.findings[0].stored).table


def aim_of(carrier: Carrier) -> float:
    return EXPONENT_RMS if walks.feeds_exponential(carrier.output) else 1


def _spread(plan: Plan, carrier: Carrier) -> float:
    """The RMS of its first product, for an input of RMS 1."""
    weight = carrier.findings[0]
    return plan.draws[weight].std * math.sqrt(weight.verdict.layout.fans.connected_in) if weight.verdict.layout else 0


def _has_bias(layer: Node, zero: Container[object]) -> bool:
    biases = (origin(value) for slot, value in enumerate(layer.inputs) if value and layer.facts.role(slot) is Role.BIAS)
    return any(bias not in zero and (not bias or bias.constant() != 0) for bias in biases)
