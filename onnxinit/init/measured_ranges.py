"""Measure the range of each statically quantized activation, in a run with the fresh weights."""

import math
from functools import partial

from onnxinit.init.plan import Plan
from onnxinit.init.ranges import Ranges, known_bound, quantized_activations
from onnxinit.runtime.inputs.maker import InputMaker
from onnxinit.runtime.probe.graph import Tap, TapPoint
from onnxinit.runtime.probe.observe import observe
from onnxinit.structure.quantization import Quantized, is_one_sided

HEADROOM = 1.25  # over the peak of the probe's one input


def measure_ranges(plan: Plan, maker: InputMaker) -> Ranges:
    """Run the filled model in float32. An activation that the run leaves at zero or does not reach is left out."""
    wanted = [each for each in quantized_activations(plan) if _is_first_output(each) and not known_bound(plan, each)]
    taps = [Tap(each.value, partial(_report_peak, each)) for each in wanted]
    observation = observe(plan.context, taps, maker, maker.guesses_for_fitting(batch=1))
    peaks = {each: observation.number(each.value) or 0 for each in wanted}
    return {each: HEADROOM * peak for each, peak in peaks.items() if 0 < peak < math.inf}


def _is_first_output(quantized: Quantized) -> bool:
    """Only a node's first output has real values in a probe."""
    return quantized.quantizer is not None and quantized.quantizer.output is quantized.value


def _report_peak(quantized: Quantized, point: TapPoint) -> None:
    values = point.output.flatten()
    sizes = values.relu() if is_one_sided(quantized) else values.abs()
    point.report(sizes.max())
