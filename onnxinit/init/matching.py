"""Match the user's patterns against the learned tensors. A weight that is stored twice is chosen or kept as one."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from onnxinit.init.choice import Choice
from onnxinit.ops.facts import DRAWN, Role
from onnxinit.structure.ties import Identities
from onnxinit.verdicts.findings import Analysis, Finding


class Matches(NamedTuple):
    wanted: set[Finding]  # by --only and --op-type
    kept: set[Finding]


@dataclass
class TiedChoice:
    """The identities of tied weights, and those of which the choice matches some copy, in any file."""

    tied: set[str] = field(default_factory=set)
    wanted: set[str] = field(default_factory=set)
    kept: set[str] = field(default_factory=set)

    def add(self, matches: Matches, identities: Identities) -> None:
        self.tied.update(tie.table for tie in identities.ties.values())
        self.wanted.update(identities.of(finding.stored).table for finding in matches.wanted)
        self.kept.update(identities.of(finding.stored).table for finding in matches.kept)


def choose(
    analysis: Analysis, choice: Choice, identities: Identities, copies: TiedChoice, copied_from: Mapping[str, str]
) -> set[Finding]:
    """Scales and zero points are left out, since they follow what they encode.

    `copied_from` has the original's name for each tensor that was split off, which answers to that name too.
    """
    learned = [finding for finding in analysis.learned if finding.verdict.role is not Role.CODING]
    if choice.is_everything:
        return set(learned)
    matches = _match(analysis.findings, choice, copied_from)
    copies.add(matches, identities)

    def is_chosen(finding: Finding) -> bool:
        identity = identities.of(finding.stored).table
        if identity in copies.tied and finding.stored.size > 1:  # A lone number may recur by chance.
            return identity in copies.wanted and identity not in copies.kept
        return finding in matches.wanted and finding not in matches.kept

    return set(filter(is_chosen, learned))


def _match(findings: list[Finding], choice: Choice, copied_from: Mapping[str, str]) -> Matches:
    wanted = set(findings)
    if choice.only:
        named = {finding for finding in findings if choice.only.match(_names(finding, copied_from))}
        layers = {node for finding in named if finding.verdict.role in DRAWN for node in finding.layers}
        biases = (finding for finding in findings if finding.verdict.role is Role.BIAS)
        wanted = named | {bias for bias in biases if not layers.isdisjoint(bias.layers)}
    if choice.op_types:
        wanted &= {finding for finding in findings if choice.op_types.match(_op_types(finding))}
    return Matches(wanted, {finding for finding in findings if choice.keep.match(_names(finding, copied_from))})


def _names(finding: Finding, copied_from: Mapping[str, str]) -> list[str]:
    """Its own, and those of its readers and its layers."""
    names = [finding.stored.name, copied_from.get(finding.stored.name, finding.stored.name)]
    for node in (*finding.readers, *finding.layers):
        names += filter(None, [node.name, node.proto.name])
    return names


def _op_types(finding: Finding) -> list[str]:
    return [op for node in finding.layers for op in (node.proto.op_type, *node.facts.plain_names)]
