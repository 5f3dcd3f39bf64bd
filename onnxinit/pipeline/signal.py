"""`signal`: the scale of each layer's output."""

from contextlib import suppress
from dataclasses import replace

from onnxinit.errors import CannotRunError, OnnxInitError
from onnxinit.graph import walks
from onnxinit.options import RunOptions
from onnxinit.pipeline.public import public
from onnxinit.results.signals import Signal
from onnxinit.runtime.devices import CPU, Device
from onnxinit.runtime.inputs.maker import InputMaker
from onnxinit.runtime.inputs.samples import Inputs, read_user_inputs
from onnxinit.runtime.inputs.user import InputShapes
from onnxinit.runtime.runner import Sessions
from onnxinit.runtime.session import choose_device
from onnxinit.storage.load import ModelLike, load
from onnxinit.structure.context import Context
from onnxinit.verification.advice import advice_for
from onnxinit.verification.health import describe_overflow, useless_outputs
from onnxinit.verification.run import verify_run
from onnxinit.verification.signal import layer_outputs, measure_signal, with_gradients

BATCH = 8  # where the batch size is free. On one sample, half of a dense layer's units would look dead.


@public
def signal(
    model: ModelLike,
    *,
    backward: bool = False,
    device: str = "auto",
    inputs: Inputs | None = None,
    input_shapes: InputShapes | None = None,
) -> Signal:
    """Run a float32 probe copy once, and return the RMS, peak and dead units of each layer that has a weight.

    With `backward`, each layer also has its gradient's RMS. That needs the `train` extra.

    Example: `onnxinit.signal("model.onnx").explodes_at`
    """
    options = RunOptions.of(locals())
    runs_on = choose_device(options.device)
    context = Context(load(model))
    maker = InputMaker(context, read_user_inputs(context.graph, options))
    if not any(map(walks.has_weight, context.graph.nodes)):
        raise OnnxInitError("The model has no convolution, matrix product or lookup with a weight tensor to measure.")
    measured = _measure(context, maker, runs_on)
    if backward:
        measured = _with_gradients(measured, context, maker)
    problem = _judge(context, maker, runs_on)
    if not problem:
        return measured
    vanishes_at = measured.vanishes_at or _first_dead_layer(measured)
    return replace(measured, problem=problem, advice=advice_for(context.model.proto), vanishes_at=vanishes_at)


def _measure(context: Context, maker: InputMaker, device: Device) -> Signal:
    if device.is_optional:
        with suppress(CannotRunError):
            return measure_signal(context, maker, maker.guesses(BATCH, large=True), device)
        device = CPU
    try:
        return measure_signal(context, maker, maker.guesses(BATCH, large=True), device)
    except CannotRunError as error:
        raise CannotRunError(f"The probe copy of the model does not run: {error}.") from error


def _with_gradients(measured: Signal, context: Context, maker: InputMaker) -> Signal:
    from onnxinit.training.gradients import measure_gradients

    outputs = list(layer_outputs(context).values())
    sizes = measure_gradients(context, outputs, maker, maker.guesses(BATCH, large=True))
    if not sizes:
        raise OnnxInitError(
            "--backward measures no layer in a branch or a loop, and this model has no other. Leave it out."
        )
    return with_gradients(measured, [sizes.get(value) for value in outputs])


def _judge(context: Context, maker: InputMaker, device: Device) -> str | None:
    """Say what `verify` finds wrong with the outputs."""
    with Sessions(device) as sessions:
        try:
            run = verify_run(sessions.runner(context), None, maker)
        except OnnxInitError as error:
            return str(error).removesuffix(".")
        overflow = describe_overflow(run, context)
        if overflow:
            return overflow[0].upper() + overflow[1:]
        return useless_outputs(run) if run.outputs else (run.verification.reason or "").removesuffix(".")


def _first_dead_layer(measured: Signal) -> str | None:
    """One layer of zeros may be a residual branch that starts so. It is death only if the outputs suffer."""
    return next((layer.name for layer in measured.layers if layer.rms == 0 or layer.dead == 1), None)
