"""What a model shares with its source. Whatever can be neither rebuilt nor shown to be code is a survivor."""

from collections.abc import Container, Sequence
from pathlib import Path

from onnxinit.audit.copies import find_copies
from onnxinit.audit.derived import correlate_beyond_statistics, find_derived
from onnxinit.audit.raw import in_bytes
from onnxinit.constants.rebuild import are_short
from onnxinit.constants.short import ALONE, FEW, Precision
from onnxinit.graph.nodes import Graph
from onnxinit.graph.stored import Stored
from onnxinit.ops.facts import Role
from onnxinit.records import Survivor
from onnxinit.storage import recipe
from onnxinit.storage.sources import FileRange
from onnxinit.structure.codes import Quantization
from onnxinit.structure.constancy import LABELS, Constancy


class Search:
    """A search for everything in a source that could tell of its training.

    `learned` adds tensors that would pass for constants. `excused` takes away only those of a few numbers.
    """

    def __init__(self, source: Graph, learned: Container[Stored], excused: Container[Stored]) -> None:
        self._quantization = Quantization(source)
        self._constancy = Constancy(source, self._quantization)
        # In a stand-in, a norm's scales and a layer's biases follow from the channels' statistics, as its source's do.
        self.disclosed: dict[Stored, None] = {}
        self.wanted = [
            stored
            for stored, _, owners in source.holdings
            if stored.size and not stored.absent and not (stored.size <= FEW and stored in excused)
            if any(node.facts.attributes.get(name) is Role.OPAQUE for node, name in owners)
            or self._is_telling(stored, stored in learned)
        ]

    def _is_telling(self, stored: Stored, is_learned: bool) -> bool:
        """One plain value throughout tells nothing, and nor does one code without its scale."""
        if stored.is_text:
            return self._constancy.proof(stored) is not LABELS
        if stored.constant() is not None:
            return stored.is_float and not are_short(stored.read(0, 1), Precision.of(stored.dtype), ALONE)
        if stored.size <= FEW and is_learned:
            return True
        return not self._constancy.proof(stored)

    def survivors(self, subject: Graph, beside: Sequence[Path] = ()) -> list[Survivor]:
        """`beside` has files that go with the model, such as a checkpoint left in its folder."""
        where: dict[Stored, str] = {}
        for path in dict.fromkeys((*subject.model.files, *beside)):
            found = in_bytes(self._missing(where), FileRange(path, 0, path.stat().st_size))
            where |= dict.fromkeys(found, f"the file {path.name}")
        quantization = Quantization(subject)
        constancy = Constancy(subject, quantization)
        others = [stored for stored, *_ in subject.holdings if stored.size and not stored.absent]
        # A start of ones or zeros is what values near it round to, and no copy of them.
        others = [other for other in others if other.size <= FEW or other.constant() not in (0, 1)]
        for stored, other in find_copies(self._missing(where), others):
            where[stored] = f"the tensor {other.name}"
        coded = self._quantization.of_tensor | quantization.of_tensor
        packing = {stored: codes.per_value for stored, codes in coded.items() if stored.shape}
        is_stand_in = bool((recipe.recall(subject.model.proto, recipe.REINIT) or {}).get("like_source"))
        for stored, other in find_derived(self._missing(where), others, packing):
            # A table that training started from a formula still correlates with that formula.
            if stored in where or constancy.proof(other):
                continue
            if is_stand_in and stored.is_vector:
                self.disclosed[stored] = None
            elif not is_stand_in or correlate_beyond_statistics(stored, other, packing):
                where[stored] = f"the tensor {other.name}, which is derived from it"
        return [Survivor(stored.name, where[stored]) for stored in self.wanted if stored in where]

    def _missing(self, found: Container[Stored]) -> list[Stored]:
        return [stored for stored in self.wanted if stored not in found]
