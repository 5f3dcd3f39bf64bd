"""`signal`: the scale of each layer's output."""

from contextlib import suppress

from onnxinit.errors import CannotRunError, OnnxInitError
from onnxinit.graph import walks
from onnxinit.options import RunOptions
from onnxinit.results import Signal
from onnxinit.runtime.devices import CPU
from onnxinit.runtime.inputs.maker import InputMaker
from onnxinit.runtime.inputs.user import Inputs, InputShapes, read_user_inputs
from onnxinit.runtime.session import choose_device
from onnxinit.storage.load import ModelLike, load
from onnxinit.structure.context import Context
from onnxinit.verification.signal import measure_signal

BATCH = 8  # where the batch size is free. On one sample, half of a dense layer's units would look dead.


def signal(
    model: ModelLike, *, device: str = "auto", inputs: Inputs | None = None, input_shapes: InputShapes | None = None
) -> Signal:
    """Run a float32 probe copy once, and return the RMS, peak and dead units of each layer that has a weight.

    Example: `onnxinit.signal("model.onnx").explodes_at`
    """
    options = RunOptions.of(locals())
    runs_on = choose_device(options.device)
    context = Context(load(model))
    maker = InputMaker(context, read_user_inputs(context.graph, options))
    if not any(map(walks.has_weight, context.graph.nodes)):
        raise OnnxInitError("The model has no convolution, matrix product or lookup with a weight tensor to measure.")
    if runs_on.is_optional:
        with suppress(CannotRunError):
            return measure_signal(context, maker, maker.guesses(BATCH, large=True), runs_on)
        runs_on = CPU
    try:
        return measure_signal(context, maker, maker.guesses(BATCH, large=True), runs_on)
    except CannotRunError as error:
        raise CannotRunError(f"The probe copy of the model does not run: {error}.") from error
