"""What a stored tensor's own values and its place prove. No exporter's record is read here.

The values are read only as far as needed: a glance at both ends rules out nearly every weight, and a block from the
middle most of the rest.
"""

import math
from collections.abc import Iterator
from functools import cache, cached_property
from typing import NamedTuple

import ml_dtypes
import numpy as np

from onnxinit.constants import noise, waves
from onnxinit.constants.leftover import count_leftover
from onnxinit.constants.rebuild import are_round, rebuild, without_broadcast
from onnxinit.constants.round_numbers import ALONE, FEW, SINGLE_EPS, Precision, distinct
from onnxinit.graph import walks
from onnxinit.graph.nodes import Graph, Holding, Node, Value, readers
from onnxinit.graph.stored import Array, Stored
from onnxinit.ops.facts import Role
from onnxinit.results.rewrites import Evidence
from onnxinit.structure.quantization import Quantization

GLANCE_VALUES = 64
BLOCK_VALUES = 1 << 14  # tested for noise at a time
MAX_BLOCKS = 16  # spread from a table's start to its end
ALWAYS_TRIED_VALUES = 1024  # A smaller table can look like noise and still be rebuilt.
MAX_WHOLE_VALUES = 1 << 24  # A larger table is rebuilt in slabs.
MAX_FITTED_VALUES = 1 << 20  # Of a longer table of sinusoids, the rest need only follow from its first rows.


class Proof(NamedTuple):
    """Why a value cannot have come from training."""

    evidence: Evidence
    reason: str
    unproven: int = 0  # numbers in it that nothing explains, and that are kept on the evidence's word alone


LABELS = Proof("place", "class labels")


class Constancy:
    """Proofs for the tensors of one graph. The policy and the audit each ask, and neither can change the answer."""

    def __init__(self, graph: Graph, quantization: Quantization) -> None:
        self._graph, self._quantization = graph, quantization
        self._proofs: dict[object, str | None] = {}  # by content, since each layer may have a copy of one mask
        self.proof, self.is_doubtful = cache(self._proof), cache(self._is_doubtful)
        self.leftover, self.roles = cache(self._leftover), cache(self._roles)
        self._is_noise_at_a_glance, self._is_noise_inside = cache(self._glance), cache(self._look_inside)

    @cached_property
    def _holdings(self) -> dict[Stored, Holding]:
        return {holding.stored: holding for holding in self._graph.holdings}

    def _proof(self, stored: Stored) -> Proof | None:
        """What keeps it, whoever wrote it."""
        if self.is_labels(stored):
            return LABELS
        if not self._is_readable(stored):
            return None
        if stored.size > FEW and not stored.is_float and self.roles(stored) == {Role.SETTING}:
            return Proof("place", "sizes")
        reason = None if self._is_ruled_out(stored) else self._rebuilt(stored)
        return Proof("values", reason) if reason else None

    def _leftover(self, stored: Stored) -> int | None:
        """How many numbers of a table no formula explains, if they are only a few."""
        if not self._is_readable(stored) or self._is_noise_at_a_glance(stored) or self._is_noise_inside(stored):
            return None  # A small table that is pruned or clustered would leave few numbers too.
        values = self._first_rows_of_waves(stored)
        if values is None and stored.size <= MAX_WHOLE_VALUES:
            values = self._real(stored, stored.read()).reshape(stored.shape)
        if values is None:
            return None
        counts = (count_leftover(values, precision) for precision in self._precisions(stored, values))
        return next((count for count in counts if count is not None), None)

    def _is_doubtful(self, stored: Stored) -> bool:
        """Whether a tensor that has no proof looks like a formula all the same."""
        if stored.size == 1 or not self._is_readable(stored) or self._is_noise_at_a_glance(stored):
            return False
        if not stored.is_float and (not self._step(stored) or stored.size <= 2 * FEW):
            return bool(self._step(stored))  # So few levels cannot tell a rounded filter from a weight.
        block = self._blocks(stored, 1)[0]
        is_regular = stored.size > FEW and not self._is_noise_inside(stored)
        # Many values that all fit a half-precision type were made in it, and recur by chance.
        precision = self._precisions(stored, block)[-1 if len(distinct(block)) > FEW else 0]
        return is_regular or noise.hints_at_formula(block, precision)

    def is_noise(self, stored: Stored) -> bool:
        """Whether a table's distinct values follow no curve, even if they are repeated in a pattern."""
        if stored.size <= FEW or not stored.is_float or not self._is_readable(stored):
            return False
        return self._is_noise_at_a_glance(stored) or self._is_noise_inside(stored)

    def is_round(self, stored: Stored, odds: float) -> bool:
        """Whether its few numbers are round, at these odds of a trained one passing."""
        if not self._is_readable(stored):
            return False
        values = self._real(stored, stored.read())
        return any(_are_round(values.tobytes(), values.dtype, each, odds) for each in self._precisions(stored, values))

    def count_long_numbers(self, stored: Stored) -> int:
        """How many distinct numbers a small tensor holds, unless they are round."""
        if not self._is_readable(stored) or self.is_round(stored, ALONE):
            return 0
        return len(distinct(stored.read().astype(np.float64)))

    def is_broadcast_of_few(self, stored: Stored) -> bool:
        return without_broadcast(self._blocks(stored, 1)[0]).size <= FEW

    def seems_empty(self, stored: Stored) -> bool:
        """Whether blocks from all over it are zero, without reading the rest."""
        return self._is_readable(stored) and not any(block.any() for block in self._blocks(stored, MAX_BLOCKS))

    def _roles(self, stored: Stored) -> set[Role]:
        """The roles in which nodes read it, directly or after rearranging it."""

        def rearranges(node: Node, slot: int) -> bool:
            is_moved = node.facts.role(slot) is Role.DATA and walks.moves(node)
            return is_moved and node.output is not None and node.output.static

        def step(value: Value) -> list[Value]:
            return [node.output for node, slot in value.readers if node.output and rearranges(node, slot)]

        values = walks.walk(self._holdings[stored].values, step)
        edges = (edge for value in values for edge in readers(value))
        return {node.facts.role(slot) for node, slot in edges if not rearranges(node, slot)}

    def is_labels(self, stored: Stored) -> bool:
        _, values, owners = self._holdings[stored]
        if any(node.facts.attributes.get(name) is Role.LABEL for node, name in owners):
            return True
        nodes = [node for node, _ in owners] + [
            node for value in values for node, slot in value.readers[:1] if not slot
        ]
        if stored.is_float or stored.absent or not any(map(walks.names_classes, nodes)):
            return False
        return len(set(stored.read().tolist())) == stored.size  # The labels of a training set repeat.

    def _is_readable(self, stored: Stored) -> bool:
        """Quantized values have real values here only if one scale serves them all."""
        if stored.absent or not stored.size or stored.dtype.kind in "Oc":
            return False
        quantized = self._quantization.of_tensor.get(stored)
        if not quantized or quantized.quantizer:
            return True
        parts = (*quantized.scales, *quantized.zero_points)
        return (
            bool(quantized.scales)
            and quantized.per_value == 1
            and all(part.size == 1 and not part.absent for part in parts)
        )

    def _step(self, stored: Stored) -> float:
        quantized = self._quantization.of_tensor.get(stored)
        return float(quantized.scales[0].read()[0]) if quantized and not quantized.quantizer else 0

    def _real(self, stored: Stored, values: Array) -> Array:
        if not (step := self._step(stored)):
            return values
        points = self._quantization.of_tensor[stored].zero_points
        return (values.astype(np.float32) - (float(points[0].read()[0]) if points else 0)) * np.float32(step)

    def _precisions(self, stored: Stored, values: Array) -> list[Precision]:
        """Its type's, and then that of a half-precision type that holds all of it, in which it may have been made."""
        if step := abs(self._step(stored)):  # A quantizer gives a lone number its last level, which loses nothing.
            return [Precision(8 * SINGLE_EPS) if stored.size == 1 else Precision(Precision.of(stored.dtype).eps, step)]
        with np.errstate(all="ignore"):
            halves = (ml_dtypes.bfloat16, np.float16) if stored.is_float and stored.bits > 16 else ()
            holding = [np.dtype(half) for half in halves if (values.astype(half).astype(values.dtype) == values).all()]
        return [Precision.of(dtype) for dtype in (stored.dtype, *holding[:1])]

    def _is_noise(self, stored: Stored, values: Array) -> bool:
        return all(noise.is_noise(values, precision) for precision in self._precisions(stored, values))

    def _glance(self, stored: Stored) -> bool:
        """Whether both ends are noise. Indices are too rare to be worth it, and a tiny tensor has no long runs."""
        is_real = stored.is_float or self._step(stored)
        if not is_real or stored.size < (2 * FEW if stored.is_vector else GLANCE_VALUES):
            return False
        width = next(size for size in reversed(stored.shape) if size > 1)
        ends = (stored.read(start, start + GLANCE_VALUES) for start in {0, max(stored.size - GLANCE_VALUES, 0)})
        runs = (self._real(stored, end).astype(np.float64).tolist() for end in ends)
        return all(noise.is_noise_at_a_glance(run, width) for run in runs)

    def _is_ruled_out(self, stored: Stored) -> bool:
        if self._is_noise_at_a_glance(stored):
            return True
        if stored.size <= ALWAYS_TRIED_VALUES:
            return False
        return self._is_noise_inside(stored)

    def _look_inside(self, stored: Stored) -> bool:
        return self._is_noise(stored, self._blocks(stored, 1)[0])

    def _blocks(self, stored: Stored, count: int) -> list[Array]:
        """Whole rows, from the middle or from all over."""
        if stored.size <= BLOCK_VALUES:
            return [self._real(stored, stored.read()).reshape(stored.shape)]
        row = _row_shape(stored, BLOCK_VALUES // FEW) or (min(stored.shape[-1], BLOCK_VALUES),)
        width = math.prod(row)
        rows, height = stored.size // width, max(BLOCK_VALUES // width, FEW)
        last = max(rows - height, 0)
        starts = {last * at // (count - 1) for at in range(count)} if count > 1 else {last // 3}
        runs = (stored.read(start * width, min(start + height, rows) * width) for start in sorted(starts))
        return [self._real(stored, run).reshape(-1, *row) for run in runs]

    def _first_rows_of_waves(self, stored: Stored) -> Array | None:
        """Of a long table whose columns are sinusoids throughout, return the start, which then stands for it."""
        width = stored.shape[-1] if stored.shape else 1
        height = MAX_FITTED_VALUES // width
        if stored.size <= MAX_FITTED_VALUES or height < width:
            return None
        overlap, step = 3, BLOCK_VALUES // width + FEW  # Each row follows from the three before it.
        for start in range(0, stored.size // width - overlap, step):
            rows = self._real(stored, stored.read(start * width, (start + step + overlap) * width)).reshape(-1, width)
            precision = self._precisions(stored, rows)[-1]
            if not waves.continues_waves(rows.astype(np.float32), start + len(rows), precision):
                return None
        first = self._real(stored, stored.read(0, height * width)).reshape(-1, width)
        is_wave = next(waves.fits(first.astype(np.float64), self._precisions(stored, first)[-1]), None)
        return first if is_wave else None

    def _pieces(self, stored: Stored) -> Iterator[Array]:
        """What must be rebuilt for the whole to be."""
        if (first := self._first_rows_of_waves(stored)) is not None:
            yield first
        elif stored.size <= MAX_WHOLE_VALUES:
            yield self._real(stored, stored.read()).reshape(-1, *stored.shape[1:])
        else:
            row = _row_shape(stored, BLOCK_VALUES)
            yield from (self._real(stored, slab).reshape(-1, *row) for slab in stored.slabs(math.prod(row)))

    def _rebuilt(self, stored: Stored) -> str | None:
        reason = None
        for values in self._pieces(stored):
            key = (values.shape, stored.dtype, self._step(stored), hash(values.tobytes()))
            if key not in self._proofs:
                found = (rebuild(values, precision) for precision in self._precisions(stored, values))
                self._proofs[key] = next(filter(None, found), None)
            if not (reason := self._proofs[key]):
                return None
        return reason


def _row_shape(stored: Stored, most: int) -> tuple[int, ...]:
    """As many of its last axes as hold at most so many values."""
    return next(stored.shape[at:] for at in range(1, len(stored.shape) + 1) if math.prod(stored.shape[at:]) <= most)


@cache
def _are_round(data: bytes, dtype: np.dtype[np.generic], precision: Precision, odds: float) -> bool:
    """A model repeats a few scalars thousands of times."""
    return are_round(np.frombuffer(data, dtype), precision, odds)
