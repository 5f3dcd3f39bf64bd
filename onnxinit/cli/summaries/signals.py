"""The signal, layer by layer."""

import math

from onnxinit.cli.summaries.parts import Blocks, shape_text
from onnxinit.cli.text import Table, counted, number
from onnxinit.results.signals import Signal

BAR_SIDE = 12  # characters either side of an RMS of 1
SIGNAL_DECADES = 6  # that those stand for
GRADIENT_DECADES = 12


def signals(result: list[Signal], verbose: bool) -> Blocks:
    for position, signal in enumerate(result):
        inputs = " ".join(f"{name}:{shape_text(shape)}" for name, shape in signal.input_shapes.items())
        if position:
            yield ""
        nodes = "" if signal.device_nodes is None else f" ({counted(signal.device_nodes, 'node')} of the probe)"
        yield f"{signal.source} on {signal.provider}{nodes}, with {inputs}"
        yield _table(signal)
        faults = {
            "explodes": signal.explodes_at,
            "vanishes": signal.vanishes_at,
            "leaves its type's range": signal.overflows_at,
        }
        yield from (f"The signal first {fault} at {name}." for fault, name in faults.items() if name)
        backward = {"explodes": signal.gradient_explodes_at, "vanishes": signal.gradient_vanishes_at}
        yield from (f"On its way back, the gradient {fault} at {name}." for fault, name in backward.items() if name)
        if signal.problem:
            yield f"{signal.problem}."
            if signal.advice and signal.advice not in signal.problem:
                yield f"{signal.advice}."
        elif any(faults.values()):
            yield "The outputs are sound all the same."
        elif not _has_gradients(signal):
            yield "The signal neither explodes nor vanishes."
        elif any(backward.values()):
            yield "The forward signal is sound, but the layers ahead of that one will train badly."
        else:
            yield "Neither the signal nor its gradient explodes or vanishes."


def _has_gradients(signal: Signal) -> bool:
    return any(layer.gradient is not None for layer in signal.layers)


def _table(signal: Signal) -> Table:
    is_backward = _has_gradients(signal)
    headers = ["layer~", "op", "rms>", "peak>", "dead>", _scale(SIGNAL_DECADES)]
    if is_backward:
        headers += ["gradient>", _scale(GRADIENT_DECADES)]
    rows = []
    for layer in signal.layers:
        dead = "" if layer.dead is None else f"{layer.dead:.0%}"
        row = [layer.name, layer.op_type, number(layer.rms) or "not run", number(layer.peak), dead]
        row.append(_bar(layer.rms, SIGNAL_DECADES))
        if is_backward:
            row += [number(layer.gradient), _bar(layer.gradient, GRADIENT_DECADES)]
        rows.append(row)
    return Table(headers, rows, spare=("op", "peak", "dead", _scale(SIGNAL_DECADES)) if is_backward else ("op", "peak"))


def _scale(decades: int) -> str:
    return f"{f'1e-{decades}':<{BAR_SIDE}}1{f'1e+{decades}':>{BAR_SIDE}}"


def _bar(rms: float | None, decades: int) -> str:
    """A bar that grows from the middle, which is 1, on a log scale."""
    if rms is None:
        return ""
    steps = -BAR_SIDE if rms == 0 else round(max(-BAR_SIDE, min(BAR_SIDE, math.log10(rms) * BAR_SIDE / decades)))
    return f"{'#' * -steps:>{BAR_SIDE}}|{'#' * steps}"
