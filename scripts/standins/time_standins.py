"""Time stand-ins beside their sources, in ONNX Runtime and in OpenVINO, on an input that they were not measured on.

Usage: python scripts/standins/time_standins.py FOLDER [NAME ...]

Prints a Markdown table of the stand-in's time over the source's. Needs the `research` extra.
"""

import os
import statistics
import sys
import time
from collections import Counter
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None  # OpenVINO then uses its stub, and reports nothing.

import numpy as np
import onnx
import onnxslim
import openvino
from standin_models import MODELS

import onnxinit

SECONDS, MIN_RUNS = 4, 7


def in_openvino(paths, feeds):
    try:
        models = [openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"}) for path in paths]
    except RuntimeError:
        return "does not load"
    runs, deadline = [], time.monotonic() + SECONDS
    while len(runs) <= MIN_RUNS or time.monotonic() < deadline:
        runs.append([])
        for model in models:
            start = time.perf_counter()
            model(feeds)
            runs[-1].append(time.perf_counter() - start)
    ours, theirs = map(statistics.median, zip(*runs[1:], strict=True))
    return f"{ours / theirs:.2f}"


def slimmed(path):
    return Counter(node.op_type for node in onnxslim.slim(onnx.load(path)).graph.node)


def row(name, folder):
    source, saved = folder / f"{name}.onnx", [folder / f"{name}.{part}.npz" for part in ("measured", "other")]
    if not saved[1].exists():
        for path, feeds in zip(saved, MODELS[name](source), strict=True):
            np.savez(path, **feeds)
    plain = onnxinit.reinit(source, folder / "plain.onnx", kaiming=True, calibrate=True, inputs=saved[0], verify=False)
    like = onnxinit.reinit(source, like_source=True, inputs=saved[0])
    by_rule, found = (onnxinit.verify(each.output, source, time=True, inputs=saved[1]) for each in (plain, like))
    ratios = [f"{each.timing.seconds / each.timing.source_seconds:.2f}" for each in (by_rule, found)]
    changes = [*found.timing.operator_changes, *(["after onnxslim"] * (slimmed(like.output) != slimmed(source)))]
    cells = [
        name,
        f"{1000 * found.timing.source_seconds:.3g}",
        *ratios,
        in_openvino((like.output, source), dict(np.load(saved[1]))),
    ]
    return [*cells, "; ".join(changes) or "same", f"{like.disclosure.numbers:,}", len(found.audit.survivors)]


if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    print(
        "| Model | Source, ms | `--calibrate` | `--like-source` | In OpenVINO | Operators | Numbers taken | Survivors |"
    )
    print("|---|--:|--:|--:|--:|---|--:|--:|")
    for name in sys.argv[2:] or MODELS:
        print("|", " | ".join(map(str, row(name, folder))), "|", flush=True)
