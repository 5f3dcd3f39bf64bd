"""`--like-source`: fit the fresh weights so that each layer has its source's statistics, channel by channel."""

from dataclasses import replace

import numpy as np

from onnxinit.draw.overlays import Along, ChannelAffine, Sparse
from onnxinit.errors import CannotRunError, OnnxInitError
from onnxinit.init.fill import Filler
from onnxinit.init.layers import Layer
from onnxinit.init.matching_taps import GAIN, INPUT_WEIGHTS, SHIFT, Matcher
from onnxinit.init.plan import Plan
from onnxinit.init.scales import channel_scales
from onnxinit.init.source_statistics import SourceStatistics
from onnxinit.init.stand_in_layers import adjustable_layers, shifted_later
from onnxinit.ops.facts import DRAWN
from onnxinit.runtime.inputs.maker import InputMaker
from onnxinit.runtime.probe.observe import Observation, observe
from onnxinit.verdicts.findings import Finding

Copies = dict[str, list[Finding]]  # the tensors of each identity


def match_statistics(filler: Filler, maker: InputMaker, statistics: SourceStatistics) -> None:
    """Each tensor starts from its own statistics. One run then finds each layer's gains and shifts."""
    plan = filler.plan
    layers = adjustable_layers(plan)
    _start_from_tensor_statistics(plan, statistics)
    if statistics.problem:
        plan.notes.append(
            f"The source does not run, so only each tensor's statistics were taken: {statistics.problem}."
        )
        return
    filler.fill()
    matcher = Matcher(plan, shifted_later(layers))
    wanted = {}
    for layer in layers:
        if moments := statistics.of_outputs.get(layer.output.name):
            is_pooled = len(moments.mean) == 1
            wanted[replace(layer, channels=1, channel_axis=-1) if is_pooled else layer] = moments
    taps = [matcher.tap(layer, moments) for layer, moments in wanted.items()]
    try:
        observation = observe(plan.context, taps, maker, [statistics.guess])
    except CannotRunError as error:
        raise OnnxInitError(f"--like-source has to run the model, which fails: {error}.") from error
    copies: Copies = {}
    for finding in plan.draws:
        copies.setdefault(plan.identity(finding), []).append(finding)
    for layer in wanted:
        _fold_into_plan(plan, layer, observation, copies)


def _start_from_tensor_statistics(plan: Plan, statistics: SourceStatistics) -> None:
    for finding, draw in plan.draws.items():
        found = statistics.of_tensors.get(id(finding.stored.proto))
        if found is None:
            continue
        draw = replace(draw, key=plan.key(finding))
        if found.nonzero_share and finding.verdict.role in DRAWN and not draw.sparse:
            draw = replace(draw, sparse=Sparse(found.nonzero_share))
        if found.moments:
            mean = 0 if draw.sparse else float(found.moments.mean[0])
            draw = replace(draw, mean=mean, std=float(found.moments.std[0]))
        plan.draws[finding] = draw


def _fold_into_plan(plan: Plan, layer: Layer, observation: Observation, copies: Copies) -> None:
    """The gains go into the weight's channels, and the shifts into the bias, or else into the weight too."""
    gain = observation.array(layer.output, GAIN)
    shift = observation.array(layer.output, SHIFT)
    input_weights = observation.array(layer.output, INPUT_WEIGHTS)
    if any(part is not None and not np.isfinite(part).all() for part in (gain, shift, input_weights)):
        return
    if layer.bias and shift is not None:
        _overlay(plan, layer.bias, ChannelAffine(Along(np.zeros_like(shift)), Along(shift)), copies)
    if gain is None:
        return
    if layer.channels == 1:
        for weight in layer.weights:
            _overlay(plan, weight, ChannelAffine(Along(gain ** (1 / layer.degree))), copies)
        return
    affine = ChannelAffine(Along(gain, layer.channel_stride))
    if shift is not None and not layer.bias:
        affine = affine._replace(shifts=Along(shift, layer.channel_stride))
    if input_weights is not None:
        input_stride = layer.channels if layer.channel_stride == 1 else 1
        affine = affine._replace(weights=Along(input_weights, input_stride))
    _overlay(plan, layer.weights[0], affine, copies)


def _overlay(plan: Plan, finding: Finding, affine: ChannelAffine, copies: Copies) -> None:
    """The first layer that reads a tensor fits it and its tied copies."""
    identities = plan.selection.identities
    for copy in copies.pop(plan.identity(finding), ()):
        own = affine
        if identities.of(copy.stored).transposed != identities.of(finding.stored).transposed:
            own = affine.transpose(copy.stored.size)
        if scales := channel_scales(plan, copy, own):
            plan.channel_scales[copy] = scales
            own = _divided(own, scales.of_weight)
        draw = plan.draws[copy]
        plan.draws[copy] = replace(draw, affines=(own, *draw.affines))  # ahead of padding rows, which stay zero


def _divided(affine: ChannelAffine, sizes: Along) -> ChannelAffine:
    affine = affine._replace(gains=affine.gains._replace(values=affine.gains.values / sizes.values))
    if affine.shifts:
        affine = affine._replace(shifts=affine.shifts._replace(values=affine.shifts.values / sizes.values))
    return affine
