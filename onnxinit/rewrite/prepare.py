"""Analyse a model and apply the user's choice, so that each stored tensor ends with one verdict."""

from collections.abc import Container, Iterable
from dataclasses import dataclass, field

from onnxinit.errors import OnnxInitError, some
from onnxinit.graph.nodes import Node, Value
from onnxinit.graph.stored import Stored
from onnxinit.ops.facts import DRAWN, Role
from onnxinit.rewrite.choice import Choice
from onnxinit.rewrite.edit import Editor
from onnxinit.rewrite.forms import find_forms
from onnxinit.rewrite.placeholders import adopt_fills, adopt_parameter_inputs
from onnxinit.rewrite.rotary import rebuild_rotary_caches
from onnxinit.storage import recipe
from onnxinit.storage.model import Model
from onnxinit.structure import forms
from onnxinit.structure.codes import Codes
from onnxinit.structure.forms import PLAIN, Form
from onnxinit.structure.ties import Tie, find_ties
from onnxinit.verdicts.findings import Analysis, Finding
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
    forms: dict[str, Form]  # by the key of a chosen tensor
    notes: list[str]
    prefix: str = ""  # of each tensor's identity, in a model of several files
    turned: set[str] = field(default_factory=set)  # the identities that another file repeats transposed

    def chosen_in_order(self) -> list[Finding]:
        return [finding for finding in self.analysis.findings if finding in self.chosen]

    def learned_layers(self) -> dict[Node, list[Finding]]:
        """Each layer that has learned weights, with those."""
        layers: dict[Node, list[Finding]] = {}
        for finding in (each for each in self.analysis.findings if each.verdict.learned and each.verdict.role in DRAWN):
            for node in finding.readers:
                layers.setdefault(node, []).append(finding)
        return dict(sorted(layers.items(), key=lambda entry: entry[0].order))

    def input_peak(self, codes: Codes) -> float:
        """The largest magnitude that callers feed a quantized input."""
        if codes.scales and not self.analysis.finding(codes.scales[0]).verdict.learned:
            return max(map(abs, forms.input_range(codes) or (forms.UNIT_PEAK,)))
        return (self.form(codes.scales[0]).peak if codes.scales else None) or forms.UNIT_PEAK

    def identity(self, stored: Stored) -> Tie:
        """Tensors with one identity get one draw."""
        return self.ties.get(stored.key) or Tie(self.prefix + stored.key, False)

    def rekey(self, keys: dict[Stored, str], aliases: dict[str, str]) -> None:
        """Go by new keys, so that neither a record nor a draw tells of the old. `aliases` gathers all files' so far."""
        aliases |= {self.prefix + stored.key: self.prefix + key for stored, key in keys.items()}
        new = {stored.key: key for stored, key in keys.items()}
        for tie in self.ties.values():  # The file that it names is not at hand.
            aliases.setdefault(tie.table, f"shared{len(aliases)}")
        self.ties = {new[key]: tie._replace(table=aliases[tie.table]) for key, tie in self.ties.items() if key in new}
        self.forms = {new[key]: form for key, form in self.forms.items() if key in new}
        self.turned = {aliases.get(identity, identity) for identity in self.turned}
        for stored, key in keys.items():
            stored.key = key

    def join(self, prefix: str, ties: dict[str, Tie], turned: set[str]) -> None:
        """Become one of several files. One that was stripped with the others knows its ties already."""
        self.turned = turned
        if not self.prefix:
            self.prefix = prefix
            self.ties = {key: tie._replace(table=prefix + tie.table) for key, tie in self.ties.items()} | ties

    def form(self, stored: Stored) -> Form:
        return self.forms.get(stored.key, PLAIN)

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


def prepare(model: Model, choice: Choice, new: Container[str] = (), split: bool = True) -> Prepared:
    """`new` names tensors that this command has added, which no choice leaves out.

    Without `split`, readers that disagree about a tensor go on sharing it.
    """
    stripped = recipe.recall(model.proto, recipe.STRIP)
    blanked, fixed = (set((stripped or {}).get(key, ())) for key in ("blanked", "fixed"))

    def statements(stored: Stored, readers: Iterable[Node]) -> Stated | None:
        names = [stored.name, *(node.name for node in readers if stored.is_float)] if choice.learned else []
        if choice.learned.match(names):
            return Stated(True, "user")
        if stored.name in new:
            return Stated(True, "place")
        if stripped and (stored.absent or stored.key in blanked):
            return Stated(True, "exporter")
        return Stated(False, "exporter") if stored.key in fixed else None

    def analyse() -> Analysis:
        return Analysis(model, statements if stripped or choice.learned or new else None)

    analysis = analyse()
    if adopt_fills(analysis):
        analysis = analyse()
    notes = rebuild_rotary_caches(analysis) if model.absent_bytes and not stripped else []
    if inputs := adopt_parameter_inputs(analysis, choice.learned):
        notes.append(f"{len(inputs)} inputs were parameters, and are now stored: {some(inputs)}.")
    analysis = analyse() if notes else analysis
    chosen = choose(analysis, choice)
    requantized = _follow_codes(analysis, chosen, choice)
    touched = {finding.stored for finding in chosen if split}
    if copies := [finding for finding in analysis.findings if finding.copy_at and finding.stored in touched]:
        editor = Editor(analysis.graph)
        copied_from = {editor.split(finding): finding.stored.name for finding in copies}
        analysis = analyse()
        chosen = choose(analysis, choice, copied_from)
        requantized = _follow_codes(analysis, chosen, choice)
    chosen |= {finding for finding in analysis.findings if finding.stored.name in new} if new else set()
    left = stripped or {}
    ties = _ties(analysis) | {key: Tie(*tie) for key, tie in left.get("ties", {}).items()}
    found = find_forms(analysis, chosen, requantized, stripped)
    external, prefix = bool(left.get("external")), left.get("prefix", "")
    return Prepared(analysis, chosen, requantized, ties, bool(stripped), external, found, notes, prefix)


def _ties(analysis: Analysis) -> dict[str, Tie]:
    learned = [finding for finding in analysis.findings if finding.verdict.learned]
    tables, weights = (
        [each.stored for each in learned if each.verdict.role is role] for role in (Role.EMBEDDING, Role.WEIGHT)
    )
    return find_ties(tables, weights)


def choose(analysis: Analysis, choice: Choice, copied_from: dict[str, str] | None = None) -> set[Finding]:
    learned = [finding for finding in analysis.findings if finding.verdict.learned]
    if not (choice.only or choice.keep or choice.op_types):
        return {finding for finding in learned if finding.verdict.role is not Role.CODING}

    def names(finding: Finding) -> list[str]:
        own = [finding.stored.name, (copied_from or {}).get(finding.stored.name, finding.stored.name)]
        return own + [
            name for node in (*finding.readers, *finding.layers) for name in (node.name, node.proto.name) if name
        ]

    def types(finding: Finding) -> list[str]:
        return [op for node in finding.layers for op in (node.proto.op_type, *node.facts.plain_names)]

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
