"""Apply the user's choice to the learned tensors. A weight that is stored twice is chosen or kept as one."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from onnxinit.init.choice import Choice
from onnxinit.ops.facts import DRAWN, Role
from onnxinit.structure.ties import Identities, Tie
from onnxinit.verdicts.findings import Analysis, Finding


class Matches(NamedTuple):
    wanted: set[Finding]  # by --only and --op-type
    kept: set[Finding]


@dataclass
class TiedChoice:
    """The identities of tied weights, and those of which the choice matches some copy."""

    tied: set[str] = field(default_factory=set)
    wanted: set[str] = field(default_factory=set)
    kept: set[str] = field(default_factory=set)

    def add(self, matches: Matches, identities: Identities) -> None:
        self.tied.update(tie.table for tie in identities.ties.values())
        for found, names in ((matches.wanted, self.wanted), (matches.kept, self.kept)):
            names.update(identities.of(finding.stored).table for finding in found)


class Shared(NamedTuple):
    """What one file of a model has in common with the others."""

    prefix: str
    ties: Mapping[str, Tie]
    transposed: set[str]  # the identities that some file repeats transposed
    choice: TiedChoice


def choose(
    analysis: Analysis,
    choice: Choice,
    identities: Identities,
    shared: Shared | None = None,
    copied_from: Mapping[str, str] = {},
) -> set[Finding]:
    """Scales and zero points are left out, since they follow what they encode."""
    learned = [each for each in analysis.findings if each.verdict.learned and each.verdict.role is not Role.CODING]
    if choice.is_everything:
        return set(learned)
    matches, copies = match(analysis, choice, copied_from), shared.choice if shared else TiedChoice()
    copies.add(matches, identities)

    def is_chosen(finding: Finding) -> bool:
        identity = identities.of(finding.stored).table
        if identity in copies.tied and finding.stored.size > 1:  # A lone number may recur by chance.
            return identity in copies.wanted and identity not in copies.kept
        return finding in matches.wanted and finding not in matches.kept

    return set(filter(is_chosen, learned))


def match(analysis: Analysis, choice: Choice, copied_from: Mapping[str, str] = {}) -> Matches:
    def names(finding: Finding) -> list[str]:
        own = [finding.stored.name, copied_from.get(finding.stored.name, finding.stored.name)]
        nodes = (*finding.readers, *finding.layers)
        return own + [name for node in nodes for name in (node.name, node.proto.name) if name]

    def types(finding: Finding) -> list[str]:
        return [op for node in finding.layers for op in (node.proto.op_type, *node.facts.plain_names)]

    wanted = set(analysis.findings)
    if choice.only:
        named = {finding for finding in analysis.findings if choice.only.match(names(finding))}
        layers = {node for finding in named if finding.verdict.role in DRAWN for node in finding.layers}
        biases = (finding for finding in analysis.findings if finding.verdict.role is Role.BIAS)
        wanted = named | {bias for bias in biases if not layers.isdisjoint(bias.layers)}
    if choice.op_types:
        wanted &= {finding for finding in analysis.findings if choice.op_types.match(types(finding))}
    return Matches(wanted, {finding for finding in analysis.findings if choice.keep.match(names(finding))})
