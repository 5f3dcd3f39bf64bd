"""Retrain from lone .onnx files with `to_torch`, on scikit-learn's digits, and print docs/training.md's figures.

Usage: python scripts/training/retrain_digits.py [FOLDER]

Writes slopes.png, by default to docs/. Needs the `research` extra.
"""

import os
import statistics
import sys
import tempfile
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
import timm
import torch
from make_models import digits
from matplotlib.figure import Figure
from torch import nn

import onnxinit

SEEDS, STEPS, BATCH = range(5), 250, 64
# He et al., Table 1: the mean of the channel-wise slopes in each convolution of their 14-layer model
REPORTED = (0.596, 0.321, 0.204, 0.294, 0.464, 0.196, 0.152, 0.145, 0.124, 0.134, 0.198)
(X, Y), (TEST_X, TEST_Y) = ((x.numpy(), y.numpy()) for x, y in digits())


def convolution(inputs):
    return nn.Sequential(nn.Conv2d(inputs, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = convolution(16), convolution(16)

    def forward(self, x):
        return (x + self.second(self.first(x).relu())).relu()


def train(net, parameters, images, seed, rate=0.05):
    optimizer = torch.optim.SGD(parameters, rate, momentum=0.9, weight_decay=1e-4)
    for rows in np.random.default_rng(seed).integers(0, len(Y), (STEPS, BATCH)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(torch.tensor(images[rows])), torch.tensor(Y[rows])).backward()
        optimizer.step()


def export(net, shape, path, dynamo):
    axes = {"dynamic_shapes": ({0: "batch"},)} if dynamo else {"dynamic_axes": {"x": {0: "batch"}}}
    torch.onnx.export(net.eval(), (torch.zeros(shape),), path, input_names=["x"], dynamo=dynamo, verbose=False, **axes)
    return path


def folded_files(scratch):
    """A residual net of 17 convolutions, trained in PyTorch and exported by both exporters."""
    torch.manual_seed(0)
    head = (nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10))
    net = nn.Sequential(convolution(1), nn.ReLU(), *(Block() for _ in range(8)), *head)
    train(net, net.parameters(), X, seed=0)
    return [export(net, (2, 1, 8, 8), scratch / f"folded{dynamo}.onnx", dynamo) for dynamo in (True, False)]


def accuracy(path, images=TEST_X):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return float(np.mean(session.run(None, {"x": images})[0].argmax(1) == TEST_Y))


def retrained(start, images, seed, rate=0.05, **choice):
    """Return the refitted file, and the trained module."""
    net = onnxinit.to_torch(start, **choice)
    train(net, net.parameter_groups(), images, seed, rate)
    return onnxinit.refit(start, net).output, net.eval()


def mean_slopes(path):
    return [each.values.mean() for each in onnxinit.trainable(path).values() if each.role == "slope"]


def new_head(scratch):
    net = timm.create_model("resnet18.a1_in1k", pretrained=True)
    source = export(net, (2, 3, 32, 32), scratch / "resnet18.onnx", False)
    images, test = (
        nn.functional.interpolate(torch.tensor(each), 32, mode="bilinear").repeat(1, 3, 1, 1).numpy()
        for each in (X, TEST_X)
    )
    output, _ = retrained(onnxinit.reinit(source, only="fc.*", classes=10).output, images, 0, only="fc.*")
    before, after = onnxinit.trainable(source, keep="fc.*"), onnxinit.trainable(output)
    is_same = all(each.values.tobytes() == after[name].values.tobytes() for name, each in before.items())
    print(f"ResNet-18 with a new head: {accuracy(output, test):.1%}; its backbone is bit-identical: {is_same}")


def main(folder, scratch):
    sources, scores, curves = folded_files(scratch), [], []
    print(f"As first trained: {accuracy(sources[0]):.1%}")
    for seed in SEEDS:
        start = onnxinit.reinit(sources[seed % 2], kaiming=True, prelu=True, batchnorm=True, seed=seed).output
        output, net = retrained(start, X, seed)
        in_torch = np.mean(net(torch.tensor(TEST_X)).argmax(1).numpy() == TEST_Y)
        scores.append(accuracy(output))
        curves.append(mean_slopes(output))
        print(f"Seed {seed}: {scores[-1]:.1%} in ONNX Runtime, {in_torch:.1%} in PyTorch")
    print(f"Median: {statistics.median(scores):.1%}")
    start = onnxinit.relu_to_prelu(sources[0], slope=0).output
    tuned, _ = retrained(start, X, 0, rate=0.002)
    print(f"With slopes of 0: {accuracy(start):.1%} at the start, {accuracy(tuned):.1%} after fine-tuning")
    new_head(scratch)
    figure = Figure(figsize=(8, 4.2), layout="constrained")
    axes = figure.subplots()
    lines = {
        "retrained from 0.25, mean of five seeds": np.mean(curves, axis=0),
        "fine-tuned from 0": mean_slopes(tuned),
    }
    for label, slopes in (lines | {"He et al., 14 layers on ImageNet, from 0.25": REPORTED}).items():
        axes.plot(np.linspace(0, 1, len(slopes)), slopes, marker=".", label=label)
    axes.set(xlabel="depth, from the first convolution to the last", ylabel="mean slope", title="Learned slopes")
    axes.legend()
    figure.savefig(folder / "slopes.png", dpi=110)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parents[2] / "docs", Path(temporary))
