"""Plot each model's signal, layer by layer."""

import math
import warnings
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from onnxinit.cli.text import plain, shortened
from onnxinit.errors import OnnxInitError
from onnxinit.results import Signal
from onnxinit.runtime.inputs.files import input_files
from onnxinit.runtime.inputs.samples import Inputs
from onnxinit.storage.load import load
from onnxinit.storage.paths import require_replaceable
from onnxinit.storage.stage import staging
from onnxinit.verification.signal import EXPLODED_RMS, VANISHED_RMS

FORMATS = ("png", "svg")
NAME_WIDTH = 40  # under half of the plot


def require_possible(path: Path, models: Sequence[Path], inputs: Inputs) -> None:
    if path.suffix[1:].lower() not in FORMATS:
        raise OnnxInitError(f"Cannot plot to '{path}'. End its name with .png or .svg.")
    if not find_spec("matplotlib"):
        raise OnnxInitError("--plot needs matplotlib. Run `pip install matplotlib`, or install the `plot` extra.")
    protected = [*filter(Path.exists, models), *input_files(inputs)]
    for model in models:
        with suppress(OnnxInitError):  # A bad file is named when its turn comes.
            protected += load(model).files
    try:
        require_replaceable(path, protected)
    except OnnxInitError as error:
        raise OnnxInitError(str(error).removesuffix("-o.") + "--plot.") from error


def save(signals: Sequence[Signal], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    names = [signal.source.name if signal.source else "model" for signal in signals]
    labels = names if len(set(names)) == len(names) else [str(signal.source) for signal in signals]
    with rc_context({"svg.fonttype": "none"}), warnings.catch_warnings(), staging(path, []) as stage:
        warnings.filterwarnings("ignore", "Glyph")  # A name may have characters that the font lacks.
        figure = Figure(figsize=(8, 4.5), layout="constrained")
        axes = figure.subplots()
        curves = []
        for signal in signals:
            sizes = [layer.rms if layer.rms and layer.rms < math.inf else math.nan for layer in signal.layers]
            curves += axes.plot(range(1, len(sizes) + 1), sizes, marker=".", linewidth=1.2)
            _name_faults(axes, signal, sizes, curves[-1].get_color())
        axes.axhspan(VANISHED_RMS, EXPLODED_RMS, color="tab:green", alpha=0.07, linewidth=0)
        axes.axhline(1, color="grey", linewidth=0.6, zorder=0)
        axes.set(
            yscale="log", xlabel="layer", ylabel="RMS of its output", title="Signal by layer (healthy range shaded)"
        )
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        for entry in axes.legend(curves, [f" {plain(label)}" for label in labels]).get_texts():
            entry.set_parse_math(False)
        figure.savefig(stage.path, format=path.suffix[1:].lower(), dpi=130)


def _name_faults(axes: Any, signal: Signal, sizes: list[float], color: object) -> None:
    """A layer that is zero or infinite has no point, so it is marked at the last one before it."""
    names = [layer.name for layer in signal.layers]
    faults = {"explodes": signal.explodes_at, "vanishes": signal.vanishes_at, "overflows": signal.overflows_at}
    for fault, name in faults.items():
        if name in names:
            at = names.index(name)
            height = next((size for size in sizes[at::-1] if math.isfinite(size)), 1)
            side, rise = 1 if 2 * at < len(names) else -1, -14 if fault == "overflows" else 14  # in points
            axes.annotate(
                f"{fault} at {shortened(plain(name), NAME_WIDTH)}", (at + 1, height), (24 * side, rise),
                textcoords="offset points", ha="left" if side > 0 else "right", va="center", color=color, fontsize=9,
                arrowprops={"arrowstyle": "->", "color": color}, parse_math=False,
            )  # fmt: skip
