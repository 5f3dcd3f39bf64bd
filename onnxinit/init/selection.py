"""Apply the user's choice to the verdicts, so that each stored tensor is either replaced or kept."""

from collections.abc import Collection, Container, Mapping
from dataclasses import dataclass, field

from onnxinit.errors import OnnxInitError, some
from onnxinit.graph.nodes import Value
from onnxinit.graph.stored import Stored
from onnxinit.init.choice import Choice
from onnxinit.init.history import CONVERTED, Checksums, History
from onnxinit.init.inherit import find_inherited
from onnxinit.init.matching import TiedChoice, choose
from onnxinit.ops.facts import Role
from onnxinit.storage.ledger import NewLedger
from onnxinit.structure.inherited import NOTHING_INHERITED, UNIT_PEAK, Inherited, input_range
from onnxinit.structure.quantization import Quantized
from onnxinit.structure.ties import Identities, Tie, find_ties
from onnxinit.verdicts.findings import Analysis, Finding

# The roles that are drawn at random. Copies take the draw of the one whose role comes first.
TIED_ROLES = (Role.EMBEDDING, Role.WEIGHT, Role.DATA)


@dataclass
class Shared:
    """What one file of a model has in common with the others. The defaults are those of a lone file."""

    prefix: str = ""  # of its tensors' identities
    ties: Mapping[str, Tie] = field(default_factory=dict)  # to tensors of earlier files
    transposed: set[str] = field(default_factory=set)  # the identities that some file repeats transposed
    choice: TiedChoice | None = None
    aliases: dict[str, str] = field(default_factory=dict)  # the anonymous identity for each real one so far
    input_names: set[str] = field(default_factory=set)


@dataclass
class Selection:
    """An analysed model, and what of it is to be replaced."""

    analysis: Analysis
    chosen: set[Finding]  # the learned ones to replace
    requantized: list[Quantized]  # the quantized tensors and activations that get new scales
    identities: Identities
    transposed: set[str]  # the identities that another file repeats transposed
    inherited: dict[str, Inherited]  # by the key of a chosen tensor
    said_random: Checksums  # by the file's recipe

    def chosen_in_order(self) -> list[Finding]:
        return [finding for finding in self.analysis.findings if finding in self.chosen]

    def inherited_by(self, stored: Stored) -> Inherited:
        return self.inherited.get(stored.key, NOTHING_INHERITED)

    def input_peak(self, quantized: Quantized) -> float:
        """The largest magnitude that callers pass to a quantized input."""
        if not quantized.scales:
            return UNIT_PEAK
        scale = quantized.scales[0]
        if self.analysis.finding(scale).verdict.learned:
            return self.inherited_by(scale).peak or UNIT_PEAK
        return max(map(abs, input_range(quantized) or (UNIT_PEAK,)))

    @property
    def learned_remaining(self) -> int:
        return sum(finding.stored.size for finding in self.analysis.learned if finding not in self.chosen)

    def refusal(self, finding: Finding) -> str | None:
        """Why it can be neither replaced nor kept as the choice has it."""
        if finding.verdict.learned and finding not in self.chosen:
            return "it has no values to keep" if finding.stored.absent else None
        return finding.verdict.refusal

    def require_possible(self) -> None:
        refused = [finding for finding in self.analysis.findings if self.refusal(finding)]
        if not refused:
            return
        first = refused[0]
        if not first.stored.absent and self.chosen.issubset(refused):
            way_out = "Nothing else is learned or chosen, so this model cannot be given fresh values."
        elif not first.stored.absent:
            way_out = f"To leave it as trained, pass --keep {first.stored.name!r}."
        elif first.verdict.learned:
            way_out = "Choose all of a weightless model."
        else:
            way_out = f"Get the whole model, or if it is learned pass --learned {first.stored.name!r}."
        names = some(finding.stored.name for finding in refused)
        raise OnnxInitError(f"Cannot replace {names}: {self.refusal(first)}. {way_out}")

    def is_random(self, stored: Stored) -> bool:
        """Whether it came without values, or with those that an earlier command gave it, perhaps converted."""
        if stored.absent:
            return True
        if stored not in self.said_random:
            return False
        return self.said_random[stored] in (None, CONVERTED) or self.said_random[stored] == stored.checksum()

    def random_once_replaced(self) -> set[Stored]:
        chosen = {finding.stored for finding in self.chosen}
        return chosen | {stored for stored in self.said_random if stored not in chosen and self.is_random(stored)}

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

    def rekey(self, keys: dict[Stored, str], aliases: dict[str, str]) -> None:
        """Go by new keys, so that neither a recipe nor a draw tells of the old. `aliases` gathers all files' so far."""
        ties, prefix = self.identities
        new_keys = {stored.key: key for stored, key in keys.items()}
        aliases |= {prefix + old: prefix + new for old, new in new_keys.items()}
        for tie in ties.values():  # The file that it names is not at hand.
            aliases.setdefault(tie.table, f"shared{len(aliases)}")
        ties = {new_keys[key]: tie._replace(table=aliases[tie.table]) for key, tie in ties.items() if key in new_keys}
        self.identities = Identities(ties, prefix)
        self.inherited = {new_keys[key]: each for key, each in self.inherited.items() if key in new_keys}
        self.transposed = {aliases.get(identity, identity) for identity in self.transposed}
        for stored, key in keys.items():
            stored.key = key


def select(
    analysis: Analysis,
    choice: Choice,
    history: History,
    shared: Shared,
    new_tensors: Collection[str],
    copied_from: Mapping[str, str],
) -> Selection:
    """`new_tensors` names those that this command has added, which no choice leaves out."""
    identities = _identities(analysis, history, shared)
    chosen = choose(analysis, choice, identities, shared.choice or TiedChoice(), copied_from)
    requantized = _requantized(analysis, chosen)
    chosen |= _scales_and_zero_points(analysis, requantized, choice)
    chosen |= {finding for finding in analysis.findings if finding.stored.name in new_tensors}
    return Selection(
        analysis=analysis,
        chosen=chosen,
        requantized=requantized,
        identities=identities,
        transposed=shared.transposed,
        inherited=find_inherited(analysis, chosen, requantized, history.stripped),
        said_random=history.said_random(analysis),
    )


def _identities(analysis: Analysis, history: History, shared: Shared) -> Identities:
    """A file that was stripped with the others knows its ties already."""
    learned = analysis.learned
    tables = [each.stored for role in TIED_ROLES for each in learned if each.verdict.role is role]
    ties = find_ties(dict.fromkeys(tables))
    ties |= {key: Tie(*tie) for key, tie in history.stripped.get("ties", {}).items()}
    if prefix := history.stripped.get("prefix"):
        return Identities(ties, prefix)
    own = {key: tie._replace(table=shared.prefix + tie.table) for key, tie in ties.items()}
    return Identities({**own, **shared.ties}, shared.prefix)


def _requantized(analysis: Analysis, chosen: set[Finding]) -> list[Quantized]:
    """The chosen quantized tensors, and the quantized activations that come after any chosen tensor."""
    everything = analysis.quantization.of_value.values()
    if not everything:
        return []
    tensors = {finding.stored for finding in chosen}
    is_whole = all(each in chosen or each.verdict.role is Role.CODING for each in analysis.learned)
    changed = set() if is_whole else _values_after(analysis, tensors)
    found = []
    for quantized in everything:
        if quantized.tensor:
            is_affected = quantized.tensor in tensors
        else:
            is_affected = bool(quantized.scales) and (is_whole or quantized.value in changed)
        if is_affected:
            found.append(quantized)
    return found


def _values_after(analysis: Analysis, tensors: set[Stored]) -> set[Value | None]:
    changed: set[Value | None] = set()
    for node in analysis.graph.nodes:
        if any(value and (value in changed or value.stored in tensors) for value in node.inputs):
            changed.update(node.outputs)
    return changed


def _scales_and_zero_points(analysis: Analysis, requantized: list[Quantized], choice: Choice) -> set[Finding]:
    """Those that serve only these, unless they are kept by name."""
    members = set(requantized)
    found = set()
    for finding in analysis.learned:
        if finding.verdict.role is not Role.CODING or not members.issuperset(analysis.quantized_by(finding)):
            continue
        if choice.keep.match([finding.stored.name]):
            continue
        found.add(finding)
        if outer := analysis.quantization.of_tensor.get(finding.stored):  # The scale is quantized in its turn.
            parts = (*outer.scales, *outer.zero_points)
            found.update(analysis.finding(part) for part in parts if not choice.keep.match([part.name]))
    return found
