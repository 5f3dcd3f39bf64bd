"""Time onnxinit beside its peers and its floor: whole processes, alternating, by the median.

Usage: python scripts/speed/benchmark.py FOLDER [PART ...] [--runs N]

Prints the tables in docs/benchmarks.md, one for each name in PARTS. FOLDER holds the models, and needs 50 GB.
Needs Linux and the `research` extra.
"""

import argparse
import compileall
import json
import math
import os
import re
import shlex
import shutil
import statistics
import subprocess
import sys
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

BIN, HERE = Path(sys.executable).parent, Path(__file__).parent
PEERS = [sys.executable, HERE / "benchmark_peers.py"]
# Run as a file, since importing its package would import PyTorch too.
RANDOMIZER = Path(find_spec("onnxruntime").origin).parent / "tools" / "onnx_randomizer.py"
PUBLISHED = (
    "PP-OCRv4 recognizer", "YOLOv8n", "ddddocr detector", "PP-OCRv6 recognizer", "MiniLM, int8", "ddddocr recognizer",
    "Piper", "MiniLM", "Kokoro, int8", "Piper, high", "Kokoro",
)  # fmt: skip
SMALL = (
    "digits_cnn", "PP-OCR classifier", "Silero VAD", "Magika", "PP-OCRv4 detector", "PP-LCNet orientation",
    "PicoDet layout", "PP-OCRv6 detector",
)  # fmt: skip
FORMATS = ("float", "float16", "bfloat16", "int8", "float8e4m3fn", "4-bit")
APART = ["--use_external_data_format", "--all_tensors_to_one_file"]


def model(folder, name):
    """Another process makes it, since a child's peak memory starts at its parent's."""
    path = folder / re.sub(r"\W+", "-", name) / "model.onnx"
    if not path.exists():
        subprocess.run([sys.executable, HERE / "benchmark_models.py", name, path], check=True)
    return path


def measure(commands, scratch, exit_code=0):
    """Return the seconds and the peak megabytes of commands run one after another, into an empty folder."""
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    start, peak = time.perf_counter(), 0
    for command in commands:
        process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if os.waitstatus_to_exitcode(status) != exit_code:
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


def spelled(seconds, peak):
    return f"{seconds:.2f} s, {peak:,.0f} MB" if peak else "fails"


def nbytes(source):
    return sum(path.stat().st_size for path in source.parent.iterdir())


def reinit(source, out, *words):
    return [BIN / "onnxinit", "reinit", source, "-o", out, "--kaiming", *words]


def randomizer(source, out):
    return [sys.executable, RANDOMIZER, "-m", source, "-o", out, *APART * (nbytes(source) > 2**31)]


def published(folder, runs):
    out, ratios, best_ratios = folder / "out" / "model.onnx", [], []
    header("Model", "MB", "onnxinit", "ORT randomizer", "Theirs / ours", "Theirs / floor", "Ours / `import onnx`",
           "Ours, verified", "Theirs, and one run")  # fmt: skip
    for name in (*PUBLISHED[::-1], *SMALL[::-1]):
        source = model(folder, name)
        inputs = folder / "inputs.npz"
        subprocess.run([*PEERS, "save_inputs", source, inputs], check=True)
        calibrated = ["--calibrate"] * name.startswith("Kokoro")  # It is not finite under the plain rule.
        tools = {
            "ours": [reinit(source, out, "--no-verify")],
            "theirs": [randomizer(source, out)],
            "floor": [[*PEERS, "floor", nbytes(source), out]],
            "import": [[sys.executable, "-c", "import onnx"]],
        }
        checked = {
            "verified": [reinit(source, out, *calibrated)],
            "run": [randomizer(source, out), [*PEERS, "run_once", out, inputs]],
        }
        found = medians(tools, out.parent, runs, 2) | medians(checked, out.parent, 1 if calibrated else 3)
        ours, theirs = found["ours"][0], found["theirs"][0]
        best_ratio = theirs / found["floor"][0]
        if name in PUBLISHED:
            ratios.append(theirs / ours)
            best_ratios.append(best_ratio)
        row(name, f"{nbytes(source) / 1e6:,.{0 if name not in SMALL else 1}f}", spelled(*found["ours"]),
            spelled(*found["theirs"]), f"{theirs / ours:.1f}", f"{best_ratio:.1f}", f"{ours / found['import'][0]:.1f}",
            *(f"{seconds:.2f} s" if peak else "fails" for seconds, peak in map(found.get, checked)))  # fmt: skip
    print(f"\nGeometric mean from 10 to 330 MB: {statistics.geometric_mean(ratios):.2f}")
    print(f"The same for the floor: {statistics.geometric_mean(best_ratios):.2f}")


def language_model(folder, runs):
    out, source = folder / "out" / "model.onnx", model(folder, "7B weights, 4-bit")
    header("7B weights, 4-bit", "Time and peak memory")
    row("`reinit --no-verify`", spelled(*medians({"": [reinit(source, out, "--no-verify")]}, out.parent, 3)[""]))
    row("`reinit`", spelled(*measure([reinit(source, out)], out.parent)))
    row("ORT randomizer", spelled(*measure([randomizer(source, out)], out.parent)))


def slow_cases(folder, runs):
    out, kokoro, vit = folder / "out" / "model.onnx", model(folder, "Kokoro"), model(folder, "ViT")
    plain = [BIN / "onnxinit", "reinit", "-o", out]
    cases = {
        "Kokoro: `verify` of the source": ([BIN / "onnxinit", "verify", kokoro], 0),
        "Kokoro: `reinit`, until it reports NaN": ([*plain, kokoro], 1),
        "Kokoro: `reinit --calibrate`": ([*plain, kokoro, "--calibrate"], 0),
        "ViT: `reinit`": ([*plain, vit], 0),
        "ViT: `reinit --scheme orthogonal`": ([*plain, vit, "--scheme", "orthogonal"], 0),
    }
    header("Command", "Seconds")
    for label, (command, code) in cases.items():
        row(label, f"{statistics.median(measure([command], out.parent, code)[0] for _ in range(runs)):.1f}")


def formats(folder, runs):
    out, sources = folder / "out" / "model.onnx", {name: model(folder, name) for name in FORMATS}
    found = medians({name: [reinit(path, out, "--no-verify")] for name, path in sources.items()}, out.parent, runs, 2)
    seconds = [found[name][0] * 1e9 / nbytes(path) for name, path in sources.items()]
    header("For 1 GB", *FORMATS)
    row("Seconds", *(f"{each:.2f}" for each in seconds))
    row("Over float32", *(f"{each / seconds[0]:.2f}" for each in seconds))


def peers(folder, runs):
    out = folder / "out" / "model.onnx"
    header("Model", "onnxinit", "Floor", "ORT randomizer", "Polygraphy", "onnx-ir", "Fastest peer / ours")
    for name in ("500 MB", "4 GB"):
        source, external, weightless = model(folder, name), name == "4 GB", out.with_name("weightless.onnx")
        surgeon, apart = [BIN / "polygraphy", "surgeon"], ["--save-external-data"] * external
        tools = {
            "onnxinit": [reinit(source, out, "--no-verify")],
            "floor": [[*PEERS, "floor", nbytes(source), out]],
            "randomizer": [randomizer(source, out)],
            "polygraphy": [[*surgeon, "weight-strip", source, "-o", weightless],
                           [*surgeon, "weight-reconstruct", weightless, "-o", out, *apart]],
            "onnx-ir": [[*PEERS, "onnx-ir", source, out]],
        }  # fmt: skip
        order = list(tools)
        slow = {tool: tools.pop(tool) for tool in ("randomizer", "polygraphy") if external}  # a minute each
        found = medians(tools, out.parent, runs, repeats=2) | medians(slow, out.parent, 1)
        ours, _, *others = (found[tool][0] for tool in order)
        row(name, *(spelled(*found[tool]) for tool in order), f"{min(others) / ours:.1f}")


def memory(folder, runs):
    out = folder / "out" / "model.onnx"
    header("Model", "Time and peak memory")
    for name in ("500 MB in int32_data", "2 GB, tied", "3 GB in one tensor", "20 GB"):
        row(name, spelled(*measure([reinit(model(folder, name), out, "--no-verify")], out.parent)))
    source, bare, weights = model(folder, "4 GB"), folder / "bare.onnx", folder / "weights.safetensors"
    weights.unlink(missing_ok=True)
    strip = [BIN / "onnxinit", "strip", source, "-o", bare, "--weights", weights, "--no-verify"]
    row("4 GB, `strip --weights`", spelled(*measure([strip], out.parent)))
    partly = ["--partial"]  # The source's values are random, which `refit` refuses otherwise.
    tools = {
        "4 GB, `refit`": [[BIN / "onnxinit", "refit", bare, "--from", weights, "-o", out, "--no-verify", *partly]],
        "4 GB, `cp`": [["cp", weights, out]],
    }
    for name, found in medians(tools, out.parent, runs, 2).items():
        row(name, spelled(*found))
    weights.unlink()


def in_api(function, source, **options):
    """The seconds of a call in a warm process, and the part of them that was spent waiting for ONNX Runtime."""
    words = [*PEERS, "api", function, source, json.dumps(options, default=str)]
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True)
    return json.loads(done.stdout) if not done.returncode else None


def commands(folder, runs):
    out, names = folder / "out" / "model.onnx", ("PP-OCR classifier", "ResNet-50", "ViT")
    fresh = {name: folder / f"fresh{at}.onnx" for at, name in enumerate(names)}
    for name, path in fresh.items():
        subprocess.run(reinit(model(folder, name), path, "-q"), check=True)
    options = ("calibrate", "like_source", "anonymize", "compressible", "batchnorm", "prelu")
    calls = [("reinit", {}), *(("reinit", {option: True}) for option in options), ("reinit", {"classes": 10}),
             ("reinit", {"scheme": "orthogonal"}), ("relu_to_prelu", {}), ("strip", {}), ("refit", {"weights": None}),
             ("inspect", {}), ("signal", {}), ("verify", {}), ("verify", {"against": None})]  # fmt: skip
    header("CLI, API", *names)
    for function, given in calls:
        cells, flags = [], {key: "--from" if key == "weights" else f"--{key.replace('_', '-')}" for key in given}
        for name in names:
            own = {key: model(folder, name) if value is None else value for key, value in given.items()}
            source = fresh[name] if None in given.values() else model(folder, name)
            words = [word for key, value in own.items() for word in [flags[key], value][: 2 - (value is True)]]
            output = {} if function in ("inspect", "signal", "verify") else {"output": out}
            line = [BIN / "onnxinit", function.replace("_", "-"), source, *words, *["-o", out] * len(output)]
            ((seconds, _),) = medians({"": [line]}, out.parent, min(runs, 3)).values()
            api = in_api(function, source, **own, **output)  # None where it does not apply, as to a net without Relu
            cells.append(f"{seconds:.2f}, {api[0]:.2f}" if api else "")
        words = [f"{flags[key]} {value}" if value not in (None, True) else flags[key] for key, value in given.items()]
        row(f"`{' '.join([function.replace('_', '-'), *words])}`", *cells)


def jobs(folder, runs):
    """Those that take more than one model's path."""
    out, names = folder / "out" / "model.onnx", ("PP-LCNet orientation", "PicoDet layout", "ViT")
    converter = [*map(str, PEERS), "lacks_softmax", "{model}"]
    rows = {"`to_torch`": [], "`reduce`": [], "`reinit`, a folder of two copies": [], "The gate, 20 samples": []}
    for name in names:
        source, pair, samples = model(folder, name), folder / "pair", folder / "samples"
        for each in (pair, samples):
            shutil.rmtree(each, ignore_errors=True)
            each.mkdir()
        subprocess.run([*PEERS, "save_inputs", source, samples / "0.npz"], check=True)
        for number in range(1, 20):
            shutil.copy(samples / "0.npz", samples / f"{number}.npz")
        for copy in ("a.onnx", "b.onnx"):
            shutil.copy(source, pair / copy)
        report, fresh, command = out.with_suffix(".zip"), out.with_name("pair"), BIN / "onnxinit"
        gate = ["verify", source, "--against", source, "--tolerance", 0.05, "--input", samples]
        timed = [
            (
                [sys.executable, "-c", f"import onnxinit; onnxinit.to_torch({str(source)!r})"],
                partial(in_api, "to_torch", source),
            ),
            (
                [command, "reduce", source, "-o", report, "--", *converter],
                partial(in_api, "reduce", source, check=converter, output=report),
            ),
            ([command, "reinit", pair, "-o", fresh], partial(in_api, "reinit_all", pair, output=fresh)),
            ([command, *gate], partial(in_api, "verify", source, against=source, tolerance=0.05, inputs=samples)),
        ]
        for cells, (line, call) in zip(rows.values(), timed, strict=True):
            seconds, peak = measure([line], out.parent)
            api = call() if peak else None
            cells.append(f"{seconds:.1f}, {api[0]:.1f}" if api else "refused")
    header("CLI, API", *names)
    for label, cells in rows.items():
        row(label, *cells)


def scaling(folder, runs):
    out = folder / "out" / "model.onnx"
    out.parent.mkdir(exist_ok=True)
    calls = {
        "reinit": ("reinit", {"kaiming": True, "output": out}),
        "--calibrate": ("reinit", {"calibrate": True, "output": out}),
        "--like-source": ("reinit", {"like_source": True, "output": out}),
        "relu-to-prelu": ("relu_to_prelu", {"output": out}),
        "inspect": ("inspect", {}),
        "signal": ("signal", {}),
    }
    header("Ten times the", *(f"`{label}`" for label in calls))
    pairs = {"nodes and tensors": "{} layers", "readers": "{} readers"}
    pairs = {what: [name.format(count) for count in (1000, 10000)] for what, name in pairs.items()}
    for what, names in (pairs | {"bytes": ["50 MB", "500 MB"]}).items():
        cells = []
        for function, options in calls.values():
            small, large = (in_api(function, model(folder, name), **options) for name in names)
            if not (small and large):
                cells.append("fails")
                continue
            runtime = f" ({large[1] / small[1]:.0f})" if small[1] else ""
            cells.append(f"{(large[0] - large[1]) / (small[0] - small[1]):.1f}{runtime}")
        row(what, *cells)


def in_process(part):
    return lambda folder, runs: subprocess.run([*PEERS, part, folder], check=True)


TABLES = (published, slow_cases, language_model, formats, peers, memory, commands, jobs, scaling)
PARTS = {part.__name__: part for part in TABLES}
PARTS |= {name: in_process(name) for name in ("lsuv", "prelu")}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--runs", type=int, default=5)
    arguments = parser.parse_args()
    arguments.folder.mkdir(exist_ok=True)
    compileall.compile_dir(HERE.parents[1] / "onnxinit", quiet=1)  # as an install does
    for part in arguments.parts or PARTS:
        PARTS[part](arguments.folder, arguments.runs)
    shutil.rmtree(arguments.folder / "out", ignore_errors=True)
