"""The signal, layer by layer."""

import math

from onnxinit import results
from onnxinit.cli.summaries.parts import Blocks, shape_text
from onnxinit.cli.text import Table, counted, number

BAR_DECADES, BAR_STEPS = 6, 2  # either side of an RMS of 1, and characters a decade


def signals(result: list[results.Signal], verbose: bool) -> Blocks:
    for position, signal in enumerate(result):
        inputs = " ".join(f"{name}:{shape_text(shape)}" for name, shape in signal.input_shapes.items())
        if position:
            yield ""
        nodes = "" if signal.device_nodes is None else f" ({counted(signal.device_nodes, 'node')} of the probe)"
        yield f"{signal.source} on {signal.provider}{nodes}, with {inputs}"
        rows = [
            (layer.name, layer.op_type, number(layer.rms) or "not run", number(layer.peak),
             "" if layer.dead is None else f"{layer.dead:.0%}", _bar(layer.rms))
            for layer in signal.layers
        ]  # fmt: skip
        half = BAR_DECADES * BAR_STEPS
        yield Table(
            ("layer~", "op", "rms>", "peak>", "dead>", f"{f'1e-{BAR_DECADES}':<{half}}1{f'1e+{BAR_DECADES}':>{half}}"),
            rows,
            spare=("op", "peak"),
        )
        faults = {
            "explodes": signal.explodes_at,
            "vanishes": signal.vanishes_at,
            "leaves its type's range": signal.overflows_at,
        }
        yield from (f"The signal first {fault} at {name}." for fault, name in faults.items() if name)
        if signal.problem:
            yield f"{signal.problem}."
            if signal.advice and signal.advice not in signal.problem:
                yield f"{signal.advice}."
        elif any(faults.values()):
            yield "The outputs are sound all the same."
        else:
            yield "The signal neither explodes nor vanishes."


def _bar(rms: float | None) -> str:
    """A bar that grows from the middle, which is 1, on a log scale."""
    if rms is None:
        return ""
    half = BAR_DECADES * BAR_STEPS
    steps = -half if rms == 0 else round(max(-half, min(half, math.log10(rms) * BAR_STEPS)))
    return f"{'#' * -steps:>{half}}|{'#' * steps}"
