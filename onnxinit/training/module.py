"""The `torch.nn.Module` that `to_torch` returns."""

from collections.abc import Container, Mapping, Sequence
from fractions import Fraction
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor, nn

from onnxinit.errors import OnnxInitError, some
from onnxinit.graph.shapes import Shape
from onnxinit.training.batches import find_batch, require_separate_samples, run_in_groups
from onnxinit.training.mode import Mode
from onnxinit.training.program import Program


class Source(NamedTuple):
    """Where a slot of the program gets its tensor."""

    path: str  # in the module
    shape: tuple[int, ...] | None = None  # of a tied copy, if that is not the tensor's own
    is_transposed: bool = False


class Wiring(NamedTuple):
    program: Program
    input_shapes: Mapping[str, Shape | None]
    slots: Sequence[Source | Tensor]  # A setting is the tensor itself, and stays on the CPU.
    decayed: Container[str]  # the paths of the weights and embeddings
    recurrent_outputs: Container[int]
    can_stretch: bool  # The graph runs on a whole batch, though the file fixes its size.


class OnnxModule(nn.Module):
    """An ONNX model whose tensors are parameters and buffers, under the names that the file gives them."""

    def __init__(self) -> None:
        super().__init__()
        self.wiring: Wiring = None  # type: ignore[assignment]  # It is set once the tensors have their paths.
        self._has_separate_samples = False  # as far as is known

    def forward(self, *inputs: Any, as_logits: bool = False, **named: Any) -> Any:
        """Take the file's inputs, in order or by name. Return its output, or a tuple of several."""
        given = self._in_order(inputs, named)
        function = partial(self.wiring.program, self.fetch(self.wiring.slots))
        mode = Mode(next(self.parameters()).device, self.training, as_logits)
        batch = find_batch(self.wiring.input_shapes, given)
        outputs: Sequence[Any]
        if not batch:
            outputs = function(mode, *given)
        elif self.wiring.can_stretch and set(batch.axes) == {0}:
            outputs = function(mode._replace(stretch=Fraction(batch.size, batch.group)), *given)
        else:
            batch = batch._replace(recurrent_outputs=self.wiring.recurrent_outputs)
            if batch.group > 1 and not self._has_separate_samples:
                require_separate_samples(function, Mode(mode.device), batch, given)
                self._has_separate_samples = True
            outputs = run_in_groups(function, mode, batch, given)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def logits(self, *inputs: Any, **named: Any) -> Any:
        """The outputs ahead of a trailing Softmax or Sigmoid, as PyTorch's losses take them. Others are unchanged."""
        return self(*inputs, as_logits=True, **named)

    def parameter_groups(self) -> list[dict[str, Any]]:
        """For an optimizer, whose weight decay then acts on weights and embeddings, and spares slopes and the rest."""
        trained = {name: each for name, each in self.named_parameters() if each.requires_grad}
        decayed = [each for name, each in trained.items() if name in self.wiring.decayed]
        spared = [each for name, each in trained.items() if name not in self.wiring.decayed]
        return [{"params": decayed}, {"params": spared, "weight_decay": 0.0}]

    def __repr__(self) -> str:
        trained = sum(each.numel() for each in self.parameters() if each.requires_grad)
        return f"OnnxModule(inputs={self.wiring.input_shapes}, {trained:,} values to train)"

    def _in_order(self, inputs: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
        names = list(self.wiring.input_shapes)
        later = names[len(inputs) :]
        if len(inputs) > len(names) or set(named) != set(later):
            raise OnnxInitError(f"The model takes {some(names, len(names))}. Pass each of them once.")
        given = [*inputs, *(named[name] for name in later)]
        precision = next(self.parameters()).dtype
        return [each.to(precision) if isinstance(each, Tensor) and each.is_floating_point() else each for each in given]

    def fetch(self, slots: Sequence[Source | Tensor]) -> list[Tensor]:
        """They are looked up at every call, since `to` and `load_state_dict` may have replaced them."""
        return [each if isinstance(each, Tensor) else self._fetch(each) for each in slots]

    def _fetch(self, source: Source) -> Tensor:
        tensor: Tensor = attrgetter(source.path)(self)
        if source.is_transposed:
            tensor = tensor.squeeze().T
        return tensor if source.shape is None else tensor.reshape(source.shape)
