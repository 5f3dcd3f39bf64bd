"""Reinitialize each pair that scripts/leaks/export_twins.py wrote, and print a row for each.

Usage: python scripts/leaks/twins.py FOLDER [NAME ...] [--calibrate]

A tensor that differs between twins is learned and one that does not is a buffer, so the pair itself says what
must go and what must stay. Exits 1 if a pair falls short.
"""

import argparse
import filecmp
import sys
import tempfile
from pathlib import Path

import numpy as np

import onnxinit
from onnxinit.graph.index import index
from onnxinit.storage.load import load


def stored(path):
    return {holding.stored.key: holding.stored for holding in index(load(path)).holdings}


def equal(first, second):
    return first.shape == second.shape and np.array_equal(first.read(), second.read())


def row(pair, scratch, calibrate):
    sources = [pair / twin / "model.onnx" for twin in ("trained", "perturbed")]
    outputs = [scratch / twin / "model.onnx" for twin in ("trained", "perturbed")]
    results = []
    for source, output in zip(sources, outputs, strict=True):
        output.parent.mkdir()
        results.append(onnxinit.reinit(source, output, calibrate=calibrate))
    names = sorted(path.name for path in outputs[0].parent.iterdir())
    identical = filecmp.cmpfiles(*(output.parent for output in outputs), names, shallow=False)[0] == names
    trained, perturbed, fresh = map(stored, (*sources, outputs[0]))
    same = [key for key in trained if key in perturbed and equal(trained[key], perturbed[key])]
    # Codes, scales and zero points can be the same in both by chance, so only float models are judged by this.
    quantized = any(tensor.role == "coding" for tensor in results[0].tensors)
    broken = [key for key in same if not equal(trained[key], fresh[key])]
    audit = onnxinit.verify(outputs[0], sources[0]).audit
    verified = all(result.verification.status == "verified" for result in results)
    cells = [len(trained), audit.learned_tensors, len(audit.survivors), len(same), "n/a" if quantized else len(broken)]
    cells += ["yes" if holds else "NO" for holds in (identical, verified)]
    print(f"| {pair.name} | {' | '.join(map(str, cells))} |", flush=True)
    return identical and verified and not audit.survivors and (quantized or not broken)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--calibrate", action="store_true")
    arguments = parser.parse_args()
    print("| Model | Stored | Learned | Survive | Same in both | Of those, changed | Identical | Verified |")
    print("|---|--:|--:|--:|--:|--:|---|---|")
    held = []
    for name in arguments.names or sorted(path.name for path in arguments.folder.iterdir()):
        with tempfile.TemporaryDirectory() as scratch:
            held.append(row(arguments.folder / name, Path(scratch), arguments.calibrate))
    return 0 if all(held) else 1


if __name__ == "__main__":
    sys.exit(main())
