"""Find the fewest nodes that still fail. Each check may take minutes, so the large cuts are tried first."""

import hashlib
from collections.abc import Callable, Collection, Iterator
from functools import partial

from onnxinit.graph.index import names_read
from onnxinit.graph.walks import walk
from onnxinit.reduction.case import Case, bodies_of, working_nodes
from onnxinit.reduction.cut import drop
from onnxinit.reduction.edges import Edges
from onnxinit.reduction.rewire import bypass, feed
from onnxinit.reduction.simplify import unwrapped, with_fixed_sizes, without_data_file
from onnxinit.verification.run import checker_complaint

Removal = Callable[[Edges, Collection[int]], Case | None]  # of the nodes at these positions


class Search:
    """`smallest` always fails, so the search can be stopped at any time."""

    def __init__(self, source: Case, fails: Callable[[Case], bool]) -> None:
        self._edges = Edges(source)
        self._fails = fails
        self._must_be_valid = not checker_complaint(source.model)  # Otherwise that may be the fault.
        self._passed: set[bytes] = set()

    @property
    def smallest(self) -> Case:
        return self._edges.case

    def run(self) -> None:
        self._try(with_fixed_sizes(self.smallest))
        self._cut_main_graph()
        while any(map(self._try, unwrapped(self.smallest))):
            self._cut_main_graph()
        self._cut_inside()
        self._try(without_data_file(self.smallest))

    def _try(self, candidate: Case | None) -> bool:
        """Adopt it if it fails."""
        if not candidate:
            return False
        key = hashlib.sha256(candidate.model.proto.SerializeToString()).digest()
        if key in self._passed or (self._must_be_valid and checker_complaint(candidate.model)):
            return False
        if not self._fails(candidate):
            self._passed.add(key)
            return False
        self._edges = Edges(candidate)
        return True

    def _cut_main_graph(self) -> None:
        self._cut_the_end()
        self._cut_the_start()
        self._remove_in_chunks(0, drop)
        self._remove_in_chunks(0, partial(bypass, 0))

    def _cut_the_end(self) -> None:
        """Bisect for the shortest start of the graph that fails."""
        passing = 0
        while (count := len(nodes := working_nodes(self.smallest.graph))) > passing + 1:
            middle = (passing + count) // 2
            if not self._try(drop(self._edges, nodes[middle:])):
                passing = middle

    def _cut_the_start(self) -> None:
        """The last node is needed, and most faults need few others. Keep the nearest 1, 2, 4... until it fails."""
        nodes = _nearest_to_the_last(self.smallest)
        count = 1
        while count < len(nodes) and not self._try(drop(self._edges, nodes[count:])):
            count *= 2

    def _cut_inside(self) -> None:
        """For a fault that needs its function or its subgraph."""
        number = 1
        while number < len(bodies_of(self.smallest.model.proto)):
            self._remove_in_chunks(number, partial(bypass, number))
            self._remove_in_chunks(number, partial(feed, number))
            number += 1
        if number > 1:
            self._remove_in_chunks(0, drop)

    def _remove_in_chunks(self, body_number: int, remove: Removal) -> None:
        """Try without each half of the nodes, then each quarter, and so on: Zeller's delta debugging."""

        def nodes() -> list[int]:
            left = bodies_of(self.smallest.model.proto)
            return working_nodes(left[body_number]) if body_number < len(left) else []

        for size in chunk_sizes(len(nodes())):
            # From the end, since some nodes can go only after their readers.
            for start in reversed(range(0, len(nodes()), size)):
                if chunk := nodes()[start : start + size]:
                    self._try(remove(self._edges, chunk))


def chunk_sizes(count: int) -> Iterator[int]:
    """All, a half, a quarter, and so on down to one."""
    while count > 1:
        yield count
        count = (count + 1) // 2
    yield 1


def _nearest_to_the_last(case: Case) -> list[int]:
    """All positions: the last node, then those that it depends on by their distance, then the rest from the end."""
    graph = case.graph
    nodes = working_nodes(graph)
    producers = {name: position for position in nodes for name in graph.node[position].output}

    def ahead_of(position: int) -> list[int]:
        node = graph.node[position]
        return [producers[name] for name in (*node.input, *sorted(names_read(node))) if name and name in producers]

    return list(dict.fromkeys([*walk(nodes[-1:], ahead_of), *reversed(nodes)]))
