"""Scale each layer's fresh weights so that its output has RMS 1, the aim of LSUV (arXiv 1511.06422), in one run.

The probe divides each layer's output by its own RMS, so every layer sees the input that it will have once those
before it are scaled. With its bias at zero, a layer's output is proportional to its weight.
"""

import math
from collections import defaultdict

from onnx import GraphProto, TensorProto

from onnxinit.graph.nodes import Node, Value
from onnxinit.ops.facts import DRAWN, Kind, Role, Trait
from onnxinit.records import LayerGain
from onnxinit.rewrite.plan import Plan
from onnxinit.runtime.devices import CPU
from onnxinit.runtime.feeds import Feeder
from onnxinit.runtime.probe import FITTING_SEED, Probe
from onnxinit.verdicts.findings import Finding

SILENT_RMS = 1e-15  # below it, float32 squares vanish
BATCH = 4  # where the batch size is free


class _GainProbe(Probe):
    def __init__(self, plan: Plan, weight_of: dict[Node, str]) -> None:
        analysis = plan.prepared.analysis
        super().__init__(analysis.graph, analysis.quantization)
        self.weight_of = weight_of
        self.layer_at: dict[Value | None, Node] = {self.quantization.layer_output(node): node for node in weight_of}
        self.divisors: dict[str, tuple[Node, str]] = {}  # for each weight, its first reader and that one's RMS

    def rewrites(self, node: Node) -> bool:
        return node.output in self.layer_at

    def computed(self, node: Node, raw: str, into: GraphProto) -> str:
        if not (layer := self.layer_at.get(node.output)):
            return raw
        first, divisor = self.divisors.get(self.weight_of[layer], (None, ""))
        if not first or not node.scope.within(first.scope):
            flat = self.flat(into, raw)
            rms = self.op(into, "Sqrt", self.op(into, "ReduceMean", self.op(into, "Mul", flat, flat)))
            self.report(layer, rms, node)
            silent = self.op(into, "Less", rms, self.constant((SILENT_RMS,)))
            divisor = self.op(into, "Add", rms, self.op(into, "Cast", silent, to=TensorProto.FLOAT))
            self.divisors[self.weight_of[layer]] = node, divisor
        return self.op(into, "Div", raw, divisor)


def calibrate(plan: Plan, feeder: Feeder) -> tuple[LayerGain, ...]:
    """Scale the plan's draws. The model must be filled, and must be filled again afterwards."""
    analysis = plan.prepared.analysis
    parts: dict[Node | None, list[Finding]] = defaultdict(list)
    for finding in analysis.findings:
        for layer in {use.end.node for use in finding.uses if use.end.role in DRAWN and finding.verdict.learned}:
            parts[layer].append(finding)
    layers = [node for node in analysis.graph.nodes if node in parts and analysis.quantization.layer_output(node)]
    carriers = {layer: _carriers(plan, parts[layer]) for layer in layers}
    obstacles = {layer: _obstacle(plan, layer, carriers[layer]) for layer in layers}
    weight_of, members = {}, defaultdict[str, set[Finding]](set)
    for layer in (layer for layer in layers if not obstacles[layer]):
        weight_of[layer] = weight = plan.prepared.identity(carriers[layer][0].stored).table
        members[weight].update(carriers[layer])
    found = _GainProbe(plan, weight_of).measure(feeder, feeder.guesses(BATCH, FITTING_SEED, large=True), CPU)
    gains, set_by = [], dict[str, Node]()
    for layer in layers:
        reason, rms = obstacles[layer], found.get(layer)
        if not reason and weight_of[layer] in set_by:
            reason = f"it shares its weight with {set_by[weight_of[layer]].name}"
        elif not reason and rms is None:
            reason = "the run did not reach it"
        elif not reason and rms is not None and not SILENT_RMS <= rms < math.inf:
            reason = "its output is all zero" if rms < SILENT_RMS else "its output is not finite"
        gains.append(LayerGain(layer.name, None if reason or not rms else 1 / rms, reason))
        if not reason and rms:
            set_by[weight_of[layer]] = layer
            for finding in members[weight_of[layer]]:
                plan.scale(finding, 1 / rms)
    return tuple(gains)


def _carriers(plan: Plan, parts: list[Finding]) -> list[Finding]:
    """The tensors to scale. A weight that is divided by its own norm leaves that to its factor."""
    weights = [finding for finding in parts if finding.verdict.role in DRAWN]
    between = [node for finding in weights for use in finding.uses for node in use.between]
    values = [value for node in between for value in node.operands() if value.bulk > 1]
    normalized = any(
        reader.facts.kind is Kind.OTHER or reader.has(Trait.RAISES) for value in values for reader, _ in value.readers
    )
    return [finding for finding in parts if finding.verdict.role is Role.FACTOR][:1] if normalized else weights


def _obstacle(plan: Plan, layer: Node, carriers: list[Finding]) -> str | None:
    has_addend = any(value and layer.facts.role(slot) is Role.ADDEND for slot, value in enumerate(layer.inputs))
    is_bent = layer.attribute("activation") and layer.fused_traits.isdisjoint((Trait.RECTIFIES, Trait.LEAKS))
    if not layer.facts.linear or is_bent or has_addend or not carriers:
        return "its output is not proportional to its weights"
    if not all(finding in plan.draws for finding in carriers):
        return "its weight is kept"
    if not plan.settled.isdisjoint(carriers):
        return "it shares its weight with an earlier file"
    return None if all(plan.draws[each].std or plan.draws[each].mean for each in carriers) else "its weight is zero"
