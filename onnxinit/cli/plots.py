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
from onnxinit.results.signals import Signal
from onnxinit.runtime.inputs.files import input_files
from onnxinit.runtime.inputs.samples import Inputs
from onnxinit.storage.load import load
from onnxinit.storage.paths import require_replaceable
from onnxinit.storage.stage import staging
from onnxinit.verification.signal import EXPLODED_GRADIENT, EXPLODED_RMS, VANISHED_GRADIENT, VANISHED_RMS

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

    names = [signal.source.name if signal.source else "model" for signal in signals]
    labels = names if len(set(names)) == len(names) else [str(signal.source) for signal in signals]
    with rc_context({"svg.fonttype": "none"}), warnings.catch_warnings(), staging(path, []) as stage:
        warnings.filterwarnings("ignore", "Glyph")  # A name may have characters that the font lacks.
        is_backward = any(layer.gradient is not None for signal in signals for layer in signal.layers)
        figure = Figure(figsize=(8, 7.5 if is_backward else 4.5), layout="constrained")
        panels = figure.subplots(2 if is_backward else 1, sharex=True, squeeze=False)[:, 0]
        curves = [_draw_forward(panels[0], signal) for signal in signals]
        _frame(panels[0], "Signal", "RMS of its output", VANISHED_RMS, EXPLODED_RMS)
        if is_backward:
            for signal in signals:
                _draw_backward(panels[1], signal)
            _frame(panels[1], "Gradient", "RMS of its gradient", VANISHED_GRADIENT, EXPLODED_GRADIENT)
        for entry in panels[0].legend(curves, [f" {plain(label)}" for label in labels]).get_texts():
            entry.set_parse_math(False)
        figure.savefig(stage.path, format=path.suffix[1:].lower(), dpi=130)


def _frame(axes: Any, title: str, label: str, lowest: float, highest: float) -> None:
    from matplotlib.ticker import MaxNLocator

    axes.axhspan(lowest, highest, color="tab:green", alpha=0.07, linewidth=0)
    axes.axhline(1, color="grey", linewidth=0.6, zorder=0)
    axes.set(yscale="log", xlabel="layer", ylabel=label, title=f"{title} by layer (healthy range shaded)")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def _draw_forward(axes: Any, signal: Signal) -> Any:
    faults = {"explodes": signal.explodes_at, "vanishes": signal.vanishes_at, "overflows": signal.overflows_at}
    return _draw(axes, signal, [layer.rms for layer in signal.layers], faults)


def _draw_backward(axes: Any, signal: Signal) -> Any:
    faults = {"explodes": signal.gradient_explodes_at, "vanishes": signal.gradient_vanishes_at}
    return _draw(axes, signal, [layer.gradient for layer in signal.layers], faults)


def _draw(axes: Any, signal: Signal, measured: list[float | None], faults: dict[str, str | None]) -> Any:
    """Return the curve. A layer that is zero or infinite has no point, so it is marked at the last one before it."""
    sizes = [size if size and size < math.inf else math.nan for size in measured]
    (curve,) = axes.plot(range(1, len(sizes) + 1), sizes, marker=".", linewidth=1.2)
    color = curve.get_color()
    names = [layer.name for layer in signal.layers]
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
    return curve
