"""Analyse a model and apply the user's choice, so that each stored tensor ends with one verdict."""

from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from typing import Any

from onnxinit.errors import OnnxInitError, some
from onnxinit.graph.nodes import Node, Value
from onnxinit.graph.stored import Stored
from onnxinit.init.choice import Choice
from onnxinit.init.inherit import find_inherited
from onnxinit.init.selection import Shared, choose
from onnxinit.ops.facts import DRAWN, Role
from onnxinit.passes.data_files import note_data_files
from onnxinit.passes.editor import Editor
from onnxinit.passes.placeholders import adopt_fills, adopt_parameter_inputs
from onnxinit.passes.rotary import rebuild_rotary_caches
from onnxinit.storage import ledger, recipe
from onnxinit.storage.checksums import type_in
from onnxinit.storage.ledger import Ledger, NewLedger
from onnxinit.storage.model import Model
from onnxinit.structure import inherited
from onnxinit.structure.inherited import NOTHING_INHERITED, Inherited
from onnxinit.structure.quantization import Quantized
from onnxinit.structure.ties import Identities, Tie, find_ties
from onnxinit.verdicts.findings import Analysis, Finding, Statements
from onnxinit.verdicts.policy import Stated

# The checksum of a random tensor that another tool has converted. Nothing shows whether it was trained first.
CONVERTED = -1


@dataclass
class Prepared:
    """An analysed model, and what of it the user's choice replaces."""

    analysis: Analysis
    chosen: set[Finding]  # the learned ones to replace
    requantized: list[Quantized]  # the quantized tensors and activations that get new scales
    ties: dict[str, Tie]
    was_stripped: bool
    external: bool  # a stripped model's source had a data file
    forms: dict[str, Inherited]  # by the key of a chosen tensor
    notes: list[str]
    said_random: dict[Stored, int | None]  # by the file's recipe, each with the checksum that it then had
    prefix: str = ""  # of each tensor's identity, in a model of several files
    transposed: set[str] = field(default_factory=set)  # the identities that another file repeats transposed

    def chosen_in_order(self) -> list[Finding]:
        return [finding for finding in self.analysis.findings if finding in self.chosen]

    def learned_layers(self) -> dict[Node, list[Finding]]:
        """Each layer that has learned weights, with those."""
        layers: dict[Node, list[Finding]] = {}
        for finding in (each for each in self.analysis.findings if each.verdict.learned and each.verdict.role in DRAWN):
            for node in finding.readers:
                layers.setdefault(node, []).append(finding)
        return dict(sorted(layers.items(), key=lambda entry: entry[0].order))

    def input_peak(self, quantized: Quantized) -> float:
        """The largest magnitude that callers feed a quantized input."""
        if quantized.scales and not self.analysis.finding(quantized.scales[0]).verdict.learned:
            return max(map(abs, inherited.input_range(quantized) or (inherited.UNIT_PEAK,)))
        return (self.form(quantized.scales[0]).peak if quantized.scales else None) or inherited.UNIT_PEAK

    def identity(self, stored: Stored) -> Tie:
        return Identities(self.ties, self.prefix).of(stored)

    def rekey(self, keys: dict[Stored, str], aliases: dict[str, str]) -> None:
        """Go by new keys, so that neither a record nor a draw tells of the old. `aliases` gathers all files' so far."""
        aliases |= {self.prefix + stored.key: self.prefix + key for stored, key in keys.items()}
        new = {stored.key: key for stored, key in keys.items()}
        for tie in self.ties.values():  # The file that it names is not at hand.
            aliases.setdefault(tie.table, f"shared{len(aliases)}")
        self.ties = {new[key]: tie._replace(table=aliases[tie.table]) for key, tie in self.ties.items() if key in new}
        self.forms = {new[key]: form for key, form in self.forms.items() if key in new}
        self.transposed = {aliases.get(identity, identity) for identity in self.transposed}
        for stored, key in keys.items():
            stored.key = key

    def is_random(self, stored: Stored) -> bool:
        """Whether it came without values, or with those that an earlier command gave it, perhaps converted."""
        if stored.absent:
            return True
        if stored not in self.said_random:
            return False
        return self.said_random[stored] in (None, CONVERTED) or self.said_random[stored] == stored.checksum()

    def ledger(self, random: Container[Stored], overwritten: Container[Stored] = ()) -> NewLedger:
        """What the output is to say of its tensors."""
        findings = self.analysis.findings
        learned = dict.fromkeys(each.stored for each in findings if each.verdict.learned or each in self.chosen)
        by_record = (each.stored for each in findings if each.verdict.evidence == "exporter")
        fixed = [stored for stored in by_record if stored not in learned and stored not in overwritten]
        return NewLedger(
            random={stored.key: stored.checksum for stored in learned if stored in random},
            trained=tuple(stored.key for stored in learned if stored not in random),
            fixed={stored.key: stored.checksum for stored in fixed},
        )

    def random_once_replaced(self) -> set[Stored]:
        chosen = {finding.stored for finding in self.chosen}
        return chosen | {stored for stored in self.said_random if stored not in chosen and self.is_random(stored)}

    def form(self, stored: Stored) -> Inherited:
        return self.forms.get(stored.key, NOTHING_INHERITED)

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


def prepare(
    model: Model, choice: Choice, new: Container[str] = (), split: bool = True, shared: Shared | None = None
) -> Prepared:
    """`new` names tensors that this command has added, which no choice leaves out.

    Without `split`, readers that disagree about a tensor go on sharing it. `shared` is for one of several files.
    """
    stripped, listed = recipe.recall(model.proto, recipe.STRIP), ledger.read(model.proto)
    statements = _statements(choice, new, listed) if listed or choice.learned or new else None

    def analyse() -> Analysis:
        return Analysis(model, statements, {*listed.random, *listed.trained} if listed else ())

    analysis = analyse()
    if adopt_fills(analysis):
        analysis = analyse()
    notes = rebuild_rotary_caches(analysis) if model.absent_bytes and not stripped else []
    if inputs := adopt_parameter_inputs(analysis, choice.learned):
        notes.append(f"{len(inputs)} inputs were parameters, and are now stored: {some(inputs)}.")
    analysis = analyse() if notes else analysis
    identities = _identities(analysis, stripped or {}, shared)
    chosen = choose(analysis, choice, identities, shared)
    requantized = _follow_quantization(analysis, chosen, choice)
    touched = {finding.stored for finding in chosen if split}
    if copies := [finding for finding in analysis.findings if finding.copy_at and finding.stored in touched]:
        editor = Editor(analysis.graph)
        copied_from = {editor.split(finding): finding.stored.name for finding in copies}
        analysis = analyse()
        identities = _identities(analysis, stripped or {}, shared)
        chosen = choose(analysis, choice, identities, shared, copied_from)
        requantized = _follow_quantization(analysis, chosen, choice)
    chosen |= {finding for finding in analysis.findings if finding.stored.name in new} if new else set()
    if stripped:
        note_data_files(analysis.graph, stripped.get("data_files", {}))
    return Prepared(
        analysis,
        chosen,
        requantized,
        dict(identities.ties),
        was_stripped=bool(stripped),
        external=bool(stripped and stripped.get("external")),
        forms=find_inherited(analysis, chosen, requantized, stripped),
        notes=notes,
        said_random=_said_random(analysis, listed),
        prefix=identities.prefix,
        transposed=shared.transposed if shared else set(),
    )


def _statements(choice: Choice, new: Container[str], listed: Ledger | None) -> Statements:
    """A value that was reset to 0 or 1 looks like a constant, so what an earlier command found is not judged again."""
    trained = set(listed.trained if listed else ())

    def statement(stored: Stored, readers: Iterable[Node]) -> Stated | None:
        names = [stored.name, *(node.name for node in readers if stored.is_float)] if choice.learned else []
        if choice.learned.match(names):
            return Stated(True, "user")
        if stored.name in new:
            return Stated(True, "place")
        if not listed:
            return None
        if stored.key in listed.random or (stored.absent and listed.is_stripped):
            return Stated(True, "exporter")
        if stored.key in trained:
            return Stated(True, None)
        if stored.key in listed.fixed and not stored.absent and listed.fixed[stored.key] in (None, stored.checksum()):
            return Stated(False, "exporter")
        return None

    return statement


def _said_random(analysis: Analysis, listed: Ledger | None) -> dict[Stored, int | None]:
    held = {stored.key: stored for stored, *_ in analysis.graph.holdings}
    said: dict[Stored, int | None] = {}
    for key, checksum in listed.random.items() if listed else ():
        if stored := held.get(key):
            said[stored] = checksum if checksum is None or type_in(checksum) == stored.data_type else CONVERTED
    has_list = listed is not None and listed.is_complete
    if listed and has_list and held.keys() >= listed.random.keys():
        return said
    # Releases up to 0.2.0 recorded only what was chosen, and a quantizer gives the tensors new names.
    trained = set(listed.trained if listed else ())
    for made in recipe.history(analysis.graph.model.proto):
        choice = Choice(made.get("only"), made.get("keep", ()), made.get("op_type"))
        for finding in choose(analysis, choice, Identities()):
            if finding.stored.key not in trained:
                said.setdefault(finding.stored, CONVERTED if has_list else None)
    return said


def _identities(analysis: Analysis, stripped: dict[str, Any], shared: Shared | None) -> Identities:
    """A file that was stripped with the others knows its ties already."""
    ties = _ties(analysis) | {key: Tie(*tie) for key, tie in stripped.get("ties", {}).items()}
    if not shared or stripped.get("prefix"):
        return Identities(ties, stripped.get("prefix", ""))
    own = {key: tie._replace(table=shared.prefix + tie.table) for key, tie in ties.items()}
    return Identities({**own, **shared.ties}, shared.prefix)


def _ties(analysis: Analysis) -> dict[str, Tie]:
    learned = [finding for finding in analysis.findings if finding.verdict.learned]
    tables, weights = (
        [each.stored for each in learned if each.verdict.role is role] for role in (Role.EMBEDDING, Role.WEIGHT)
    )
    return find_ties(tables, weights)


def _follow_quantization(analysis: Analysis, chosen: set[Finding], choice: Choice) -> list[Quantized]:
    """Choose the scales of chosen tensors and of the activations after them, unless they are kept or shared."""
    everything = analysis.quantization.of_value.values()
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
        quantized
        for quantized in everything
        if quantized.tensor in tensors
        or (not quantized.tensor and quantized.scales and (whole or quantized.value in changed))
    ]
    members = set(requantized)
    for finding in analysis.findings:
        is_scale = finding.verdict.learned and finding.verdict.role is Role.CODING
        if is_scale and members >= {*analysis.quantized_by(finding)} and not choice.keep.match([finding.stored.name]):
            chosen.add(finding)
            if outer := analysis.quantization.of_tensor.get(finding.stored):  # The scale is quantized in its turn.
                parts = (*outer.scales, *outer.zero_points)
                chosen.update(analysis.finding(part) for part in parts if not choice.keep.match([part.name]))
    return requantized
