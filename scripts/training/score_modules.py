"""Hold `to_torch` against the modules that the files were exported from, and print docs/training.md's first table.

Usage: python scripts/training/score_modules.py FOLDER [FAMILY...]

Each family is trained for a few steps, so that no two tensors are equal, and exported in four ways. The exports are
kept in the folder. Needs the `research` extra.
"""

import os
import statistics
import sys
import time
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
import torch
from families import EXPORTS, FAMILIES, export, train

import onnxinit

WARM_UP, TIMED = 3, 15  # steps


def in_runtime(path, x):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return np.concatenate([session.run(None, {"x": sample[None].numpy()})[0] for sample in x])


def step_ratio(family, ours, native, x, y):
    """The two take turns."""
    seconds = {ours: [], native: []}
    optimizers = {net: torch.optim.AdamW(net.parameters(), 1e-4) for net in seconds}
    for _ in range(WARM_UP + TIMED):
        for net, optimizer in optimizers.items():
            start = time.perf_counter()
            optimizer.zero_grad()
            family.loss(net.train()(x), y).backward()
            optimizer.step()
            seconds[net].append(time.perf_counter() - start)
    return statistics.median(seconds[ours][WARM_UP:]) / statistics.median(seconds[native][WARM_UP:])


def score(family, native, path):
    """Return the error beside ONNX Runtime, the parameters with no gradient, and the cost of a step."""
    x, y = family.batch(torch.Generator().manual_seed(1))
    net = onnxinit.to_torch(path).eval()
    expected = in_runtime(path, x)
    error = np.linalg.norm(net(x).detach().numpy() - expected) / np.linalg.norm(expected)
    family.loss(net.train()(x), y).backward()
    idle = [name for name, each in net.named_parameters() if each.grad is None]
    # The native module has its BatchNorms, so the timed one gets them back.
    start = onnxinit.reinit(path, path.with_name("start.onnx"), batchnorm=family.has_batchnorm, verify=False).output
    return error, idle, step_ratio(family, onnxinit.to_torch(start), native, x, y)


def main(folder, names):
    folder.mkdir(exist_ok=True)
    print(f"| Family | {' | '.join(EXPORTS)} | Largest error | No gradient |\n|---|{'--:|' * (len(EXPORTS) + 2)}")
    for name in names:
        family = FAMILIES[name]
        torch.manual_seed(0)
        native = family.make()
        train(family, native, native.parameters(), seed=0, steps=10)
        example, _ = family.batch(torch.Generator())
        paths = [folder / f"{name}.{kind}.onnx" for kind in EXPORTS]
        for path, kind in zip(paths, EXPORTS, strict=True):
            if not path.exists():
                export(native, example, path, kind)
        errors, idle, ratios = zip(*(score(family, native, path) for path in paths), strict=True)
        cells = [f"{ratio:.2f}" for ratio in ratios]
        print(f"| {name} | {' | '.join(cells)} | {max(errors):.0e} | {sum(map(len, idle))} |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:] or FAMILIES)
