"""Compare all outputs of two runs, be they tensors, sequences or maps. None is skipped."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnxinit.compare.floats import Yardstick
from onnxinit.compare.rows import compare_table, find_table
from onnxinit.compare.tasks import distance_of_logits, measure_task
from onnxinit.compare.terms import Array, Difference, Share, Terms, is_float

Outputs = Mapping[str, Any]
INCOMPARABLE = Difference(math.inf)  # Its shape or its kind is another, or it is missing.


class Comparer:
    """Compares a model's outputs with those of its source."""

    def __init__(self, terms: Mapping[str, Terms], examples: Sequence[Outputs] = ()) -> None:
        """`terms` and `examples`, the outputs on a few samples, are the source's."""
        self._terms = defaultdict(Terms, terms)
        tensors = defaultdict(list)
        for outputs in examples:
            for name, output in outputs.items():
                if isinstance(output, np.ndarray) and is_float(output):
                    tensors[name].append(output)
        self._yardsticks = {name: Yardstick(self._terms[name], found) for name, found in tensors.items()}

    def compare(self, outputs: Outputs, references: Outputs) -> dict[str, Difference]:
        tensors = {name: old for name, old in references.items() if _are_alike(outputs.get(name), old)}
        table = find_table(outputs, tensors, self._terms)
        in_table = compare_table(table, outputs, tensors, self._terms) if table else {}
        found = {}
        for name, old in references.items():
            if name in in_table:
                found[name] = in_table[name]
            else:
                found[name] = self._compare(name, outputs[name], old) if name in outputs else INCOMPARABLE
        return found

    def _compare(self, name: str, new: Any, old: Any) -> Difference:
        if _is_maps(old) and _is_maps(new):
            return self._compare_maps(name, new, old)
        if isinstance(old, list) and isinstance(new, list) and len(new) == len(old):
            total = Difference()
            for ours, theirs in zip(new, old, strict=True):
                total = total.plus(self._compare(name, ours, theirs))
            return total
        if isinstance(old, dict) and isinstance(new, dict):
            return self._compare_maps(name, [new], [old])
        if new is None and old is None:  # an optional output
            return Difference()
        if not _are_alike(new, old) or new.shape != old.shape:
            return INCOMPARABLE
        terms = self._terms[name]
        if is_float(old) or is_float(new):
            yardstick = self._yardsticks.get(name) or Yardstick(terms)
            distance = yardstick.distance(new, old)
            if 0 < distance < math.inf and terms.is_head and not terms.has_scores:
                distance = max(distance, distance_of_logits(new, old))
            return measure_task(new, old, terms)._replace(distance=distance)
        differing = int(np.count_nonzero(new != old))
        found = Difference(differing=Share(differing, old.size))
        if terms.is_label:
            return found._replace(task="classes", agreeing=Share(old.size - differing, old.size))
        return measure_task(new, old, terms)._replace(differing=found.differing) if terms.is_head else found

    def _compare_maps(self, name: str, new: list[dict[Any, Any]], old: list[dict[Any, Any]]) -> Difference:
        """ZipMap gives one map for each item of the batch, all with the same keys. A missing key's value is 0."""
        if len(new) != len(old):
            return INCOMPARABLE
        keys = list(old[0])
        all_keys = {*keys, *new[0]}
        ours, theirs = (np.array([[each.get(key, 0) for key in keys] for each in maps]) for maps in (new, old))
        shared = sum(key in new[0] for key in keys)
        return self._compare(name, ours, theirs).plus(
            Difference(differing=Share(len(all_keys) - shared, len(all_keys)))
        )


def largest_change(outputs: Outputs, references: Outputs, terms: Mapping[str, Terms]) -> float:
    """For one sample: the change of the output that has changed most."""
    return max((each.change for each in Comparer(terms).compare(outputs, references).values()), default=0)


def _is_maps(output: Any) -> bool:
    return isinstance(output, list) and bool(output) and isinstance(output[0], dict)


def _are_alike(new: Any, old: Any) -> bool:
    """Whether both are tensors of numbers, or both of words."""
    return isinstance(new, np.ndarray) and isinstance(old, np.ndarray) and _is_text(new) == _is_text(old)


def _is_text(values: Array) -> bool:
    return values.dtype.kind in "OSU"
