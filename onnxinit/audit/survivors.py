"""What a model shares with its source. Whatever is neither a formula nor a few numbers is a survivor."""

from collections.abc import Container, Sequence

import numpy as np

from onnxinit.audit.copies import find_copies, find_parts
from onnxinit.audit.derived import correlate_beyond_statistics, find_derived
from onnxinit.audit.raw import Needles, chunks_of
from onnxinit.constants.rebuild import are_round
from onnxinit.constants.round_numbers import ALONE, FEW, Precision
from onnxinit.graph.nodes import Graph
from onnxinit.graph.stored import Stored
from onnxinit.ops.facts import Role
from onnxinit.results.checks import Survivor
from onnxinit.storage import recipe
from onnxinit.structure.constancy import LABELS, Constancy
from onnxinit.structure.context import Context

INDEX_BITS = 32  # Narrower integers are quantized values.


class Search:
    """A search for everything in a source that could tell of its training.

    It reads no exporter's record. `learned` adds what would pass for a formula or a few numbers, and excuses nothing.
    """

    def __init__(self, source: Context, learned: Container[Stored]) -> None:
        self._source = source.graph
        self._quantization = source.quantization
        self._constancy = Constancy(source.graph, self._quantization)
        # In a stand-in, a norm's scales and a layer's biases follow from the channels' statistics, as its source's do.
        self.disclosed: dict[Stored, None] = {}
        self.wanted: list[Stored] = []
        self._excused: dict[Stored, int] = {}  # with how many numbers each leaves unexplained
        for stored, _, owners in source.graph.holdings:
            if not stored.size or stored.absent:
                continue
            is_opaque = any(node.facts.attributes.get(name) is Role.OPAQUE for node, name in owners)
            count = None if is_opaque else self._count_unexplained(stored, stored in learned)
            if count is None:
                self.wanted.append(stored)
            elif count:
                self._excused[stored] = count

    def _count_unexplained(self, stored: Stored, is_learned: bool) -> int | None:
        """Return None if it is to be looked for, and otherwise how many numbers that excuses."""
        if stored.size <= FEW and not is_learned:
            count = self._constancy.count_long_numbers(stored) if stored.is_float else 0
            return count if count and not self._constancy.proof(stored) else 0
        if _is_blank(stored):
            return 0
        if stored.is_text:
            return 0 if self._constancy.proof(stored) is LABELS else None
        if stored.size > FEW and self._constancy.proof(stored):
            return 0
        return None if is_learned else self._constancy.leftover(stored)

    def count_unexplained(self, subject: Graph) -> int:
        """How many of the excused numbers the model holds."""
        found = {stored for stored, _ in find_copies(list(self._excused), _with_values(subject))}
        return sum(self._excused[stored] for stored in found)

    def survivors(self, context: Context, in_files: Sequence[Survivor] | None = None) -> list[Survivor]:
        """`in_files` is what has been found among the bytes of the model's files, if those were searched already."""
        subject = context.graph
        where: dict[Stored, str] = {}
        if in_files is None:
            needles = Needles[Stored]()
            for stored in self.wanted if subject.model.files else ():
                needles.add(stored, stored)
            for path in reversed(subject.model.files):
                where |= dict.fromkeys(needles.found_in(chunks_of(path)), f"the file {path.name}")
        else:
            places = {each.name: each.found_in for each in in_files}
            where = {stored: places[stored.name] for stored in self.wanted if stored.name in places}
        quantization = context.quantization
        constancy = Constancy(subject, quantization)
        # A start of ones or zeros is what values near it round to, and no copy of them.
        others = [other for other in _with_values(subject) if other.size <= FEW or other.constant() not in (0, 1)]
        for stored, other in find_copies(self._missing(where), others):
            where[stored] = f"the tensor {other.name}"
        of_tensor = self._quantization.of_tensor | quantization.of_tensor
        packing = {stored: quantized.per_value for stored, quantized in of_tensor.items() if stored.shape}
        is_stand_in = bool((recipe.recall(subject.model.proto, recipe.REINIT) or {}).get("like_source"))
        for stored, other in find_derived(self._missing(where), others, packing):
            # A table that training started from a formula still correlates with that formula.
            if stored in where or constancy.proof(other):
                continue
            if is_stand_in and stored.is_vector:
                self.disclosed[stored] = None
            elif not is_stand_in or correlate_beyond_statistics(stored, other, packing):
                where[stored] = f"the tensor {other.name}, which is derived from it"
        for stored, other in find_parts(self._missing(where), _with_values(self._source), _with_values(subject)):
            if is_stand_in and stored.is_vector:
                self.disclosed[stored] = None
            elif not constancy.proof(other):
                where[stored] = f"the tensor {other.name}, which has a part of it"
        return [Survivor(stored.name, where[stored]) for stored in self.wanted if stored in where]

    def _missing(self, found: Container[Stored]) -> list[Stored]:
        return [stored for stored in self.wanted if stored not in found]


def _with_values(graph: Graph) -> list[Stored]:
    return [stored for stored, *_ in graph.holdings if stored.size and not stored.absent]


def _is_blank(stored: Stored) -> bool:
    """One plain value throughout tells nothing, and nor do one quantized value without its scale and a count from 0."""
    if stored.dtype.kind == "i" and stored.bits >= INDEX_BITS and stored.size <= FEW:
        return not stored.read().any() or np.array_equal(stored.read(), np.arange(stored.size))
    if stored.constant() is None:
        return False
    return not stored.is_float or are_round(stored.read(0, 1), Precision.of(stored.dtype), ALONE)
