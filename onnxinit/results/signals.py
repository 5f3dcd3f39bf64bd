"""What `signal` returns."""

from dataclasses import dataclass
from pathlib import Path

from onnxinit.results.brief import Brief


@dataclass(frozen=True)
class LayerSignal:
    """The size of one layer's output.

    Example: `max(layer.rms for layer in onnxinit.signal("model.onnx").layers)`
    """

    name: str
    op_type: str
    rms: float | None  # None if the run did not reach it
    peak: float | None
    dead: float | None  # the share of its channels that were zero throughout, after its Relu if it has one
    overflows: bool  # the peak is beyond its type's range
    gradient: float | None = None  # its RMS, for an RMS of 1 at the logits. None unless it was asked for and reached.


@dataclass(frozen=True, repr=False)
class Signal(Brief):
    """The size of every layer's output, and where it first goes wrong.

    Example: `onnxinit.signal("model.onnx").vanishes_at`
    """

    source: Path | None
    provider: str
    input_shapes: dict[str, tuple[int, ...]]
    layers: tuple[LayerSignal, ...]
    explodes_at: str | None
    vanishes_at: str | None
    overflows_at: str | None
    device_nodes: int | None = None  # off the CPU: how many of the probe's nodes ran on the device
    advice: str | None = None  # what would mend the problem, if anything of ours does
    problem: str | None = None  # what `verify` fails or warns of in the outputs
    gradient_explodes_at: str | None = None  # the first such layer from the outputs
    gradient_vanishes_at: str | None = None
