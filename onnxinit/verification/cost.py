"""Compare the work that a model and its source do, where that depends on values and so on the weights."""

import math
from contextlib import suppress

from onnxinit.errors import CannotRunError
from onnxinit.graph.nodes import Graph, Node, Value
from onnxinit.ops.facts import Trait
from onnxinit.runtime.outputs import shape_of_output
from onnxinit.runtime.probe.graph import Tap, TapPoint
from onnxinit.runtime.probe.observe import observe
from onnxinit.runtime.runner import Runner
from onnxinit.structure.context import Context
from onnxinit.structure.work import find_value_dependent
from onnxinit.verification.run import Run

SAME_COST = 0.15  # a relative difference that is not worth a word


def warn_of_changed_cost(run: Run, is_stand_in: bool) -> None:
    if not run.source or not run.outputs or not find_value_dependent(run.subject.context.graph):
        return
    changes = []
    with suppress(CannotRunError):
        changes = _output_changes(run, run.source) or _selection_changes(run, run.source)
    if not changes:
        return
    more = f", and {len(changes) - 1} more like it" if len(changes) > 1 else ""
    advice = "Measure on a real --input" if is_stand_in else "--like-source makes a stand-in that costs the same"
    run.warn(f"Its work depends on the weights, and has changed: {changes[0]}{more}. {advice}.")


def _output_changes(run: Run, source: Runner) -> list[str]:
    source.sessions.release()  # so that one model is in memory at a time
    expected = source.run(run.inputs)
    source.close()
    changes = []
    for name in expected:
        new = shape_of_output(run.outputs.get(name))
        old = shape_of_output(expected[name])
        if _differ(math.prod(new), math.prod(old)):
            changes.append(f"output {name!r} has the shape {list(new)}, and the source's {list(old)}")
    return changes


def _selection_changes(run: Run, source: Runner) -> list[str]:
    """The two models' nodes are paired by their order, since --anonymize renames them."""
    ours = _selections(run.subject.context.graph)
    if not ours:
        return []
    theirs = _selections(source.context.graph)
    if len(ours) != len(theirs):
        return []
    new_sizes = _sizes(run, run.subject.context, list(ours))
    old_sizes = _sizes(run, source.context, list(theirs))
    changes = []
    for node, new, old in zip(ours.values(), new_sizes, old_sizes, strict=True):
        if _differ(new, old):
            changes.append(f"{node.name!r} selects {new:,} values, and in the source {old:,}")
    return changes


def _selections(graph: Graph) -> dict[Value, Node]:
    """What the main graph selects by value, unless it is an output."""
    selecting = (node for node in find_value_dependent(graph) if node.has(Trait.SELECTS) and node.scope is graph.main)
    return {node.output: node for node in selecting if node.output and not node.output.is_output}


def _sizes(run: Run, context: Context, values: list[Value]) -> list[int]:
    observation = observe(context, [Tap(value, _report_size) for value in values], run.maker, [run.guess], exact=True)
    return [int(observation.number(value) or 0) for value in values]


def _report_size(point: TapPoint) -> None:
    point.report(point.output.size())


def _differ(one: float, other: float) -> bool:
    return abs(one - other) > SAME_COST * max(one, other)
