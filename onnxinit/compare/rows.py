"""Compare outputs whose rows were picked by value, as detections are. Rows that only changed places are matched."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from onnxinit.compare.floats import Yardstick
from onnxinit.compare.terms import Array, Difference, Share, Terms, is_float

BOX = 4  # coordinates
MIN_OVERLAP = 0.5  # the IoU from which two boxes are the same one, as in PASCAL VOC
MAX_GAP = 0.25  # Rows without a box are the same one if they are this near, relative to their columns' sizes.
MAX_COLUMNS = 8  # of each output, that rows are told apart by. A mask or a descriptor has thousands.
MAX_PAIRS = 1 << 24  # of rows that are tried. Longer outputs are compared in place.
MIN_SORTED = 5  # Fewer rows are often in order by chance.
TIE_BREAK = 1e-9  # for each place that a row has moved, so that equal rows stay in theirs

Tensors = Mapping[str, Array]


class Table(NamedTuple):
    """The outputs that have a row for each thing that was picked."""

    names: list[str]
    axis: int  # of the rows. If it is 1, each item of the batch has its own.


class _Columns(NamedTuple):
    """What the columns of a table seem to be."""

    labels: list[int]  # which must be equal
    box: list[int]
    score: int | None


def find_table(new: Tensors, old: Tensors, terms: Mapping[str, Terms]) -> Table | None:
    ranked = {name: old[name].shape for name in old if terms[name].is_ranked and new[name].ndim == old[name].ndim > 0}
    ranks = {rank for name in ranked for rank in terms[name].ranks}
    wide = {name: shape for name, shape in ranked.items() if len(shape) > 2 or shape[1:] not in ((), (1,))}
    starts = {shape[:2] for shape in wide.values()}
    is_batched = len(starts) == 1 and any(len(shape) > 2 or shape[1] in ranks for shape in wide.values())
    axis = 1 if is_batched else 0
    candidates = {name: shape[: axis + 1] for name, shape in (wide or ranked).items()}
    picked = [name for name, start in candidates.items() if terms[name].is_selection or start[-1] in ranks]
    if not picked:
        return None
    first = picked[0]
    start, new_start = candidates[first], new[first].shape[: axis + 1]
    if start[:-1] != new_start[:-1] or start[-1] * new_start[-1] > MAX_PAIRS:
        return None
    names = [name for name, shape in ranked.items() if shape[: axis + 1] == start]
    return Table([name for name in names if new[name].shape == new_start + old[name].shape[axis + 1 :]], axis)


def compare_table(table: Table, new: Tensors, old: Tensors, terms: Mapping[str, Terms]) -> dict[str, Difference]:
    if not table.names:
        return {}
    found = dict.fromkeys(table.names, Difference())
    for item in np.ndindex(old[table.names[0]].shape[: table.axis]):
        new_rows = {name: _as_matrix(new[name][item]) for name in table.names}
        old_rows = {name: _as_matrix(old[name][item]) for name in table.names}
        for name, difference in _compare_rows(new_rows, old_rows, terms).items():
            found[name] = found[name].plus(difference)
    return found


def _as_matrix(values: Array) -> Array:
    return values.reshape(len(values), math.prod(values.shape[1:]))


def _compare_rows(new: Tensors, old: Tensors, terms: Mapping[str, Terms]) -> dict[str, Difference]:
    """Rows without a partner count by their share. The partners are compared as floats are."""
    new_keys, old_keys = _keys(new, old)
    new_kept, old_kept = _real_rows(new_keys), _real_rows(old_keys)
    new_keys, old_keys = new_keys[new_kept], old_keys[old_kept]
    columns = _read_columns(new_keys, old_keys)
    new_paired, old_paired = _pair(_gaps(new_keys, old_keys, columns))
    new_weights, old_weights = _weights(new_keys, columns), _weights(old_keys, columns)
    whole = float(new_weights.sum() + old_weights.sum())
    alone = float(np.delete(new_weights, new_paired).sum() + np.delete(old_weights, old_paired).sum())
    matching = Difference(differing=Share(alone, whole))
    if columns.box:
        matching = matching._replace(task="detections", agreeing=Share(whole - alone, whole))
    weights = old_weights[old_paired, None]
    found = {}
    for name in old:
        ours, theirs = new[name][new_kept[new_paired]], old[name][old_kept[old_paired]]
        distance = _distance_of_order(new[name][new_kept], old[name][old_kept])
        if is_float(theirs):
            distance = max(distance, Yardstick(Terms(terms[name].fills)).distance(ours * weights, theirs * weights))
        elif theirs.shape[1] > MAX_COLUMNS and theirs.size:
            distance = max(distance, float(np.mean(ours != theirs)))
        found[name] = matching._replace(distance=distance)
    return found


def _keys(new: Tensors, old: Tensors) -> tuple[Array, Array]:
    """The first columns of all outputs, side by side. Words become numbers."""
    columns = []
    for name in old:
        both: Array = np.vstack([each[name][:, :MAX_COLUMNS].astype(_key_type(old[name])) for each in (new, old)])
        if both.dtype.kind == "O":
            both = np.unique(both, return_inverse=True)[1].reshape(both.shape) + 1.0
        columns.append(both)
    keys = np.nan_to_num(np.hstack(columns))
    count = len(next(iter(new.values())))
    return keys[:count], keys[count:]


def _key_type(values: Array) -> type:
    return object if values.dtype.kind in "OSU" else np.float64


def _real_rows(keys: Array) -> Array:
    """A list of fixed length is padded with rows of 0 or -1."""
    is_padding = np.isin(keys, (0, -1)).all(1) & (keys.shape[1] > BOX)
    return np.flatnonzero(~is_padding)


def _read_columns(new: Array, old: Array) -> _Columns:
    """Whole numbers are labels. Four others in a row are a box, if one more or one less is a score."""
    rows = old if len(old) else new
    both = np.vstack([new, old])
    is_whole = (both == both.round()).all(0)
    numbers = np.flatnonzero(~is_whole).tolist()
    may_be_score = np.asarray(((rows >= 0) & (rows <= 1)).all(0))
    scores = [column for column in numbers if may_be_score[column]]
    for start in range(rows.shape[1] - BOX + 1):
        box = list(range(start, start + BOX))
        others = [column for column in scores if column not in box]
        is_alone = rows.shape[1] == BOX
        if (others or is_alone) and _may_be_box(rows[:, box], is_whole[box], may_be_score[box]):
            labels = [column for column in np.flatnonzero(is_whole).tolist() if column not in box]
            score = next((column for column in others if _is_descending(rows[:, column])), next(iter(others), None))
            return _Columns(labels, box, score)
    return _Columns(np.flatnonzero(is_whole).tolist(), [], None)


def _may_be_box(rows: Array, is_whole: Array, may_be_score: Array) -> bool:
    """As two corners, or as a centre or a corner and then a width and a height."""
    has_one_unit = not (may_be_score.any() and rows.max(initial=0) > BOX and len(rows) > 1)
    return bool(len(set(is_whole)) == 1 and has_one_unit and (_has_corners(rows) or (rows[:, 2:] >= 0).all()))


def _has_corners(boxes: Array) -> bool:
    return bool((boxes[:, 2:] >= boxes[:, :2]).all())


def _is_descending(column: Array) -> bool:
    return bool((column[:-1] >= column[1:]).all())


def _weights(keys: Array, columns: _Columns) -> Array:
    """A detection counts by its score, since a list of fixed length ends in rows that nobody uses."""
    return np.ones(len(keys)) if columns.score is None else keys[:, columns.score].clip(0, 1)


def _gaps(new: Array, old: Array, columns: _Columns) -> Array:
    """How far each new row is from each old one. It is infinite where they cannot be the same thing."""
    gaps = np.zeros((len(new), len(old)))
    if not gaps.size:
        return gaps
    for column in range(old.shape[1]):
        gap = abs(new[:, column, None] - old[:, column])
        if column in columns.labels:
            gaps[gap > 0] = math.inf
        elif size := np.sqrt(np.mean(old[:, column] ** 2)):
            gaps = np.maximum(gaps, gap / size)
    if columns.box:
        is_near = _overlaps(new[:, columns.box], old[:, columns.box]) >= MIN_OVERLAP
        return np.where(is_near | (gaps == 0), gaps, math.inf)
    return np.where(gaps <= MAX_GAP, gaps, math.inf)


def _overlaps(new: Array, old: Array) -> Array:
    """The IoU of each pair. A box without an area overlaps nothing but its like."""
    if not _has_corners(old):
        new, old = (np.hstack([box[:, :2] - box[:, 2:] / 2, box[:, :2] + box[:, 2:] / 2]) for box in (new, old))
    sides = np.minimum(new[:, None, 2:], old[:, 2:]) - np.maximum(new[:, None, :2], old[:, :2])
    shared = sides.clip(0).prod(-1)
    new_areas, old_areas = ((box[:, 2:] - box[:, :2]).clip(0).prod(-1) for box in (new, old))
    union = new_areas[:, None] + old_areas - shared
    return np.asarray(np.divide(shared, union, out=np.ones_like(shared), where=union > 0))


def _pair(gaps: Array) -> tuple[Array, Array]:
    """Match the nearest two rows, then the nearest two of the rest, and so on."""
    new_rows, old_rows = np.nonzero(np.isfinite(gaps))
    order = np.argsort(gaps[new_rows, old_rows] + TIE_BREAK * abs(new_rows - old_rows))
    partners: dict[int, int] = {}
    taken: set[int] = set()
    for new_row, old_row in zip(new_rows[order].tolist(), old_rows[order].tolist(), strict=True):
        if new_row not in partners and old_row not in taken:
            partners[new_row] = old_row
            taken.add(old_row)
            if len(taken) == min(gaps.shape):
                break
    return np.array(list(partners), int), np.array(list(partners.values()), int)


def _distance_of_order(new: Array, old: Array) -> float:
    """Close scores may change places. If the source's are sorted, ours must be nearly so, for users take the first."""
    if not is_float(old) or len(old) < MIN_SORTED:
        return 0
    distances = [0.0]
    for ours, theirs in zip(new.T[:MAX_COLUMNS].astype(float), old.T[:MAX_COLUMNS].astype(float), strict=False):
        if _is_descending(theirs):
            distances.append(Yardstick(Terms()).distance(ours, np.sort(ours)[::-1]))
    return max(distances)
