"""`--like-source`: fresh weights that give each layer its source's mean and spread, channel by channel, and no more."""

from dataclasses import replace

import numpy as np

from onnxinit.draw.overlays import Along, ChannelAffine, Sparse
from onnxinit.draw.values import Draw
from onnxinit.errors import CannotRunError
from onnxinit.graph.nodes import Node, origin
from onnxinit.graph.stored import Array
from onnxinit.init.calibrate import BATCH
from onnxinit.init.masks import mask_depth
from onnxinit.init.plan import ChannelScales, Plan
from onnxinit.init.scales import channel_scales
from onnxinit.init.site_probes import FitProbe, SourceProbe, Wanted, pooled
from onnxinit.init.sites import Site, find_sites
from onnxinit.ops.facts import DRAWN, Kind, Role
from onnxinit.results import Disclosure, MeasuredOn
from onnxinit.runtime.devices import CPU
from onnxinit.runtime.inputs.maker import Guess, InputMaker
from onnxinit.runtime.probe.observe import FITTING_SEED
from onnxinit.structure.unscaled import Unscaled
from onnxinit.verdicts.findings import Finding

STD_BITS = 3  # significant ones
MEAN_STEPS, MEAN_BITS = 8, 6  # A mean is rounded to an eighth of its spread, and has so many significant bits at most.
MIN_SAMPLES = 16  # of a channel. With fewer, its mean would be the source's answer, so the channels are pooled.
MIN_ZERO_SHARE = 0.05  # Fewer zeros are rounding, and no pruning.
_SIGNED = {Role.VARIANCE, Role.DECAY, Role.STEP, Role.FLOOR, Role.CEILING}  # A spread could change their meaning.


class StandIn:
    """Call `measure` while the model holds the source's values, and `fit` once it is filled by the plan."""

    def __init__(self, plan: Plan, maker: InputMaker) -> None:
        self.plan, self.maker, self.sites = plan, maker, list[Site]()
        self.problem: str | None = None  # why only each tensor's own statistics were taken
        self._wanted, self._guess = dict[Node, Wanted](), Guess(0)
        self._taken: list[Array] = []

    def measure(self) -> None:
        sites = find_sites(self.plan)
        probe = SourceProbe(self.plan, sites)
        try:
            found = probe.measure_vectors(self.maker, self.maker.guesses(BATCH, FITTING_SEED, large=True), CPU)
        except CannotRunError as error:
            found, self.problem = {}, str(error)
        self._guess = probe.guess
        for site in (site for site in sites if site.node in found and np.isfinite(found[site.node]).all()):
            (count,), mean, variance = np.split(found[site.node].astype(np.float64), [1, 1 + site.channels])
            wanted = Wanted(mean, np.sqrt(variance))
            if count < MIN_SAMPLES * site.channels:
                site, wanted = site._replace(channels=1, axis=-1), pooled(wanted)
            self._wanted[site.node] = self._take(
                wanted, with_mean=not site.is_shifted_later, with_spread=bool(site.gain)
            )
            self.sites.append(site)
        self._start_draws()

    def _take(self, exact: Wanted, with_mean: bool = True, with_spread: bool = True) -> Wanted:
        """Everything that is taken from the source passes through here."""
        spread = _rounded(exact.spread, STD_BITS)
        step = np.where(spread > 0, 2.0 ** np.frexp(spread)[1] / (2 * MEAN_STEPS), 1)
        mean = np.where(spread > 0, _rounded(np.rint(exact.mean / step) * step, MEAN_BITS), _rounded(exact.mean))
        self._taken += [mean] * with_mean + [spread] * with_spread
        return Wanted(mean * with_mean + 0.0, spread * with_spread)

    def _start_draws(self) -> None:
        """What a site will fit starts as the plan has it. Each other tensor gets its own mean and spread."""
        plan, fitted = self.plan, {finding for site in self.sites for finding in site.findings}
        norms = {origin(each) for site in self.sites if site.node.facts.kind is Kind.NORM for each in site.node.inputs}
        quantization, firsts = plan.prepared.analysis.quantization, dict[str, Draw]()
        tied = {plan.prepared.identity(finding.stored).table for finding in fitted}
        for finding, draw in plan.draws.items():
            stored, role, real = finding.stored, finding.verdict.role, Unscaled.of(finding.stored, quantization)
            if (
                finding in plan.settled
                or stored.absent
                or not (stored.is_float or real.quantized)
                or mask_depth(finding)
            ):
                continue
            identity = plan.prepared.identity(stored).table
            if identity not in firsts or stored.size == 1:
                firsts[identity] = self._like(finding, real, identity in tied or stored in norms)
            like = firsts[identity]
            is_sparse = role in DRAWN and not draw.sparse
            plan.draws[finding] = replace(
                draw,
                mean=like.mean,
                std=like.std,
                key=plan.key(finding),
                sparse=like.sparse if is_sparse else draw.sparse,
            )

    def _like(self, finding: Finding, real: Unscaled, is_fitted: bool) -> Draw:
        draw, role = self.plan.draws[finding], finding.verdict.role
        if is_fitted and role not in DRAWN:
            return draw
        values = real.sample().astype(np.float64)
        values = values[np.isfinite(values)] * real.unit(self.plan.prepared.analysis.quantization)
        if not values.size:
            return draw
        zeros = float(np.mean(values == 0))
        if role in DRAWN and real.bits >= 8 and not (draw.sparse or draw.affines) and MIN_ZERO_SHARE < zeros < 1:
            self._taken.append(kept := _rounded(np.array([1 - zeros]), MEAN_BITS))
            draw = replace(draw, sparse=Sparse(float(kept[0])))
        if is_fitted:
            return draw
        is_fill = role in _SIGNED or self.plan.prepared.form(finding.stored).positive or values.size == 1
        exact = Wanted(values.mean(keepdims=True), values.std(keepdims=True) * (not is_fill))
        mean, spread = self._take(exact, with_spread=not is_fill)
        if mean[0] == 1 and not spread[0] and exact.mean[0] != 1:  # A runtime would drop the product.
            mean = mean + 2.0**-MEAN_BITS
        return replace(draw, mean=0 if draw.sparse else float(mean[0]), std=float(spread[0]))

    def fit(self) -> None:
        """Fold each site's gains into its weight's channels, and its shifts into its bias or its weight."""
        probe, plan = FitProbe(self.plan, self.sites, self._wanted), self.plan
        found = probe.measure_vectors(self.maker, [self._guess], CPU)
        copies: dict[str, list[Finding]] = {}
        for finding in plan.draws:
            copies.setdefault(plan.prepared.identity(finding.stored).table, []).append(finding)
        for site in self.sites:
            gain, shift, weights = (found.get((site.node, part)) for part in ("gain", "shift", "weights"))
            if not all(part is None or np.isfinite(part).all() for part in (gain, shift, weights)):
                continue
            if site.shift and shift is not None:
                self._add(site.shift, ChannelAffine(Along(np.zeros_like(shift)), Along(shift)), copies)
            if site.gain and gain is not None and site.channels == 1:
                for finding in site.gain.findings:
                    self._add(finding, ChannelAffine(Along(gain ** (1 / site.gain.degree))), copies)
            elif site.gain and gain is not None:
                shifts = Along(shift, site.stride) if shift is not None and not site.shift else None
                inputs = None if weights is None else Along(weights, site.channels if site.stride == 1 else 1)
                self._add(site.gain.findings[0], ChannelAffine(Along(gain, site.stride), shifts, inputs), copies)

    def _add(self, finding: Finding, affines: ChannelAffine, copies: dict[str, list[Finding]]) -> None:
        """The first site of a tensor fits it and its tied copies."""
        plan, own = self.plan, self.plan.prepared.identity(finding.stored)
        for each in copies.pop(own.table, ()):
            is_transposed = plan.prepared.identity(each.stored).transposed != own.transposed
            mine, draw = affines.transpose(each.stored.size) if is_transposed else affines, plan.draws[each]
            if scales := channel_scales(plan, each, mine):
                plan.channel_scales[each], mine = scales, _divided(mine, scales)
            plan.draws[each] = replace(draw, affines=(mine, *draw.affines))  # ahead of padding rows, which stay zero

    def disclosure(self, is_made_up: bool) -> Disclosure:
        taken = np.concatenate([np.zeros(0), *self._taken])
        bits = len(taken) * int(np.ceil(np.log2(max(len(np.unique(taken)), 2))))
        measured: MeasuredOn = "tensors" if self.problem else "made-up inputs" if is_made_up else "given inputs"
        return Disclosure(len(taken), bits, len(self.sites), measured)


def _divided(affines: ChannelAffine, scales: ChannelScales) -> ChannelAffine:
    sizes = scales.of_weight.values
    shifts = affines.shifts and affines.shifts._replace(values=affines.shifts.values / sizes)
    return ChannelAffine(affines.gains._replace(values=affines.gains.values / sizes), shifts, affines.weights)


def _rounded(values: Array, bits: int = STD_BITS) -> Array:
    fractions, exponents = np.frexp(values)
    return np.asarray(np.ldexp(np.rint(fractions * 2**bits), exponents - bits))
