"""Find embeddings that an exporter stored twice, the second time perhaps transposed."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from onnxinit.graph.stored import Stored

SAMPLED_ROWS, SAMPLED_COLUMNS = 16, 4  # trained matrices that agree in so many places are one


class Tie(NamedTuple):
    table: str  # the key of the embedding whose draw it repeats
    transposed: bool


def find_ties(tables: list[Stored], weights: list[Stored]) -> dict[str, Tie]:
    """Return the embedding that each of these learned tensors repeats, by key."""
    tables, weights = (list(filter(_is_matrix, each)) for each in (tables, weights))
    known: dict[tuple[int, ...], dict[bytes, str]] = defaultdict(dict)
    for table in tables:
        if sample := _sample(table, False):
            known[table.shape].setdefault(sample, table.key)
    ties = {}
    for stored in (*tables, *weights):
        for transposed in (False, True):
            candidates = known.get(stored.shape[:: -1 if transposed else 1])
            if candidates and (key := candidates.get(_sample(stored, transposed), stored.key)) != stored.key:
                ties[stored.key] = Tie(key, transposed)
    return ties


def _is_matrix(stored: Stored) -> bool:
    return len(stored.shape) == 2 and stored.is_float and stored.bits >= 16 and not stored.absent


def _sample(stored: Stored, transposed: bool) -> bytes:
    """Return values from all over the matrix, or nothing if they are too alike to tell it from another."""
    rows, columns = stored.shape[:: -1 if transposed else 1]
    cells = [
        (row * rows // SAMPLED_ROWS, (row + column * columns // SAMPLED_COLUMNS) % columns)
        for row in range(SAMPLED_ROWS)
        for column in range(SAMPLED_COLUMNS)
    ]
    offsets = [column * rows + row if transposed else row * columns + column for row, column in cells]
    values = np.concatenate([stored.read(offset, offset + 1) for offset in offsets]).astype(np.float32)
    return values.tobytes() if np.ptp(values) else b""
