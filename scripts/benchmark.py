"""Time onnxinit beside its peers and its floor: whole processes, alternating, by the median.

Usage: python scripts/benchmark.py FOLDER [peers] [memory] [inputs] [lsuv] [prelu] [--runs N]

FOLDER holds the generated models, and needs 45 GB for `memory`. Prints the tables in docs/benchmarks.md.
Needs Linux and the `research` extra.
"""

import argparse
import compileall
import math
import os
import shlex
import shutil
import statistics
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

BIN, HERE = Path(sys.executable).parent, Path(__file__).parent
PEERS = [sys.executable, HERE / "benchmark_peers.py"]
# Run as a file, since importing its package would import PyTorch too.
RANDOMIZER = Path(find_spec("onnxruntime").origin).parent / "tools" / "onnx_randomizer.py"
SCHEMES = ("xavier", "kaiming", "orthogonal")


def model(folder, name):
    """Another process makes it, since a child's peak memory starts at its parent's."""
    path = folder / name / "model.onnx"
    if not path.exists():
        subprocess.run([sys.executable, HERE / "benchmark_models.py", name, path], check=True)
    return path


def measure(commands, scratch):
    """Return the seconds and the peak megabytes of commands run one after another, into an empty folder."""
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    start, peak = time.perf_counter(), 0
    for command in commands:
        process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            print(f"Failed: {shlex.join(map(str, command))}", file=sys.stderr)
            return math.inf, 0
        peak = max(peak, usage.ru_maxrss * 1024 / 1e6)
    return time.perf_counter() - start, peak


def medians(tools, scratch, runs, repeats=1):
    """A virtual machine is slow to hand out memory that was long unused, so `repeats` lets a tool warm it first."""
    rounds = [
        {name: min(measure(commands, scratch) for _ in range(repeats)) for name, commands in tools.items()}
        for _ in range(runs)
    ]
    return {name: [statistics.median(each[name][i] for each in rounds) for i in (0, 1)] for name in tools}


def row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def header(*cells):
    print()
    row(*cells)
    print("|---" + "|--:" * (len(cells) - 1) + "|")


def peers(folder, runs):
    out = folder / "out" / "model.onnx"
    header(
        "Model", "onnxinit", "Floor", "ORT randomizer", "Polygraphy", "onnx-ir", "Fastest peer / ours", "Ours / floor"
    )
    for name, verified in (("100MB", False), ("500MB", False), ("4GB", False), ("500MB", True)):
        source, external, weightless = model(folder, name), name == "4GB", out.with_name("weightless.onnx")
        surgeon, then = [BIN / "polygraphy", "surgeon"], [[*PEERS, "run", out]] * verified
        checked, apart = ["--no-verify"] * (not verified), ["--save-external-data"] * external
        nbytes = max(path.stat().st_size for path in source.parent.iterdir())
        tools = {
            "onnxinit": [[BIN / "onnxinit", "reinit", source, "-o", out, "--kaiming", *checked]],
            "floor": [[*PEERS, "floor", nbytes, out], *[[*PEERS, "run", source]] * verified],
            "randomizer": [[sys.executable, RANDOMIZER, "-m", source, "-o", out,
                            *["--use_external_data_format", "--all_tensors_to_one_file"] * external], *then],
            "polygraphy": [[*surgeon, "weight-strip", source, "-o", weightless],
                           [*surgeon, "weight-reconstruct", weightless, "-o", out, *apart], *then],
            "onnx-ir": [[*PEERS, "onnx-ir", source, out], *then],
        }  # fmt: skip
        slow = {tool: tools.pop(tool) for tool in ("randomizer", "polygraphy") if external}  # a minute each
        found = medians(tools, out.parent, runs, repeats=2) | medians(slow, out.parent, 1)
        cells = [found[tool] for tool in ("onnxinit", "floor", "randomizer", "polygraphy", "onnx-ir")]
        ours, floor, *others = (seconds for seconds, _ in cells)
        spelled = [f"{seconds:.2f} s, {peak:,.0f} MB" if peak else "fails" for seconds, peak in cells]
        row(name + ", verified" * verified, *spelled, f"{min(others) / ours:.1f}", f"{ours / floor:.2f}")


def memory(folder, runs):
    out = folder / "out" / "model.onnx"
    header("Model", "Time", "Peak memory")
    for name in ("3GB-tensor", "2GB-tied", "20GB"):
        command = [BIN / "onnxinit", "reinit", model(folder, name), "-o", out, "--kaiming", "--no-verify"]
        seconds, peak = measure([command], out.parent)
        row(name, f"{seconds:.1f} s", f"{peak:.0f} MB")


def inputs(folder, runs):
    from benchmark_models import INPUTS

    out = folder / "out" / "model.onnx"
    quick, tool = ["-o", out, "--no-verify"], BIN / "onnxinit"
    commands = {
        "reinit --no-verify": ["reinit", "--kaiming", *quick],
        "reinit": ["reinit", "--kaiming", "-o", out],
        "reinit --calibrate": ["reinit", "--calibrate", *quick],
        "relu-to-prelu": ["relu-to-prelu", *quick],
        "strip": ["strip", *quick],
        "inspect": ["inspect"],
        "signal": ["signal"],
    }
    header("Model", *commands, "API reinit")
    for name in INPUTS:
        source = model(folder, name)
        tools = {label: [[tool, words[0], source, *words[1:]]] for label, words in commands.items()}
        found = medians(tools, out.parent, 1 if name == "100k-nodes" else min(runs, 3))
        api = subprocess.run([*PEERS, "api", source, out], check=True, capture_output=True, text=True).stdout
        row(name, *(f"{seconds:.2f}" for seconds, _ in found.values()), api.strip())
    source = model(folder, "100MB")
    options = [*(["--scheme", scheme] for scheme in SCHEMES), ["--rnd-type", "truncated"]]
    tools = {" ".join(words): [[tool, "reinit", source, *words, *quick]] for words in options}
    tools["reinit, then verify --against"] = [
        [tool, "reinit", source, *quick],
        [tool, "verify", out, "--against", source],
    ]
    found = medians(tools | {"--help": [[tool, "--help"]]}, out.parent, runs)
    header("100MB", *found)
    row("seconds", *(f"{seconds:.3f}" for seconds, _ in found.values()))


def in_process(part):
    return lambda folder, runs: subprocess.run([*PEERS, part, folder], check=True)


PARTS = {"peers": peers, "memory": memory, "inputs": inputs, "lsuv": in_process("lsuv"), "prelu": in_process("prelu")}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--runs", type=int, default=5)
    arguments = parser.parse_args()
    arguments.folder.mkdir(exist_ok=True)
    compileall.compile_dir(HERE.parent / "onnxinit", quiet=1)  # as an install does
    for part in arguments.parts or PARTS:
        PARTS[part](arguments.folder, arguments.runs)
    shutil.rmtree(arguments.folder / "out", ignore_errors=True)
