"""What a comparison is told about an output, and what it finds."""

from typing import Any, Literal, NamedTuple

from numpy.typing import NDArray

Array = NDArray[Any]
Task = Literal["classes", "detections"]

DEEP_FILL = 5000  # No bias or logit is below minus this, so such values are a mask whatever their pattern.


class Terms(NamedTuple):
    """What the graph says of one output."""

    fills: tuple[float, ...] = ()  # stored numbers that may stand in it, such as a mask's
    has_scores: bool = False  # A softmax or a sigmoid lies between it and the last layers.
    is_head: bool = False  # It is a layer's own output, so its largest value may name a class.
    is_label: bool = False  # It is the class that was picked.
    is_ranked: bool = False  # The order of its rows may depend on values.
    is_selection: bool = False  # and no layer comes after what has picked them
    ranks: tuple[int, ...] = ()  # how many rows each TopK before it keeps


class Share(NamedTuple):
    """So many out of so many. Shares of several samples add up."""

    part: float = 0
    whole: float = 0

    def plus(self, other: Share) -> Share:
        return Share(self.part + other.part, self.whole + other.whole)

    @property
    def ratio(self) -> float | None:
        return self.part / self.whole if self.whole else None


class Difference(NamedTuple):
    """Between one output of two models, on one sample or on several."""

    distance: float = 0  # of its floats, relative to their size, on the worst sample
    differing: Share = Share()  # of its integers, strings, keys or rows
    task: Task | None = None
    agreeing: Share = Share()  # of the task's decisions
    cosine: Share = Share()  # summed over its vectors

    @property
    def change(self) -> float:
        """What a tolerance is held against."""
        return max(self.distance, self.differing.ratio or 0)

    def plus(self, other: Difference) -> Difference:
        """A near tie flips one label in any conversion, so labels count over all samples. Floats count on each."""
        return Difference(
            max(self.distance, other.distance),
            self.differing.plus(other.differing),
            self.task or other.task,
            self.agreeing.plus(other.agreeing),
            self.cosine.plus(other.cosine),
        )


def is_float(values: Array) -> bool:
    return "float" in values.dtype.name
