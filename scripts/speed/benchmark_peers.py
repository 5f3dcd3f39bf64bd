"""What scripts/speed/benchmark.py runs in processes of their own. Each imports only what it needs."""

import gc
import json
import os
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "leaks"))  # for export_twins

BLOCK = 1 << 17
LONG_SECONDS = 10  # A call that has taken so long is not repeated.


def floor(nbytes, output):
    """Import onnx, then draw and write that many bytes of normal values on all cores."""
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    import onnx  # noqa: F401

    from onnxinit.draw.samplers import gaussian, stream
    from onnxinit.machine import usable_cores

    blocks = iter(range(int(nbytes) // (4 * BLOCK)))

    def work(_):
        with Path(output).open("r+b") as file:
            for index in blocks:
                file.seek(4 * BLOCK * index)
                file.write(gaussian(stream(str(index)), BLOCK, 1))

    Path(output).touch()
    os.truncate(output, int(nbytes))
    with ThreadPoolExecutor(usable_cores()) as pool:
        list(pool.map(work, range(usable_cores())))


def onnx_ir(source, output):
    """Lazy tensors, NumPy's float32 normal and a worker on each core."""
    import numpy as np
    import onnx_ir as ir

    def draw(seed, shape):
        values = np.random.default_rng(seed).standard_normal(shape, np.float32)
        values *= (2 / shape[-1]) ** 0.5 if len(shape) > 1 else 0
        return ir.Tensor(values)

    model, workers = ir.load(source), len(os.sched_getaffinity(0))
    values = list(model.graph.initializers.values())
    external = isinstance(values[0].const_value, ir.ExternalTensor)
    for seed, value in enumerate(values):
        old = value.const_value
        lazy = lambda seed=seed, shape=tuple(old.shape): draw(seed, shape)  # noqa: E731
        value.const_value = ir.LazyTensor(lazy, old.dtype, old.shape, name=value.name, cache=not external)
    if external:
        ir.save(model, output, external_data="model.data", max_workers=workers)
    else:
        with ThreadPoolExecutor(workers) as pool:
            list(pool.map(lambda value: value.const_value.numpy(), values))
        ir.save(model, output)


def session(path):
    import numpy as np
    import onnxruntime

    opened = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return opened, {feed.name: np.ones(feed.shape, np.float32) for feed in opened.get_inputs()}


def save_inputs(source, path):
    """The made-up inputs on which the source verifies."""
    import numpy as np

    from onnxinit.runtime.devices import CPU
    from onnxinit.runtime.inputs.maker import InputMaker
    from onnxinit.runtime.inputs.user import UserInputs
    from onnxinit.runtime.runner import Sessions
    from onnxinit.storage.load import load
    from onnxinit.structure.context import Context
    from onnxinit.verification.run import verify_run

    context = Context(load(source))
    with Sessions(CPU) as sessions:
        runner = sessions.runner(context)
        np.savez(path, **verify_run(runner, runner, InputMaker(context, UserInputs())).inputs)


def run_once(model, inputs):
    """What a user of the randomizer would do to check its output. A run that takes too long has failed."""
    import signal

    import numpy as np
    import onnxruntime

    signal.alarm(6 * LONG_SECONDS)
    onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"]).run(None, dict(np.load(inputs)))


def lacks_softmax(model):
    """A converter that fails, for `reduce`."""
    import onnx

    if any(node.op_type == "Softmax" for node in onnx.load(model, load_external_data=False).graph.node):
        sys.exit("Softmax is not supported.")


def median_seconds(function, runs=5):
    function()
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def api(function, source, options):
    """Print the best of three calls: its seconds, and those spent waiting for ONNX Runtime's process."""
    import onnxinit
    from onnxinit.runtime.child import Worker

    waits, calls, call = [], [], Worker.call

    def timed(*arguments):
        start = time.perf_counter()
        try:
            return call(*arguments)
        finally:
            waits.append(time.perf_counter() - start)

    Worker.call = timed
    gc.disable()  # as docs/api.md advises for large graphs
    while len(calls) < 3 and sum(seconds for seconds, _ in calls) < LONG_SECONDS:
        waits.clear()
        gc.collect()
        start = time.perf_counter()
        getattr(onnxinit, function)(source, **json.loads(options))
        calls.append((time.perf_counter() - start, sum(waits)))
    print(json.dumps(min(calls)))


def resnet(folder):
    from export_twins import build

    return build(Path(folder), "resnet50", perturbed=False)


def lsuv(folder):
    """Both get the same batch of one image. Ours includes drawing the weights and writing the file."""
    import torch
    from export_twins import load
    from lsuv import lsuv_with_singlebatch

    import onnxinit

    batch, source = torch.randn(1, 3, 224, 224), resnet(folder)
    options = {"kaiming": True, "calibrate": True, "verify": False, "inputs": {"pixel_values": batch.numpy()}}
    ours = median_seconds(lambda: onnxinit.reinit(source, Path(folder, "calibrated.onnx"), **options))
    net = load("AutoModelForImageClassification", "microsoft/resnet-50", False)
    theirs = median_seconds(lambda: lsuv_with_singlebatch(net, batch, verbose=False), 3)
    print(f"\nResNet-50: --calibrate {ours:.2f} s, lsuv {theirs:.2f} s, {theirs / ours:.1f} times")


def prelu(folder):
    """What the swap costs ResNet-50 in ONNX Runtime on the CPU, with its default optimizations."""
    import onnxinit

    relu, swapped = (
        session(onnxinit.reinit(resnet(folder), Path(folder, f"{swap}.onnx"), prelu=swap, verify=False).output)
        for swap in (False, True)
    )
    before, after = (median_seconds(lambda each=each: each[0].run(None, each[1]), 50) for each in (relu, swapped))
    print(f"\nResNet-50: Relu {1e3 * before:.1f} ms, PRelu {1e3 * after:.1f} ms, {after / before:.2f} times")


if __name__ == "__main__":
    globals()[sys.argv[1].replace("-", "_")](*sys.argv[2:])
