"""The gate of `verify --tolerance`: how far a model's outputs are from its source's, or from its own on the CPU."""

import math
from dataclasses import replace

from onnxinit.errors import OnnxInitError, some
from onnxinit.graph.nodes import Graph
from onnxinit.runtime import outputs as measure
from onnxinit.runtime.devices import Device
from onnxinit.runtime.inputs.maker import InputMaker
from onnxinit.runtime.outputs import Outputs
from onnxinit.runtime.probe.shapes import first_departure
from onnxinit.runtime.runner import Runner
from onnxinit.verification.run import Run, failure

MORE_INPUTS = 3  # made-up ones. On one alone, two unrelated classifiers can agree.
UNMOVED = 0.1  # A source that moves less between made-up inputs has seen nothing in them.
TOLD_APART = 4  # A pass then means something if the model is so many times nearer to its source than that.


def require_usable(tolerance: float | None, can_compare: bool) -> None:
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise OnnxInitError(f"The tolerance must be finite and not negative, not {tolerance}. Try --tolerance 0.01.")
    if tolerance is not None and not can_compare:
        raise OnnxInitError("--tolerance needs something to compare with. Pass --against SOURCE, or another --device.")


class MoreInputs:
    """Further made-up inputs. Make it while the model is open, and `compare` once its source is."""

    def __init__(self, subject: Runner, maker: InputMaker, run: Run) -> None:
        is_made_up = any(feed.name not in maker.given.values for feed in maker.graph.inputs)
        seeds = range(run.guess.seed + 1, run.guess.seed + 1 + MORE_INPUTS) if is_made_up and run.outputs else ()
        inputs = (maker.feeds(run.guess._replace(seed=seed)) for seed in seeds)
        self._runs = [(feeds, outputs) for feeds in inputs if (outputs := subject.attempt(feeds))]

    def compare(self, source: Runner, run: Run, first: Outputs, tolerance: float) -> None:
        """The run takes the input that is furthest off."""
        moves, worst = [], run.change or 0
        for feeds, outputs in self._runs:
            if expected := source.attempt(feeds):
                moves.append(measure.largest_change(expected, first))
                if (change := measure.largest_change(outputs, expected)) > worst:
                    run.feeds, run.outputs, run.change, worst = feeds, outputs, change, change
                    run.verification = replace(run.verification, outputs=measure.describe(outputs, expected))
        if moves and max(moves) < min(UNMOVED, tolerance, TOLD_APART * worst) and worst <= tolerance:
            run.warn(
                f"It is within the tolerance, but that shows little: the source moves by only {max(moves):.2g} "
                "between made-up inputs. Pass a real --input."
            )


def require_close(run: Run, tolerance: float, ours: tuple[Graph, Device], theirs: tuple[Graph, Device]) -> None:
    other = "those on the CPU" if ours[0] is theirs[0] else "the source's"
    if run.outputs and (missing := [each.name for each in theirs[0].main.outputs if each.name not in run.outputs]):
        raise failure(f"it lacks the source's output {some(missing)}", "Outputs are compared by name")
    if run.outputs and run.change is None:
        run.doubt(f"It runs, but {other} cannot be had on these inputs, so the tolerance was not checked")
    elif run.change is not None and not run.change <= tolerance:
        layer = first_departure(ours, theirs, run.feeds, tolerance)
        where = f"The first layer that is so far off is {layer!r}" if layer else "No layer that both have is so far off"
        if run.change == math.inf:
            raise failure(f"an output has another shape than {other}, or is not zero where that is all zero", where)
        raise failure(f"the outputs are {run.change:.3g} away from {other}, past the tolerance of {tolerance:g}", where)
