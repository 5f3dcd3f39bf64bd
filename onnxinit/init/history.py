"""What earlier commands have recorded in a model: which tensors are learned, and which of those are random."""

from collections.abc import Collection, Iterable
from typing import Any

from onnx import ModelProto

from onnxinit.graph.nodes import Node
from onnxinit.graph.stored import Stored
from onnxinit.init.choice import Choice
from onnxinit.init.matching import TiedChoice, choose
from onnxinit.options import ChoiceOptions
from onnxinit.storage import ledger, recipe
from onnxinit.storage.checksums import type_in
from onnxinit.structure.ties import Identities
from onnxinit.verdicts.findings import Analysis, Statements
from onnxinit.verdicts.policy import Stated

# The checksum of a random tensor that another tool has converted. Nothing shows whether it was trained first.
CONVERTED = -1
Checksums = dict[Stored, int | None]  # None in a file of a release that had none


class History:
    """Read before any pass, since passes remove recipes."""

    def __init__(self, proto: ModelProto) -> None:
        self.stripped: dict[str, Any] = recipe.recall(proto, recipe.STRIP) or {}  # the recipe of `strip`
        self._proto = proto
        self._ledger = ledger.read(proto)
        self._trained = set(self._ledger.trained) if self._ledger else set()

    @property
    def learned_keys(self) -> set[str]:
        return self._trained.union(self._ledger.random) if self._ledger else set()

    @property
    def had_data_file(self) -> bool:
        """Whether it is stripped, and its source had one."""
        return bool(self.stripped.get("external"))

    def statements(self, choice: Choice, new_tensors: Collection[str]) -> Statements | None:
        """What the user, this command and earlier ones say of a tensor, ahead of any judgement."""
        if not (self._ledger or choice.learned or new_tensors):
            return None

        def statement(stored: Stored, readers: Iterable[Node]) -> Stated | None:
            if choice.learned and choice.learned.match(_names(stored, readers)):
                return Stated(True, "user")
            if stored.name in new_tensors:
                return Stated(True, "place")
            return self._recorded(stored)

        return statement

    def _recorded(self, stored: Stored) -> Stated | None:
        """A value that was reset to 0 or 1 looks like a constant, so an earlier verdict is not made again."""
        listed = self._ledger
        if not listed:
            return None
        if stored.key in listed.random or (stored.absent and listed.is_stripped):
            return Stated(True, "exporter")
        if stored.key in self._trained:
            return Stated(True, None)
        if stored.key in listed.fixed and not stored.absent and listed.fixed[stored.key] in (None, stored.checksum()):
            return Stated(False, "exporter")
        return None

    def said_random(self, analysis: Analysis) -> Checksums:
        """The tensors that were given random values, each with the checksum that it then had."""
        by_key = {stored.key: stored for stored, *_ in analysis.graph.holdings}
        listed = self._ledger.random if self._ledger else {}
        said: Checksums = {}
        for key, checksum in listed.items():
            if stored := by_key.get(key):
                is_converted = checksum is not None and type_in(checksum) != stored.data_type
                said[stored] = CONVERTED if is_converted else checksum
        has_list = self._ledger is not None and self._ledger.is_complete
        if has_list and by_key.keys() >= listed.keys():
            return said
        # Releases up to 0.2.0 recorded only what was chosen, and a quantizer gives the tensors new names.
        for made in recipe.history(self._proto):
            choice = Choice(ChoiceOptions(made.get("only"), made.get("keep", ()), made.get("op_type")))
            for finding in choose(analysis, choice, Identities(), TiedChoice(), {}):
                if finding.stored.key not in self._trained:
                    said.setdefault(finding.stored, CONVERTED if has_list else None)
        return said


def _names(stored: Stored, readers: Iterable[Node]) -> list[str]:
    """Naming a node marks its floats, and leaves its shapes and axes alone."""
    if stored.is_float:
        return [stored.name, *(node.name for node in readers)]
    return [stored.name]
