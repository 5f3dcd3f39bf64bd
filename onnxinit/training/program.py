"""A graph as a function of PyTorch tensors, which onnx2fx makes of it."""

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx2fx
import torch
from onnx import ModelProto
from onnx2fx.graph_builder import GraphBuilder
from torch import Tensor

from onnxinit.errors import OnnxInitError, first_line, some
from onnxinit.graph.nodes import Node, Value
from onnxinit.graph.stored import Array, Stored
from onnxinit.runtime.probe.float32 import OTHER_FLOATS
from onnxinit.storage.write import to_proto
from onnxinit.structure.context import Context
from onnxinit.training.graph import TorchGraph
from onnxinit.training.mode import Mode

NEXT_STEP = "Export the model without it"


class _Builder(GraphBuilder):
    def _convert_nodes(self) -> None:
        """Ours are in order already. onnx2fx would sort them, in a time that grows with the square of their number."""
        for node in self.model.graph.node:
            try:
                handler, domain, _ = self._resolve_handler(node)
                self._register_outputs(node, handler(self, node), domain)
            except (onnx2fx.Onnx2FxError, LookupError, ValueError, TypeError, NotImplementedError) as error:
                cause = first_line(error).partition(". ")[0]
                message = f"onnx2fx cannot convert the {node.op_type} {node.name!r}: {cause}. {NEXT_STEP}."
                raise OnnxInitError(message) from error


class _Interpreter(torch.fx.Interpreter):
    def __init__(self, function: torch.fx.GraphModule, watched: Container[torch.fx.Node | None]) -> None:
        super().__init__(function, garbage_collect_values=False)
        self._watched = watched

    def run_node(self, n: torch.fx.Node) -> Any:
        result = super().run_node(n)
        if n in self._watched and isinstance(result, Tensor) and result.is_floating_point():
            return result.requires_grad_()
        return result


class Program:
    """Call it with a tensor for each slot, a mode and the inputs. It can be pickled, and copies share it."""

    def __init__(self, proto: ModelProto) -> None:
        self._proto = proto
        builder = _Builder(proto)
        self.function: torch.fx.GraphModule = builder.build()
        self.nodes: dict[str, torch.fx.Node] = builder.env  # by the name of the value that each computes

    def __call__(self, tensors: Sequence[Tensor], mode: Mode, *inputs: Any) -> tuple[Any, ...]:
        outputs = self.function.forward(mode, *inputs, *tensors)
        return outputs if isinstance(outputs, tuple) else (outputs,)

    def __reduce__(self) -> tuple[Any, ...]:
        return Program, (self._proto,)

    def __deepcopy__(self, memo: object) -> Program:
        return self


class Converted:
    """A model's program, and which of its values is which."""

    def __init__(self, context: Context, learned: Container[Stored] = (), frozen: Container[Stored] = ()) -> None:
        self.context = context
        self.graph = TorchGraph(context, learned, frozen)
        proto = to_proto(context.model.copy(self.graph.build()))
        self._require_known_operators()
        try:
            self.program = Program(proto)
        except onnx2fx.Onnx2FxError as error:  # It reads the types of all values first.
            raise OnnxInitError(f"onnx2fx cannot convert the model: {first_line(error)}. Use a float model.") from error

    def _require_known_operators(self) -> None:
        graph = self.context.graph
        unknown: dict[str, Node] = {}
        for node in graph.nodes:
            names = [(node.facts.domain, node.proto.op_type), ("", node.facts.as_float)]
            is_known = any(onnx2fx.is_supported(name, domain, graph.opsets.get(domain, 1)) for domain, name in names)
            if not is_known and not node.link:
                unknown.setdefault(f"{node.facts.domain}.{node.proto.op_type}".lstrip("."), node)
        if unknown:
            first = next(iter(unknown.values()))
            raise OnnxInitError(f"onnx2fx has no operator {some(unknown)}, as in the node {first.name!r}. {NEXT_STEP}.")

    def _node_of(self, value: Value) -> torch.fx.Node | None:
        return self.program.nodes.get(value.name)

    def trace(
        self,
        inputs: Mapping[str, Any],
        tensors: Sequence[Tensor],
        mode: Mode,
        given: Mapping[Value, Array] = {},
        watched: Iterable[Value] = (),
    ) -> Trace:
        """Run it once, and keep every value of the main graph.

        Those in `given` are taken, and not computed. Those in `watched` get a gradient, even after no parameter.
        """
        graph = self.context.graph
        interpreter = _Interpreter(self.program.function, {self._node_of(value) for value in watched})
        taken = {self.program.nodes[value.name]: as_tensor(array) for value, array in given.items()}
        arguments = [as_input(inputs.get(value.name)) for value in graph.inputs]
        failure = None
        try:
            outputs = interpreter.run(mode, *arguments, *tensors, initial_env=taken)
        except MemoryError:
            raise
        except Exception as error:  # onnx2fx's operators fail in every way.
            failure = error
        values = {}
        for node in graph.main.nodes:
            for value in (each for each in node.outputs if each and not each.stored):
                computed = self._node_of(value)
                if failure and computed not in interpreter.env:
                    cause = first_line(failure)
                    raise OnnxInitError(f"PyTorch cannot run {described(node)}: {cause}.") from failure
                values[value] = interpreter.env.get(computed)  # type: ignore[arg-type]
        if failure:
            raise failure
        return Trace(values, outputs if isinstance(outputs, tuple) else (outputs,))


class Trace:
    def __init__(self, values: dict[Value, Any], outputs: tuple[Any, ...]) -> None:
        self.values = values
        self.outputs = outputs

    def gradients(self, tensors: Sequence[Tensor]) -> Sequence[Tensor | None]:
        """Pass standard normal noise back from every output, as He et al. assume of a loss's gradient."""
        outputs = [each for each in self.outputs if has_gradient(each)]
        if not outputs or not tensors:
            return [None] * len(tensors)
        generator = torch.Generator().manual_seed(0)
        noise = [torch.randn(each.shape, generator=generator, dtype=each.dtype) for each in outputs]
        try:
            return torch.autograd.grad(outputs, tensors, noise, allow_unused=True)
        except RuntimeError as error:
            cause = first_line(error)
            raise OnnxInitError(f"PyTorch has no gradient for an operator: {cause}. {NEXT_STEP}.") from error


def has_gradient(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(has_gradient, value))
    return isinstance(value, Tensor) and value.requires_grad


def described(node: Node) -> str:
    return f"the {node.op} {node.name!r}"


def as_tensor(array: Array) -> Tensor:
    return torch.from_numpy(np.array(array))


def as_input(value: Any) -> Any:
    """The program computes in float32."""
    if isinstance(value, list):
        return [as_input(each) for each in value]
    if not isinstance(value, np.ndarray):
        return value
    if value.dtype.kind in "OSU":
        raise OnnxInitError(
            "The model takes text, which PyTorch has no tensors for. Export it from after its tokenizer."
        )
    return as_tensor(value if value.dtype.kind in "biuc" else value.astype(np.float32))


def tensor_of(stored: Stored) -> Tensor:
    """In float32 if it is any float."""
    if stored.absent:
        raise OnnxInitError(f"{stored.name!r} has no values. `onnxinit reinit` fills the model.")
    is_plain = stored.data_type in OTHER_FLOATS or stored.dtype.isbuiltin == 1
    if stored.sparse_shape or stored.is_text or not is_plain:
        kind = "sparse" if stored.sparse_shape else "text" if stored.is_text else stored.dtype.name
        raise OnnxInitError(f"{stored.name!r} is {kind}, which onnx2fx cannot compute with. Use the plain float model.")
    tensor: Tensor = as_input(stored.read().reshape(stored.shape))
    return tensor
