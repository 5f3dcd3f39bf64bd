"""Fill a model by its plan, once more for each thing that has to be measured on it."""

from onnxinit.errors import CannotRunError, OnnxInitError
from onnxinit.records import LayerGain
from onnxinit.rewrite.calibrate import calibrate as calibrate_plan
from onnxinit.rewrite.fill import Filler
from onnxinit.rewrite.plan import Plan, add_jitter
from onnxinit.rewrite.ranges import estimate_ranges, measure_ranges
from onnxinit.runtime.feeds import Feeder
from onnxinit.runtime.given import Given


def carry_out(
    plan: Plan, feeds: Given, calibrate: bool = False, jitter: float = 0
) -> tuple[tuple[LayerGain, ...] | None, list[str]]:
    """Return each layer's gain, if calibrated, and notes for the user."""
    notes = []
    filler, feeder, gains = Filler(plan), Feeder(plan.prepared.analysis.graph, feeds), None
    if calibrate:
        filler.fill(estimate_ranges(plan))
        try:
            gains = calibrate_plan(plan, feeder)
        except CannotRunError as error:
            raise OnnxInitError(f"--calibrate has to run the model, which fails: {error}.") from error
    add_jitter(plan, jitter)
    filler.fill(ranges := estimate_ranges(plan))
    if ranges:
        try:
            filler.fill(ranges | measure_ranges(plan, feeder))
            notes.append("The ranges of the quantized activations come from a run with the fresh weights.")
        except CannotRunError as error:
            notes.append(f"The ranges of the quantized activations come from the rule, as a run fails: {error}.")
    return gains, notes
