"""Analyse a model and apply the user's choice, so that each stored tensor ends with one verdict."""

import math
from collections.abc import Container, Iterable
from dataclasses import dataclass

from onnx import TensorProto

from onnxinit.errors import OnnxInitError, some
from onnxinit.graph import walks
from onnxinit.graph.nodes import Node, Value, origin
from onnxinit.graph.static import placeholder_shape
from onnxinit.graph.stored import Stored
from onnxinit.ops.facts import DRAWN, Role, Trait
from onnxinit.rewrite.choice import Choice
from onnxinit.rewrite.edit import Editor
from onnxinit.storage import recipe
from onnxinit.storage.model import Model
from onnxinit.storage.sources import Absent
from onnxinit.storage.tensors import nbytes_of
from onnxinit.structure.codes import Codes
from onnxinit.structure.ties import Tie, find_ties
from onnxinit.verdicts.findings import NEUTRAL, Analysis, Finding
from onnxinit.verdicts.places import NORM_ROLES, adjoins_layer
from onnxinit.verdicts.policy import Stated


@dataclass
class Prepared:
    """An analysed model, and what of it the user's choice replaces."""

    analysis: Analysis
    chosen: set[Finding]  # the learned ones to replace
    requantized: list[Codes]  # the quantized tensors and activations that get new scales
    ties: dict[str, Tie]
    was_stripped: bool
    external: bool  # a stripped model's source had a data file

    @property
    def learned_remaining(self) -> int:
        findings = self.analysis.findings
        return sum(
            finding.stored.size for finding in findings if finding.verdict.learned and finding not in self.chosen
        )

    def refusal(self, finding: Finding) -> str | None:
        if finding.stored.absent and finding not in self.chosen and finding.verdict.learned:
            return "it has no values to keep"
        return finding.verdict.refusal if finding in self.chosen or not finding.verdict.learned else None

    def require_possible(self) -> None:
        refused = [finding for finding in self.analysis.findings if self.refusal(finding)]
        if refused:
            first, names = refused[0], some(finding.stored.name for finding in refused)
            if not first.stored.absent:
                way_out = f"To leave it as trained, pass --keep {first.stored.name!r}."
            elif first.verdict.learned:
                way_out = "Choose all of a weightless model."
            else:
                way_out = f"Get the whole model, or if it is learned pass --learned {first.stored.name!r}."
            raise OnnxInitError(f"Cannot replace {names}: {self.refusal(first)}. {way_out}")
        if not self.chosen:
            raise OnnxInitError("Nothing to change: no learned tensor is chosen. See `onnxinit inspect`.")


def prepare(model: Model, choice: Choice, new: Container[str] = ()) -> Prepared:
    """`new` names tensors that this command has added, which no choice leaves out."""
    stripped = recipe.recall(model.proto, recipe.STRIP)
    blanked, fixed = (set((stripped or {}).get(key, ())) for key in ("blanked", "fixed"))

    def statements(stored: Stored, readers: Iterable[Node]) -> Stated | None:
        names = [stored.name, *(node.name for node in readers if stored.is_float)] if choice.learned else []
        if choice.learned.match(names):
            return Stated(True, "user")
        if stripped and (stored.absent or stored.key in blanked):
            return Stated(True, "exporter")
        return Stated(False, "exporter") if stored.key in fixed else None

    def analyse() -> Analysis:
        return Analysis(model, statements if stripped or choice.learned else None)

    analysis = analyse()
    if _fill_placeholders(analysis):
        analysis = analyse()
    chosen = _choose(analysis, choice)
    touched = {finding.stored for finding in chosen}
    if copies := [finding for finding in analysis.findings if finding.copy_at and finding.stored in touched]:
        editor = Editor(analysis.graph)
        copied_from = {editor.split(finding): finding.stored.name for finding in copies}
        analysis = analyse()
        chosen = _choose(analysis, choice, copied_from)
    chosen |= {finding for finding in analysis.findings if finding.stored.name in new} if new else set()
    choice.require_used("`onnxinit inspect` lists the tensors, each with its layer.")
    requantized = _follow_codes(analysis, chosen, choice)
    ties = {key: Tie(*tie) for key, tie in stripped.get("ties", {}).items()} if stripped else {}
    return Prepared(
        analysis,
        chosen,
        requantized,
        _ties(analysis) | ties,
        bool(stripped),
        bool(stripped and stripped.get("external")),
    )


def _ties(analysis: Analysis) -> dict[str, Tie]:
    learned = [finding for finding in analysis.findings if finding.verdict.learned]
    tables, weights = (
        [each.stored for each in learned if each.verdict.role is role] for role in (Role.EMBEDDING, Role.WEIGHT)
    )
    return find_ties(tables, weights)


def _choose(analysis: Analysis, choice: Choice, copied_from: dict[str, str] | None = None) -> set[Finding]:
    learned = [finding for finding in analysis.findings if finding.verdict.learned]
    if not (choice.only or choice.keep or choice.op_types):
        return {finding for finding in learned if finding.verdict.role is not Role.CODING}

    def names(finding: Finding) -> list[str]:
        own = [finding.stored.name, (copied_from or {}).get(finding.stored.name, finding.stored.name)]
        return own + [
            name for node in (*finding.readers, *finding.layers) for name in (node.name, node.proto.name) if name
        ]

    def types(finding: Finding) -> list[str]:
        return [op for node in finding.layers for op in (node.proto.op_type, node.facts.as_float) if op]

    named = {finding for finding in analysis.findings if choice.only.match(names(finding))}
    layers = {node for finding in named if finding.verdict.role in DRAWN for node in finding.layers}
    kept = {finding for finding in analysis.findings if choice.keep.match(names(finding))}
    typed = {finding for finding in analysis.findings if choice.op_types.match(types(finding))}
    return {
        finding
        for finding in learned
        if finding.verdict.role is not Role.CODING and finding not in kept and (finding in typed or not choice.op_types)
        if not choice.only or finding in named or (finding.verdict.role is Role.BIAS and layers & {*finding.layers})
    }


def _follow_codes(analysis: Analysis, chosen: set[Finding], choice: Choice) -> list[Codes]:
    """Choose the scales of chosen tensors and of the activations after them, unless they are kept or shared."""
    everything = analysis.quantization.codes.values()
    if not everything:
        return []
    whole = all(
        each in chosen or not each.verdict.learned or each.verdict.role is Role.CODING for each in analysis.findings
    )
    changed: set[Value | None] = set()
    tensors = {finding.stored for finding in chosen}
    for node in analysis.graph.nodes if not whole else ():
        if any(value and (value in changed or value.stored in tensors) for value in node.inputs):
            changed.update(node.outputs)
    requantized = [
        codes
        for codes in everything
        if codes.tensor in tensors or (not codes.tensor and codes.scales and (whole or codes.value in changed))
    ]
    members = set(requantized)
    for finding in analysis.findings:
        is_scale = finding.verdict.learned and finding.verdict.role is Role.CODING
        if is_scale and members >= {*analysis.codes_of(finding)} and not choice.keep.match([finding.stored.name]):
            chosen.add(finding)
            if outer := analysis.quantization.of_tensor.get(finding.stored):  # The scale is quantized in its turn.
                parts = (*outer.scales, *outer.zero_points)
                chosen.update(analysis.finding(part) for part in parts if not choice.keep.match([part.name]))
    return requantized


def _fill_placeholders(analysis: Analysis) -> bool:
    """Turn each ConstantOfShape that stands in for a parameter into a tensor without values."""
    nodes = [node for node in analysis.graph.nodes if node.has(Trait.FILLS) and _is_placeholder(analysis, node)]
    if not nodes:
        return False
    editor, gone = Editor(analysis.graph), {id(node.proto) for node in nodes}
    for node in nodes:
        fill = node.attribute("value")
        data_type = fill.data_type if fill else TensorProto.FLOAT
        tensor = editor.add_initializer(node.proto.output[0], data_type, placeholder_shape(node) or ())
        editor.model.assign(tensor, Absent(tensor.name, nbytes_of(tensor)))
    for protos in (scope.proto.node for scope in {node.scope for node in nodes}):
        for position in reversed([at for at, proto in enumerate(protos) if id(proto) in gone]):
            del protos[position]
    return True


def _is_placeholder(analysis: Analysis, node: Node) -> bool:
    """Exporters also write zero biases and summing kernels this way, and those stay."""
    shape, fill = placeholder_shape(node), node.attribute("value")
    if not shape or not node.output or node.call or (fill and math.prod(fill.dims) != 1):
        return False
    value = Stored(analysis.graph.model, "", fill).constant() if fill else 0
    uses = analysis.uses.get(node.output, [])
    for use in uses:
        moved = all(walks.moves(passed) and not passed.has(Trait.JOINS) for passed in use.between)
        if not moved or not (use.role in DRAWN | NORM_ROLES or adjoins_layer(use, shape)):
            return False
        if use.role is Role.WEIGHT and use.end.node and origin(use.end.node.input(1)) and use.end.slot == 0:
            return False  # It is padding on its way through a layer, whose weight is the other operand.
    if value == 1 and any(each.verdict.learned and each.verdict.role in DRAWN for each in analysis.findings):
        return False
    return any(NEUTRAL.get(use.role) != value for use in uses)
