"""Run a copy of a model with taps in it, and return what they report.

The statistics are computed inside the graph, so that a run returns a few numbers for each layer and holds no more.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np
from onnx import ModelProto

from onnxinit.errors import CannotRunError
from onnxinit.graph.nodes import Value
from onnxinit.graph.stored import Array
from onnxinit.machine import fixed_threads
from onnxinit.runtime.devices import CPU, Device
from onnxinit.runtime.inputs.maker import IMAGENET_SIDE, Arrays, Guess, InputMaker
from onnxinit.runtime.limits import open_loops
from onnxinit.runtime.outputs import Outputs
from onnxinit.runtime.probe.float32 import Float32Graph
from onnxinit.runtime.probe.graph import NOT_REACHED, Key, ProbeGraph, Report, Tap
from onnxinit.runtime.probe.tensor import PREFIX
from onnxinit.runtime.runner import Attempt, Sessions
from onnxinit.structure.context import Context


@dataclass
class Observation:
    """One run. A tap that it did not reach, as in a branch that was not taken, has reported nothing."""

    reported: dict[Key, Array] = field(default_factory=dict)
    guess: Guess = field(default_factory=Guess)
    inputs: Arrays = field(default_factory=dict)
    outputs: Outputs = field(default_factory=dict)  # the model's own, unless the run was exact
    provider: str = ""
    device_nodes: int | None = None

    def array(self, value: Value, name: str = "") -> Array | None:
        """What the tap on this value reported or fetched under that name."""
        return self.reported.get((value, name))

    def number(self, value: Value, name: str = "") -> float | None:
        """The same, for a report of size 1."""
        found = self.array(value, name)
        return None if found is None else float(found[0])


def observe(
    context: Context,
    taps: Iterable[Tap],
    maker: InputMaker,
    guesses: Iterable[Guess] | None = None,
    device: Device = CPU,
    exact: bool = False,
    needs_outputs: bool = False,
) -> Observation:
    """Observe the model on the first of the guessed inputs that it runs on, or raise CannotRunError.

    The copy computes in float32, so every tap on an activation sees that type, in half-precision and quantized models
    too. With `exact`, it keeps the model's types. With no taps it runs only if the caller `needs_outputs`.
    """
    return observe_runs(context, taps, maker, guesses, device, exact, needs_outputs=needs_outputs)[0]


def observe_runs(
    context: Context,
    taps: Iterable[Tap],
    maker: InputMaker,
    guesses: Iterable[Guess] | None = None,
    device: Device = CPU,
    exact: bool = False,
    runs: int = 1,
    needs_outputs: bool = False,
) -> list[Observation]:
    """The same for several runs, each on the next guess that works. There may be fewer, but there is one."""
    probe = _Probe(context, taps, exact)
    if not probe.has_reports and not needs_outputs:
        return [Observation()]
    observations: list[Observation] = []
    errors: list[CannotRunError] = []
    with Sessions(device, threads=fixed_threads()) as sessions:
        sessions.may_never_stop = bool(open_loops(context.graph))
        runner = sessions.runner(Context(replace(context.model.copy(probe.proto), path=None)))
        if error := runner.load():
            raise type(error)(probe.with_own_names(str(error))) from error
        provider = runner.session.provider
        device_nodes = runner.session.device_nodes
        for attempt in runner.try_guesses(maker, maker.guesses() if guesses is None else guesses, IMAGENET_SIDE):
            if attempt.error:
                errors.append(attempt.error)
                continue
            observations.append(replace(probe.read(attempt), provider=provider, device_nodes=device_nodes))
            if len(observations) == runs:
                break
    if not observations:
        raise CannotRunError(f"{errors[0]}. {maker.advice()}")
    return observations


class _Probe:
    """The model that is run, and the meaning of its outputs."""

    def __init__(self, context: Context, taps: Iterable[Tap], exact: bool) -> None:
        graph = ProbeGraph(context, taps) if exact else Float32Graph(context, taps)
        self.proto: ModelProto = graph.build()
        self._fetched = graph.fetched
        self._replaced = {name: value.name for value, name in graph.renamed.items()}
        self._joined = _join(graph.reports[context.graph.main])
        own = [] if exact else context.graph.main.outputs
        self._own = {value.name: graph.name_of(value) for value in own}
        for name in dict.fromkeys([*self._own.values(), *self._fetched.values(), *self._joined]):
            self.proto.graph.output.add(name=name)

    @property
    def has_reports(self) -> bool:
        return bool(self._joined or self._fetched)

    def with_own_names(self, message: str) -> str:
        """Have a message of the runtime name the model's values, and not what has replaced them."""
        return re.sub(rf"{PREFIX}\d+", lambda match: self._replaced.get(match[0], match[0]), message)

    def read(self, attempt: Attempt) -> Observation:
        results = attempt.outputs
        reported = {key: results[name] for key, name in self._fetched.items()}
        for name, sizes in self._joined.items():
            if results[name].shape != (sum(sizes.values()),):
                raise ValueError("A tap has reported a tensor of another size than it said.")
            parts = np.split(results[name], np.cumsum(list(sizes.values()))[:-1])
            reported |= {key: part for key, part in zip(sizes, parts, strict=True) if part[0] != NOT_REACHED}
        outputs = {own: results[name] for own, name in self._own.items()}
        return Observation(reported, attempt.guess, attempt.inputs, outputs)


def _join(reports: dict[Key, Report]) -> dict[str, dict[Key, int]]:
    """Make one output of all reports of a type, since ONNX Runtime's time grows faster than the number of outputs.

    Return each output's name, with the size of each report in it.
    """
    by_type: dict[int, dict[Key, Report]] = defaultdict(dict)
    for key, report in reports.items():
        by_type[report.tensor.data_type][key] = report
    joined = {}
    for alike in by_type.values():
        first, *others = (report.tensor for report in alike.values())
        output = first.op("Concat", *others, axis=0)
        joined[output.name] = {key: report.size for key, report in alike.items()}
    return joined
