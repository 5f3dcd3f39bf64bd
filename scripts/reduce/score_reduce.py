"""Reduce real failures of other tools, beside `polygraphy debug reduce`. Prints the table in docs/reduce.md.

Usage: python scripts/reduce/score_reduce.py FOLDER TOOLS_PYTHON OLD_RUNTIME_PYTHON

FOLDER is from failing_models.py. The first Python has tract, openvino, opencv-python-headless and MNN, and the second
onnxruntime 1.15. Both reducers get the same command and pattern. Each report is then tried from its zip file alone,
and audited. Each case's row is saved in FOLDER, so delete its *.json to measure again.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnx

import onnxinit
from onnxinit.pipeline.verify import audit_of
from onnxinit.reduction.case import Case
from onnxinit.storage.load import load
from onnxinit.structure.context import Context

RUN_TOOL = Path(__file__).with_name("run_tool.py").absolute()
CASES = (
    ("tract", "ppocr_rec", "Impossible to unify Sym"),
    ("tract", "kokoro", "Impossible to unify 2 with 3"),
    ("tract", "silero", "without a determined fact"),
    ("tract", "piper", "Reshape volume mismatch"),
    ("openvino", "minilm_nf4", "No conversion rule found"),
    ("mnn", "minilm_int8_fused", "Not Support.*FusedMatMul"),
    ("mnn", "ppocr_det_fused", "Not Support"),
    ("opencv", "kokoro", "Unsupported operations"),
    ("opencv", "minilm_int8_fused", "Unsupported operations"),
    ("onnxruntime", "kokoro", "Opset 20 is under development"),
)
MAX_SECONDS = 900


def ours(source, command, pattern, folder):
    result = onnxinit.reduce(source, command, folder / "report.zip", match=pattern)
    zipfile.ZipFile(result.output).extractall(folder)
    model = folder / "model.onnx"
    words = [word.format(model=model) for word in command]
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode and re.search(pattern, done.stdout + done.stderr), "The report does not fail."
    assert not audit_of(Context(load(model)), Context(load(source))).survivors
    return [result.source_nodes, len(result.operators), result.checks, result.size_bytes]


def polygraphy(source, command, pattern, folder):
    """Its nodes, checks and bytes."""
    check = [word.format(model="polygraphy_debug.onnx") for word in command]
    program = [Path(sys.executable).with_name("polygraphy"), "debug", "reduce", source, "-o", "theirs.onnx"]
    arguments = [*program, "--fail-regex", pattern, "--check", *check]
    done = subprocess.run(arguments, cwd=folder, capture_output=True, text=True, timeout=MAX_SECONDS)
    reduced = folder / "theirs.onnx"
    if not reduced.exists():
        print((done.stdout + done.stderr)[-300:], file=sys.stderr)
        return None
    nodes = Case(load(onnx.load(reduced)), {}, frozenset()).nodes
    return [nodes, len(re.findall(r"RUNNING \| Iteration", done.stdout)), reduced.stat().st_size]


def main(root, tools_python, old_python):
    print("| Tool | Model | MB | Nodes | Left | Checks | kB | Polygraphy: left | Checks | kB |")
    print("|---|---|" + "--:|" * 8)
    for tool, name, pattern in CASES:
        source, saved = root / f"{name}.onnx", root / f"{tool}_{name}.json"
        command = [old_python if tool == "onnxruntime" else tools_python, str(RUN_TOOL), tool, "{model}"]
        if not saved.exists():
            with tempfile.TemporaryDirectory() as folder:
                saved.write_text(
                    json.dumps([each(source, command, pattern, Path(folder)) for each in (ours, polygraphy)])
                )
        (nodes, left, checks, size), theirs = json.loads(saved.read_text())
        cells = [tool, name, f"{source.stat().st_size / 1e6:.0f}", f"{nodes:,}", left, checks, f"{size / 1e3:.1f}"]
        cells += [*theirs[:2], f"{theirs[2] / 1e3:,.1f}"] if theirs else ["an error", "", ""]
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), *sys.argv[2:])
