"""Reproduce He et al.'s 30-layer result on scikit-learn's digits, training from files that onnxinit wrote.

Usage: python scripts/training/reproduce_he.py [FOLDER]

Writes he_training.png and he_signal.png, by default to docs/, and prints the tables in docs/schemes.md.
Needs the `research` extra.
"""

import itertools
import statistics
import sys
import tempfile
from pathlib import Path

import torch
from make_models import digits, export
from matplotlib.figure import Figure
from torch import nn

import onnxinit
from onnxinit.cli import plots

SEEDS, STEPS, BATCH, EVERY = range(5), 500, 64, 25
RULES = {"xavier": {}, "kaiming": {"kaiming": True}, "kaiming_prelu": {"kaiming": True, "prelu": True}}


def plain_net():
    """27 convolutions of 32 channels, then 3 dense layers."""
    layers = []
    for i in range(27):
        layers += [nn.Conv2d(32 if i else 1, 32, 3, padding=1), nn.ReLU()]
    dense = [nn.Linear(2048, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)]
    return nn.Sequential(*layers, nn.Flatten(), *dense)


def train(net, seed):
    """Return the held-out accuracy every few steps."""
    (x, y), (test_x, test_y) = digits()
    optimizer, curve = torch.optim.SGD(net.parameter_groups(), lr=0.003, momentum=0.9), []
    torch.manual_seed(seed)
    for step in range(STEPS + 1):
        if step % EVERY == 0:
            with torch.no_grad():
                curve.append((net(test_x).argmax(1) == test_y).float().mean().item())
        batch = torch.randint(len(y), (BATCH,))
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(x[batch]), y[batch]).backward()
        optimizer.step()
    return curve


def print_both_cases(scratch):
    """The ten convolutions of VGG's model B, which the paper takes as its example, here without pooling."""
    widths = (3, 64, 64, 128, 128, 256, 256, 512, 512, 512, 512)
    layers = [each for pair in itertools.pairwise(widths) for each in (nn.Conv2d(*pair, 3, padding=1), nn.ReLU())]
    export(nn.Sequential(*layers), torch.zeros(1, 3, 64, 64), scratch / "vgg.onnx")
    print("| `--kaiming` with | Signal, last layer over first | Gradient, first layer over last |\n|---|--:|--:|")
    for factor in ("in", "out"):
        ratios = []
        for seed in SEEDS:
            fresh = onnxinit.reinit(scratch / "vgg.onnx", kaiming=True, factor_type=factor, seed=seed).output
            first, *_, last = onnxinit.signal(fresh, backward=True).layers
            ratios.append((last.rms / first.rms, first.gradient / last.gradient))
        forward, backward = map(statistics.median, zip(*ratios, strict=True))
        print(f"| `--factor-type {factor}` | {forward:.2f} | {backward:.2f} |")


def main(folder, scratch):
    source = scratch / "plain.onnx"
    export(plain_net(), torch.zeros(1, 1, 8, 8), source)
    figure = Figure(figsize=(8, 4.2), layout="constrained")
    axes = figure.subplots()
    print("| Weights | Median | Lowest | Highest |\n|---|--:|--:|--:|")
    for colour, (name, options) in enumerate(RULES.items()):
        files = (onnxinit.reinit(source, scratch / f"{name}.onnx", seed=seed, **options).output for seed in SEEDS)
        curves = [train(onnxinit.to_torch(path), seed) for seed, path in zip(SEEDS, files, strict=True)]
        for seed, curve in enumerate(curves):
            axes.plot(range(0, STEPS + 1, EVERY), curve, f"C{colour}", alpha=0.7, label=None if seed else name)
        final = [curve[-1] for curve in curves]
        print(f"| {name} | {statistics.median(final):.1%} | {min(final):.1%} | {max(final):.1%} |")
    axes.set(xlabel="SGD step", ylabel="held-out accuracy", ylim=(0, 1), title="A plain net of 30 layers, five seeds")
    axes.legend(loc="center right")
    figure.savefig(folder / "he_training.png", dpi=110)
    onnxinit.reinit(source, scratch / "calibrated.onnx", kaiming=True, calibrate=True)
    signals = [onnxinit.signal(scratch / f"{name}.onnx", backward=True) for name in (*RULES, "calibrated")]
    plots.save(signals, folder / "he_signal.png")
    print_both_cases(scratch)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parents[2] / "docs", Path(temporary))
