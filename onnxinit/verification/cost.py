"""Compare the work that a model and its source do, where that depends on values and so on the weights."""

import math
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from onnxinit.errors import CannotRunError
from onnxinit.graph import walks
from onnxinit.graph.index import index
from onnxinit.graph.nodes import Graph, Node, Scope, Value
from onnxinit.graph.stored import Array
from onnxinit.ops.facts import Role, Trait
from onnxinit.runtime.outputs import shape_of_output
from onnxinit.runtime.probe.shapes import inner_values
from onnxinit.runtime.runner import Runner
from onnxinit.verification.run import Run

SAME_COST = 0.15  # a relative difference that is not worth a word


def value_dependent(graph: Graph) -> list[Node]:
    """The nodes whose work follows from what a layer computes: selections, routing, sizes, counts and conditions."""
    learned, found = set[Value | None](), []
    for node in graph.nodes:
        roles = {node.facts.role(slot) for slot, value in enumerate(node.inputs) if value in learned} - {Role.SHAPE}
        decides = node.bodies and any(body.outputs[:1] and body.outputs[0] in learned for body in _loop_bodies(node))
        if Role.SETTING in roles or decides or (node.has(Trait.SELECTS, Trait.ROUTES) and (roles or node.bodies)):
            found.append(node)
        if roles or node.bodies or walks.has_weight(node):
            learned.update(filter(None, node.outputs))
    return found


def _loop_bodies(node: Node) -> list[Scope]:
    return [body for bodies in node.bodies.values() for body in bodies] if node.has(Trait.LOOPS) else []


def cost_changes(graph: Graph, source: Runner, run: Run) -> list[str]:
    """Say how the sizes of the outputs, of what is selected on the way, and the experts' load differ."""
    if not run.outputs or not (ours := value_dependent(graph)):
        return []
    source.bench.release()
    found = []
    with suppress(CannotRunError):
        for name, expected in source.run(run.feeds).items():
            new, old = shape_of_output(run.outputs.get(name)), shape_of_output(expected)
            if _differ(math.prod(new), math.prod(old)):
                found.append(f"output {name!r} has the shape {list(new)}, and the source's {list(old)}")
        source.close()
        if not found:
            found += _inner_changes(graph, ours, index(source.model), run)
    return found


def _inner_changes(graph: Graph, nodes: list[Node], original: Graph, run: Run) -> Iterator[str]:
    sides = [(graph, _watched(graph, nodes)), (original, _watched(original, value_dependent(original)))]
    if not sides[0][1] or len(sides[0][1]) != len(sides[1][1]):
        return
    new, old = (inner_values(each, [value.name for value in watched.values()], run.feeds) for each, watched in sides)
    for (node, ours), theirs in zip(sides[0][1].items(), sides[1][1].values(), strict=True):
        sizes = [_work(node, found) for found in (new[ours.name], old[theirs.name])]
        if _differ(*sizes) and node.has(Trait.ROUTES):
            yield f"{node.name!r} spreads its tokens over {sizes[0]:.1f} experts, and the source over {sizes[1]:.1f}"
        elif _differ(*sizes):
            yield f"{node.name!r} selects {sizes[0]:,.0f} values, and in the source {sizes[1]:,.0f}"


def _watched(graph: Graph, nodes: list[Node]) -> dict[Node, Value]:
    """A router's scores, or what was selected unless it is an output."""
    values = {
        node: node.input(1) if node.has(Trait.ROUTES) else node.output for node in nodes if node.scope is graph.main
    }
    chosen = ((node, value) for node, value in values.items() if node.has(Trait.ROUTES, Trait.SELECTS))
    return {node: value for node, value in chosen if value and not value.is_output}


def _work(node: Node, values: Array) -> float:
    """For a router, the number of experts that would be as busy if all had the same load."""
    if not node.has(Trait.ROUTES) or not values.size:
        return values.size
    scores = values.astype(np.float32).reshape(-1, values.shape[-1])
    load = np.bincount(np.argsort(-scores, axis=1)[:, : node.attribute("k", 1)].ravel())
    return float(load.sum() ** 2 / (load**2).sum())


def _differ(one: float, other: float) -> bool:
    return abs(one - other) > SAME_COST * max(one, other)
