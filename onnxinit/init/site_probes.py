"""The two runs that make a stand-in: one takes the source's statistics, and one gives them to the fresh weights.

At each site the second run turns the output y into `gain * (y - mean(y) * t) + wanted mean * t`, where t is the nearest
thing to a constant 1 that the site can add. With a bias that is 1. A dense layer without one can add a multiple of its
input's projection on that input's mean. Any other can add nothing, and only its RMS is matched.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from onnx import GraphProto, TensorProto

from onnxinit.graph.nodes import Node, Scope
from onnxinit.graph.stored import Array
from onnxinit.graph.walks import feeds_exponential
from onnxinit.init.plan import Plan
from onnxinit.init.sites import SECOND, Site
from onnxinit.runtime.probe.observe import Probe

STILL = 1e-6  # of a channel's squared mean counts as variance, so that a constant channel's weights are not zero
COLLAPSED = 1e-2  # the ratio of a layer's variance to its squared mean, under which it has collapsed
COLLAPSE_SHARPNESS, COLLAPSED_DAMPING = (
    6,
    1e4,
)  # Ten times above that ratio it hardly counts; far below, the gain is 1%.
MAX_EXPONENT, MIN_TAIL = 10, 3  # Ahead of an Exp a tail ends within float16's range, or else at so many spreads.
TINY = 1e-30  # keeps 0 / 0 away


class Wanted(NamedTuple):
    """One number for each channel, or one for all."""

    mean: Array
    spread: Array


class Fit(NamedTuple):
    """The names of a site's results in the probe."""

    scope: Scope
    gain: str | None
    shift: str | None
    weights: str | None  # of the layer's inputs, whose sum is t


class _SiteProbe(Probe):
    def __init__(self, plan: Plan, sites: list[Site]) -> None:
        super().__init__(plan.prepared.analysis.graph, plan.prepared.analysis.quantization)
        self.plan, self.sites = plan, {site.output: site for site in sites}

    def arranged(self, into: GraphProto, site: Site, raw: str) -> str:
        """The output with its channels on an axis that is known from the end."""
        return self.reshaped(into, raw, (0, site.channels, -1)) if site.axis == SECOND else raw

    def per_channel(self, into: GraphProto, op: str, site: Site, name: str) -> str:
        if trailing := _trailing(site):
            name = self.reduced(into, op, name, tuple(range(-trailing, 0)))
        return self.reduced(into, op, self.reshaped(into, name, (-1, site.channels)), (0,))

    def means(self, into: GraphProto, site: Site, name: str) -> str:
        return self.per_channel(into, "ReduceMean", site, name)

    def aligned(self, into: GraphProto, site: Site, vector: str) -> str:
        return self.reshaped(into, vector, (-1, *[1] * _trailing(site)) if site.channels > 1 else ())

    def mean_squares(self, into: GraphProto, site: Site, name: str) -> str:
        return self.means(into, site, self.op(into, "Mul", name, name))


class SourceProbe(_SiteProbe):
    def computed(self, node: Node, raw: str, into: GraphProto) -> str:
        if node.output and (site := self.sites.get(node.output)):
            values = self.arranged(into, site, raw)
            mean = self.means(into, site, values)
            variance = self.mean_squares(into, site, self.op(into, "Sub", values, self.aligned(into, site, mean)))
            count = self.op(into, "Cast", self.flat(into, self.op(into, "Size", raw)), to=TensorProto.FLOAT)
            self.report(site.node, self.op(into, "Concat", count, mean, variance, axis=0), node, 1 + 2 * site.channels)
        return raw


class FitProbe(_SiteProbe):
    """Reports each first site's gains, shifts and weights. A later reader of the same tensors repeats them."""

    def __init__(self, plan: Plan, sites: list[Site], wanted: Mapping[Node, Wanted]) -> None:
        super().__init__(plan, sites)
        self.wanted, self._fits = wanted, dict[object, Fit]()

    def rewrites(self, node: Node) -> bool:
        return node.output in self.sites

    def computed(self, node: Node, raw: str, into: GraphProto) -> str:
        if not node.output or not (site := self.sites.get(node.output)):
            return raw
        values, key = self.arranged(into, site, raw), (*site.findings, site.channels, site.stride)
        if key not in self._fits or not node.scope.within(self._fits[key].scope):
            self._fits[key] = fit = self._fit(into, site, values)
            sizes = {"gain": site.channels, "shift": site.channels, "weights": input_width(site)}
            for part, name in zip(sizes, fit[1:], strict=True):
                if name:
                    self.report((site.node, part), name, node, sizes[part])
        fit = self._fits[key]
        if fit.gain:
            values = self.op(into, "Mul", values, self.aligned(into, site, fit.gain))
        if fit.shift:
            shift = self._times_t(into, site, fit.shift, fit.weights)
            if site.is_lookup and self.plan.draws[site.findings[0]].affines:  # Its padding rows stay zero.
                size = self.reduced(into, "ReduceMax", self.op(into, "Abs", raw), (-1,), keepdims=1)
                is_row = self.op(into, "Greater", size, self.constant((0.0,)))
                shift = self.op(into, "Mul", shift, self.op(into, "Cast", is_row, to=TensorProto.FLOAT))
            values = self.op(into, "Add", values, shift)
        return self.op(into, "Reshape", values, self.op(into, "Shape", raw)) if site.axis == SECOND else values

    def _fit(self, into: GraphProto, site: Site, values: str) -> Fit:
        wanted = self.wanted[site.node]
        wanted_mean = self.vector(wanted.mean)
        mean, is_centred = self.means(into, site, values), bool(site.shift or site.is_shifted_later or site.is_lookup)
        if not site.gain:
            return Fit(site.node.scope, None, self.op(into, "Sub", wanted_mean, mean), None)
        weights, missed = (None, self.constant((0.0,) if is_centred else (1.0,)))
        if not is_centred and input_width(site):
            weights, missed = self._nearest_to_one(into, site)
        rest = (
            self.op(into, "Sub", values, self._times_t(into, site, mean, weights)) if is_centred or weights else values
        )
        have = self._variance(into, self.mean_squares(into, site, rest), mean)
        # What t cannot give of the mean goes into the spread, so that the RMS is right in any case.
        want = self.op(into, "Mul", self.vector(wanted.mean**2), self.op(into, "Add", missed, self.constant((STILL,))))
        want = self.op(into, "Add", want, self.vector(wanted.spread**2))
        gain = self.op(into, "Sqrt", self.op(into, "Div", want, have))
        if feeds_exponential(site.output):
            room = self.vector(np.maximum(MAX_EXPONENT - wanted.mean, wanted.spread * MIN_TAIL))
            peak = self.op(into, "Add", self.per_channel(into, "ReduceMax", site, rest), self.constant((TINY,)))
            gain = self.op(into, "Min", gain, self.op(into, "Div", room, self.op(into, "Abs", peak)))
        is_silent = self.op(into, "Less", have, self.constant((2 * TINY,)))
        gain = self._either(into, is_silent, self.constant((1.0,)), gain)
        if site.is_shifted_later or not (is_centred or weights):
            return Fit(site.node.scope, gain, None, None)
        return Fit(site.node.scope, gain, self.op(into, "Sub", wanted_mean, self.op(into, "Mul", gain, mean)), weights)

    def _variance(self, into: GraphProto, variance: str, mean: str) -> str:
        """An output that has collapsed to its mean is damped, since that mean moves with the input as no run shows."""
        square, tiny = self.mean_square(into, mean), self.constant((TINY,))
        spread = self.op(into, "Div", self.op(into, "ReduceMean", variance), self.constant((COLLAPSED,)))
        collapse = self.op(into, "Div", square, self.op(into, "Add", self.op(into, "Add", square, spread), tiny))
        collapse = self.op(into, "Pow", collapse, self.constant((COLLAPSE_SHARPNESS,)))
        counted = self.op(into, "Mul", square, self.op(into, "Mul", collapse, self.constant((COLLAPSED_DAMPING,))))
        return self.op(into, "Add", self.op(into, "Add", variance, counted), tiny)

    def _either(self, into: GraphProto, condition: str, then: str, otherwise: str) -> str:
        """In arithmetic, which every opset has."""
        yes = self.op(into, "Cast", condition, to=TensorProto.FLOAT)
        no = self.op(into, "Sub", self.constant((1.0,)), yes)
        return self.op(into, "Add", self.op(into, "Mul", yes, then), self.op(into, "Mul", no, otherwise))

    def _nearest_to_one(self, into: GraphProto, site: Site) -> tuple[str, str]:
        """Return the weights of t, by least squares along the input's mean, and what t's mean lacks of 1."""
        rows = self.reshaped(into, self.input_of(site.node, 0, into), (-1, input_width(site)))
        mean = self.reduced(into, "ReduceMean", rows, (0,))
        along = self.op(into, "MatMul", rows, mean)
        overlap = self.op(into, "ReduceMean", along)
        factor = self.op(
            into, "Div", overlap, self.op(into, "Add", self.mean_square(into, along), self.constant((TINY,)))
        )
        missed = self.op(
            into, "Abs", self.op(into, "Sub", self.constant((1.0,)), self.op(into, "Mul", factor, overlap))
        )
        return self.op(into, "Mul", mean, factor), missed

    def _times_t(self, into: GraphProto, site: Site, vector: str, weights: str | None) -> str:
        if not weights:
            return self.aligned(into, site, vector)
        t = self.op(into, "MatMul", self.input_of(site.node, 0, into), self.reshaped(into, weights, (-1, 1)))
        return self.op(into, "Mul", t, vector)


def input_width(site: Site) -> int:
    """That of a plain dense layer whose input is real, or else 0."""
    node, seen = site.node, site.gain.findings[0].verdict.layout if site.gain else None
    is_plain = node.facts.layout in ("matmul", "blocks") and site.axis == -1 and 0 not in node.facts.quantized_inputs
    if not is_plain or not seen or site.channels == 1 or node.attribute("transA") or node.attribute("alpha", 1) != 1:
        return 0
    is_whole = not seen.stacked and seen.outputs == site.channels and (seen.matrix or (0, seen.fans.fan_in))[1]
    return seen.fans.fan_in if is_whole == seen.fans.fan_in else 0


def _trailing(site: Site) -> int:
    return 0 if site.channels == 1 else 1 if site.axis == SECOND else -1 - site.axis


def pooled(wanted: Wanted) -> Wanted:
    """The mean and the spread of all its channels together."""
    return Wanted(
        wanted.mean.mean(keepdims=True), np.sqrt(np.mean(wanted.spread**2, keepdims=True) + wanted.mean.var())
    )
