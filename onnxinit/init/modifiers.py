"""The options that change a plan's draws without running the model. Each is a function in `MODIFIERS`."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from onnxinit.draw.overlays import Along, ChannelAffine, period_for
from onnxinit.draw.values import Draw
from onnxinit.errors import OnnxInitError
from onnxinit.graph.nodes import Node, origin
from onnxinit.init.plan import Plan
from onnxinit.init.trainable import find_trainable
from onnxinit.ops.facts import Role, Trait
from onnxinit.options import DrawOptions
from onnxinit.structure.residuals import branch_ends
from onnxinit.verdicts.findings import Finding

MAX_VARIANCE_JITTER = 0.4  # a truncated normal of this std stays above -1, so a variance stays positive
RESCUING_JITTER = 0.01  # Some graphs divide by a value that zero biases make zero. This is enough, and changes little.
JITTERED = {Role.BIAS, Role.SCALE, Role.VARIANCE, Role.FACTOR}
_SILENCING = {Role.WEIGHT, Role.SCALE, Role.FACTOR}  # any of which, at zero, silences a branch
NEAR_ZERO = 0.01  # of its usual size, for a tensor that would never leave zero. The branch adds 0.01% to the variance.
LSTM_WEIGHT, LSTM_BIAS = 1, 3  # among its inputs
LSTM_BIAS_PARTS = 8  # the input, output, forget and cell gates, for the input and then for the state
FORGET_GATE = 2
FLOAT32_BYTES = 4


def zero_residuals(plan: Plan, options: DrawOptions) -> None:
    if not options.zero_residual:
        return
    analysis = plan.selection.analysis
    statistics = {stored for stored, training in find_trainable(analysis).items() if training.is_statistic}
    silencing: dict[Node, Finding] = {}
    for finding in analysis.learned:
        if finding.verdict.role in _SILENCING and len(finding.readers) == 1 and finding.stored not in statistics:
            silencing.setdefault(finding.readers[0], finding)
    ends = [end for end in branch_ends(plan.context.graph, silencing) if silencing[end.node] in plan.draws]
    for node, is_rectified in ends:
        finding = silencing[node]
        draw = plan.draws[finding]
        if is_rectified:
            small = replace(draw, mean=draw.mean * NEAR_ZERO, std=draw.std * NEAR_ZERO)
            plan.pin(finding, small, "ends a residual branch, ahead of a Relu")
        else:
            plan.pin(finding, Draw(mean=0), "ends a residual branch")
    plan.notes.append(f"{len(ends)} residual branches start at zero.")


def open_forget_gates(plan: Plan, options: DrawOptions) -> None:
    """Set the input's half of each forget gate's bias, as MXNet's LSTMBias does."""
    if options.forget_bias is None:
        return
    free = {each.stored: each for each in plan.draws if each not in plan.repeated}
    opened = set()
    for node in plan.context.graph.nodes:
        if not node.has(Trait.FORGETS):
            continue
        stored = origin(node.input(LSTM_BIAS))
        bias = free.get(stored) if stored else None
        if not bias and origin(node.input(LSTM_WEIGHT)) not in free:
            continue
        hidden = node.attribute("hidden_size", 0)
        if not bias or not _is_plain_lstm_bias(bias, hidden):
            raise OnnxInitError(
                f"{node.name!r} has no one chosen bias of its own for --forget-bias. Leave it out with --keep."
            )
        shifts = np.zeros(LSTM_BIAS_PARTS)
        shifts[FORGET_GATE] = options.forget_bias
        affine = ChannelAffine(Along(np.ones(LSTM_BIAS_PARTS), hidden), Along(shifts, hidden))
        plan.pin(bias, Draw(affines=(affine,)), "an LSTM's bias, with its forget gates set")
        opened.add(bias)
    is_one_of_several_files = bool(plan.selection.identities.prefix)
    if not opened and not is_one_of_several_files:
        raise OnnxInitError("--forget-bias needs an LSTM among the chosen layers, and there is none. Leave it out.")
    plan.notes.append(f"{len(opened)} LSTMs have a forget bias of {options.forget_bias:g}.")


def _is_plain_lstm_bias(bias: Finding, hidden: int) -> bool:
    """Whether it is all of one bias, and only LSTMs read it."""
    is_whole = bias.stored.shape[-1] == LSTM_BIAS_PARTS * hidden
    return is_whole and all(reader.has(Trait.FORGETS) for reader in bias.readers)


def make_compressible(plan: Plan, options: DrawOptions) -> None:
    if not options.compressible:
        return
    if plan.rule.rnd_type == "orthogonal":
        raise OnnxInitError("A matrix cannot be both orthogonal and --compressible. Choose another --scheme.")
    for finding, draw in plan.draws.items():
        value_bytes = max(finding.stored.dtype.itemsize, FLOAT32_BYTES)  # A float16 copy must get the same period.
        plan.draws[finding] = replace(draw, period=period_for(finding.stored.size, value_bytes))


# In order. Where two set one tensor, the later one wins.
MODIFIERS: tuple[Callable[[Plan, DrawOptions], None], ...] = (zero_residuals, open_forget_gates, make_compressible)


def apply_modifiers(plan: Plan, options: DrawOptions) -> None:
    for modifier in MODIFIERS:
        modifier(plan, options)


def add_jitter(plan: Plan, std: float) -> None:
    """Draw biases and norms around their values, once. It is no modifier, since it comes after calibration."""
    if not std:
        return
    for finding, draw in plan.draws.items():
        if finding in plan.pinned or not _can_jitter(plan, finding):
            continue
        if finding.verdict.role is Role.VARIANCE:
            plan.pin(finding, Draw(draw.mean, min(std, MAX_VARIANCE_JITTER), "truncated", plan.key(finding)))
        else:
            plan.pin(finding, Draw(draw.mean, std, "gaussian", plan.key(finding)))


def _can_jitter(plan: Plan, finding: Finding) -> bool:
    stored = finding.stored
    if finding.verdict.role not in JITTERED:
        return False
    is_real = stored.is_float or stored in plan.context.quantization.of_tensor
    is_exponent = any(node.has(Trait.RAISES) for node in finding.readers)
    is_lone_attribute = not stored.shape and finding.uses[0].slot < 0
    return is_real and not is_exponent and not is_lone_attribute
