"""Time the gate on many samples, beside the two models' own runs on the same files, and find its peak memory.

Usage: python scripts/gate/time_gate.py FOLDER/NAME [SAMPLES ...]

FOLDER is from gate_models.py. The model is held against its form from onnxslim, on its own samples over and over.
"""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime
import psutil
from conversions import slimmed

POLL_SECONDS = 0.2


def own_runs(models, samples):
    """One model after the other, so that neither's threads are in the other's way."""
    start = time.perf_counter()
    for model in models:
        session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
        for path in samples.iterdir():
            session.run(None, dict(np.load(path)))
    return time.perf_counter() - start


def gate(converted, source, samples):
    """Its seconds, and the most memory that it and its worker hold."""
    words = ["verify", converted, "--against", source, "--tolerance", "0.05", "--input", samples, "--device", "cpu"]
    start = time.perf_counter()
    process = psutil.Popen([sys.executable, "-m", "onnxinit", *words], stdout=subprocess.DEVNULL)
    peak = 0
    while process.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, sum(each.memory_info().rss for each in (process, *process.children())))
        time.sleep(POLL_SECONDS)
    assert process.returncode == 0
    return time.perf_counter() - start, peak


def main(folder, counts):
    source = folder / "model.onnx"
    for count in counts:
        with tempfile.TemporaryDirectory() as scratch:
            converted, samples = Path(scratch, "slim.onnx"), Path(scratch, "samples")
            model = onnx.load(source)
            slimmed(model, None)
            onnx.save(model, converted)
            samples.mkdir()
            for number, path in enumerate(islice(cycle(sorted((folder / "samples").iterdir())), count)):
                path.copy(samples / f"{number}.npz")
            own = own_runs([converted, source], samples)
            seconds, peak = gate(converted, source, samples)
        print(f"{count} samples: {seconds:.1f} s, {seconds / own:.2f} times the models' own runs, {peak / 1e6:.0f} MB")


if __name__ == "__main__":
    main(Path(sys.argv[1]), [int(count) for count in sys.argv[2:]] or [100, 1000])
