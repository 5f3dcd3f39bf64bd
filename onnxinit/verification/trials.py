"""The inputs that a gate tries: the user's samples, or made-up ones that reach what one plain input does not."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from onnxinit.errors import CannotRunError
from onnxinit.graph.nodes import Node, Scope, Value
from onnxinit.ops.facts import Trait
from onnxinit.runtime.inputs.maker import Arrays, Guess, InputMaker
from onnxinit.runtime.inputs.samples import Samples
from onnxinit.runtime.probe.graph import Tap, TapPoint
from onnxinit.runtime.probe.observe import observe_runs
from onnxinit.structure.context import Context
from onnxinit.verification.run import Run

PLAIN_INPUTS = 4  # made-up ones. On one alone, two unrelated classifiers can agree.
BATCH = 2
CACHED_TOKENS = 8


class Trial(NamedTuple):
    """One run of both models."""

    name: str
    maker: InputMaker
    guess: Guess
    is_given: bool  # so it must be checked. A made-up input that the source fails on was only a bad guess.
    is_plain: bool = True  # It differs from the first trial only in its values.


def given_trials(run: Run, samples: Samples) -> Iterator[Trial]:
    for sample in samples:
        yield Trial(sample.name, run.maker.with_sample(sample.user), run.guess, is_given=True)


def made_up_trials(run: Run) -> list[Trial]:
    """Trials of one name are alternatives, of which the source must run one."""
    first = run.guess
    trials = [
        Trial(f"made-up input {number + 1}", run.maker, first._replace(seed=first.seed + number), is_given=False)
        for number in range(PLAIN_INPUTS)
    ]
    variations = [(f"a batch of {BATCH}", first._replace(batch=BATCH))]
    variations.append(("a mask with padding", first._replace(padded=True)))
    if run.maker.makes_up_cache(first):
        for tokens in dict.fromkeys([first.size, 1]):  # Many decoders take one token a step.
            variations.append(("a filled cache", first._replace(past=CACHED_TOKENS, size=tokens)))
    for switch in run.maker.switches(first):
        variations.append((f"the other value of {switch!r}", first._replace(flipped=switch)))
    return trials + [
        Trial(name, run.maker, guess, is_given=False, is_plain=False)
        for name, guess in variations
        if not _are_equal(run.maker.make(guess), run.inputs)
    ]


def _are_equal(inputs: Arrays, others: Arrays) -> bool:
    return all(np.array_equal(value, others[name]) for name, value in inputs.items())


def untaken_branches(context: Context, maker: InputMaker, guesses: list[Guess]) -> list[str]:
    """Name the branches that depend on the inputs' values, and that none of these guesses leads into."""
    witnesses: dict[Value, str] = {}
    for node in filter(_is_switched, context.graph.nodes):
        for attribute, (body,) in node.bodies.items():
            if value := _first_result(body):
                witnesses[value] = f"the {attribute.replace('_', ' ')} of {node.name!r}"
    if not witnesses:
        return []
    taps = [Tap(value, _report_reached) for value in witnesses]
    try:
        observations = observe_runs(context, taps, maker, guesses, exact=True, runs=len(guesses))
    except CannotRunError:
        return [f"perhaps {name}" for name in witnesses.values()]
    return [name for value, name in witnesses.items() if all(each.array(value) is None for each in observations)]


def _is_switched(node: Node) -> bool:
    condition = node.input(0)
    return node.has(Trait.BRANCHES) and condition is not None and not condition.static


def _first_result(body: Scope) -> Value | None:
    return next((node.output for node in body.nodes if node.output and not node.link and not node.output.static), None)


def _report_reached(point: TapPoint) -> None:
    point.report(point.output.op("Size").cast(TensorProto.DOUBLE).reshape(1))
