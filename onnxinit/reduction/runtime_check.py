"""The check without a command: what `verify` finds in ONNX Runtime."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from onnxinit.compare.outputs import largest_change
from onnxinit.errors import CannotRunError
from onnxinit.reduction.case import INPUTS_FILE, MODEL_FILE, as_given
from onnxinit.reduction.edges import lone_runner
from onnxinit.reduction.fault import Failure
from onnxinit.runtime.devices import Device
from onnxinit.runtime.inputs.maker import Guess, InputMaker
from onnxinit.runtime.runner import as_inputs_of
from onnxinit.storage.load import load
from onnxinit.structure.context import Context
from onnxinit.verification.overflow import first_overflow
from onnxinit.verification.run import CPU_TOLERANCE


def run_in_runtime(device: Device, folder: Path) -> Failure | None:
    context = Context(load(folder / MODEL_FILE))
    with np.load(folder / INPUTS_FILE) as archive:
        given = as_inputs_of(context.model, dict(archive))
    maker = InputMaker(context, as_given(given))
    inputs = maker.make(Guess())
    with lone_runner(context, device, light=False) as runner:
        try:
            outputs = runner.run(inputs)
        except CannotRunError as error:
            return _failure(f"an error of ONNX Runtime on {device.name}", str(error))
        # An overflow comes first, as it is the cause of the other two.
        with suppress(CannotRunError):
            if node := first_overflow(context, maker, Guess()):
                return _failure("a float16 overflow", f"The output of {node.op} is too large for float16.")
        if runner.not_finite(outputs):
            return _failure(f"NaN or infinity on {device.name}", "An output is not finite.")
        if device.is_cpu:
            return None
        runner.sessions.move_to_cpu()
        expected = runner.finite_outputs(inputs)
    change = largest_change(outputs, expected, context.output_terms) if expected else 0
    if change <= CPU_TOLERANCE:
        return None
    output = f"The outputs on {device.name} are {change:.2g} away from those on the CPU."
    return Failure(f"a difference between {device.name} and the CPU", output, "")


def _failure(status: str, line: str) -> Failure:
    return Failure(status, line, line)
