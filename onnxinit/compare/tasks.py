"""What the task cares about: the class that wins, and the direction of an embedding."""

import numpy as np

from onnxinit.compare.floats import Yardstick
from onnxinit.compare.terms import DEEP_FILL, Array, Difference, Share, Terms

IMAGE_RANK = 4  # From here on, a layer's output has its channels first.
MIN_CLASSES = 16  # A few outputs that are near each other may as well be measurements.
LIKELY = 0.5  # the score from which a single unit says yes


def measure_task(new: Array, old: Array, terms: Terms) -> Difference:
    """A layer's output may be class scores or an embedding, and no file says which, so it gets both measures."""
    if not old.size or not old.ndim:
        return Difference()
    axis = _class_axis(old)
    if old.shape[axis] == 1:
        if not (terms.is_head and terms.has_scores):
            return Difference()
        return _classes((new > LIKELY) == (old > LIKELY))
    found = _classes(new.argmax(axis) == old.argmax(axis)) if terms.is_head else Difference()
    if terms.is_head and terms.has_scores:
        return found
    return found._replace(cosine=_cosines(new, old, axis))


def distance_of_logits(new: Array, old: Array) -> float:
    """An offset that all classes share decides nothing, and would hide the errors that do. So it is taken away."""
    if not old.size or not old.ndim or old.shape[axis := _class_axis(old)] < MIN_CLASSES:
        return 0
    new, old = (each.astype(np.promote_types(each.dtype, np.float32), copy=False) for each in (new, old))
    offsets = old.mean(axis, keepdims=True)
    if old.min() <= -DEEP_FILL or abs(offsets).max() <= old.std():
        return 0
    return Yardstick(Terms()).distance(new - new.mean(axis, keepdims=True), old - offsets)


def _class_axis(values: Array) -> int:
    """An image has more rows than classes, unless it was pooled or has its channels last."""
    if values.ndim < IMAGE_RANK:
        return -1
    is_channels_last = values.shape[1] == values.shape[2] != values.shape[3]
    return -1 if is_channels_last else 1


def _classes(is_same: Array) -> Difference:
    return Difference(task="classes", agreeing=Share(int(is_same.sum()), is_same.size))


def _cosines(new: Array, old: Array, axis: int) -> Share:
    """Vectors that are zero or masked in the source have no direction."""
    with np.errstate(all="ignore"):
        new, old = (np.moveaxis(each.astype(np.float32, copy=False), axis, -1) for each in (new, old))
        if old.min() <= -DEEP_FILL:
            return Share()
        lengths = np.sqrt(np.vecdot(old, old))
        cosines = np.vecdot(new, old) / lengths / np.sqrt(np.vecdot(new, new))
    counted = np.nan_to_num(np.asarray(cosines)[lengths > 0]).clip(-1, 1)
    return Share(float(counted.sum(dtype=np.float64)), counted.size)
