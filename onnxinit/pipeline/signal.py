"""`signal`: the scale of each layer's output."""

from onnxinit.errors import CannotRunError, OnnxInitError
from onnxinit.graph import walks
from onnxinit.graph.index import index
from onnxinit.results import Signal
from onnxinit.runtime.devices import CPU
from onnxinit.runtime.inputs.maker import InputMaker
from onnxinit.runtime.inputs.user import Inputs, InputShapes, given
from onnxinit.runtime.session import choose_device
from onnxinit.storage.load import ModelLike, load
from onnxinit.verification.signal import measure_signal

BATCH = 8  # where the batch size is free. On one sample, half of a dense layer's units would look dead.


def signal(
    model: ModelLike, *, device: str = "auto", inputs: Inputs | None = None, input_shapes: InputShapes | None = None
) -> Signal:
    """Run a float32 probe copy once, and return the RMS, peak and dead units of each layer that has a weight.

    Example: `onnxinit.signal("model.onnx").explodes_at`
    """
    runs_on, graph = choose_device(device), index(load(model))
    maker = InputMaker(graph, given(graph, inputs, input_shapes))
    if not any(map(walks.has_weight, graph.nodes)):
        raise OnnxInitError("The model has no convolution, matrix product or lookup with a weight tensor to measure.")
    for each in (runs_on, CPU) if runs_on.is_optional else (runs_on,):
        try:
            return measure_signal(maker, maker.guesses(BATCH, large=True), each)
        except CannotRunError as error:
            problem = error
    raise CannotRunError(f"The probe copy of the model does not run: {problem}.") from problem
