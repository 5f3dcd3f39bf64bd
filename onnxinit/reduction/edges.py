"""What is known of a case's edges: their types from inference, and their values from a run on the CPU."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property

import numpy as np
from onnx import TypeProto, helper

from onnxinit.errors import CannotRunError
from onnxinit.graph.shapes import infer_types, shape_of
from onnxinit.graph.stored import Array
from onnxinit.reduction import marks
from onnxinit.reduction.case import Case, as_given
from onnxinit.reduction.prune import prune
from onnxinit.runtime.devices import CPU, Device
from onnxinit.runtime.inputs.maker import Arrays, InputMaker
from onnxinit.runtime.inputs.user import UserInputs
from onnxinit.runtime.limits import open_loops
from onnxinit.runtime.runner import Runner, Sessions
from onnxinit.structure.context import Context


class Edges:
    """Each answer is found when first asked for."""

    def __init__(self, case: Case) -> None:
        self.case = case
        self._context = Context(case.model)
        self._values: Arrays = {}

    @cached_property
    def types(self) -> dict[str, TypeProto]:
        tensors = self.case.graph.initializer
        stored = {tensor.name: helper.make_tensor_type_proto(tensor.data_type, tensor.dims) for tensor in tensors}
        return stored | infer_types(self.case.model.proto)

    @cached_property
    def _is_dynamic(self) -> bool:
        """Then no size may be fixed by a cut. A tool would find it at odds with the others, which is a new fault."""
        return any(None in (shape_of(value.declared) or ()) for value in self._context.graph.inputs)

    @cached_property
    def varying(self) -> set[str]:
        """Those that can differ from one run to the next."""
        graph = self._context.graph
        return marks.reached_by(graph, graph.inputs, through_shapes=self._is_dynamic)

    @cached_property
    def learned(self) -> set[str]:
        return marks.reached_by_weights(self._context.graph)

    @cached_property
    def private(self) -> set[str]:
        graph = self._context.graph
        given = [value for value in graph.inputs if value.name in self.case.private]
        return self.learned | marks.reached_by(graph, given)

    @cached_property
    def runs(self) -> bool:
        with suppress(CannotRunError):
            run(self.case)
            return True
        return False

    def is_known(self, name: str) -> bool:
        """Whether its inferred type is enough to declare it."""
        declared = self.types.get(name, TypeProto())
        if declared.WhichOneof("value") not in ("tensor_type", None):
            return True
        return bool(declared.tensor_type.elem_type) and shape_of(declared) is not None

    def values(self, names: Collection[str]) -> Arrays:
        """Only the nodes ahead of these are run, so what fails later does not matter. If those fail, there are none."""
        if missing := [name for name in names if name not in self._values]:
            probe = self.case.copy()
            del probe.graph.output[:]
            probe.graph.output.extend(helper.make_empty_tensor_value_info(name) for name in missing)
            with suppress(CannotRunError):
                self._values |= run(prune(probe))
        return {name: self._values[name] for name in names if name in self._values}

    def input_type(self, name: str) -> TypeProto | None:
        """None if it cannot be an input. Ask for its value first."""
        value = self._values.get(name)
        inferred = self.types[name] if self.is_known(name) else None
        if not isinstance(value, np.ndarray):
            return inferred if inferred and inferred.HasField("tensor_type") else None
        if self._is_dynamic:
            return inferred or _type_of(value, [None] * value.ndim)
        return _type_of(value, value.shape)

    def output_types(self, names: Iterable[str]) -> dict[str, TypeProto]:
        """After an operator that nothing knows, an output is taken to have the type and the rank of its input."""
        found = {name: self.types[name] if self.is_known(name) else None for name in names}
        values = self.values([name for name, declared in found.items() if not declared])
        for name, value in values.items():
            if isinstance(value, np.ndarray):
                found[name] = _type_of(value, [None] * value.ndim)
        return {name: declared or self._guess_type(name) for name, declared in found.items()}

    def _guess_type(self, name: str) -> TypeProto:
        producers = {output: node for node in self.case.graph.node if node.input for output in node.output}
        while not self.is_known(name) and name in producers:
            name = producers[name].input[0]
        declared = self.types.get(name, TypeProto())
        return helper.make_tensor_type_proto(declared.tensor_type.elem_type, [None] * len(shape_of(declared) or ()))


def _type_of(value: Array, shape: Sequence[int | None]) -> TypeProto:
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), shape)


@contextmanager
def lone_runner(context: Context, device: Device = CPU, light: bool = True) -> Iterator[Runner]:
    with Sessions(device, light) as sessions:
        sessions.may_never_stop = bool(open_loops(context.graph))
        yield sessions.runner(context)


def run(case: Case) -> Arrays:
    with lone_runner(Context(case.model)) as runner:
        return dict(runner.run(case.inputs))


def complete_inputs(context: Context, user: UserInputs) -> Arrays:
    """Make up what the user left open: the first guess with finite outputs, or else the one that got furthest."""
    maker = InputMaker(context, user)
    first_that_runs = None
    with lone_runner(context) as runner:
        can_try = maker.makes_up_values and not runner.load()
        for attempt in runner.try_guesses(maker, maker.guesses() if can_try else ()):
            if attempt.error:
                continue
            if not runner.not_finite(attempt.outputs):
                return attempt.inputs
            first_that_runs = first_that_runs or attempt.inputs
    return first_that_runs or maker.make(next(maker.guesses()))


def with_all_inputs(case: Case) -> Case:
    """Make up the values of its new inputs that no run could give."""
    with_values = case.inputs.keys() | {tensor.name for tensor in case.graph.initializer}
    if all(info.name in with_values for info in case.graph.input):
        return case
    made_up = complete_inputs(Context(case.model), as_given(case.inputs))
    return Case(case.model, made_up | case.inputs, case.private)
