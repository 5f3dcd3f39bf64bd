"""Pass the zoo's exports through the optimizers that people use. Each folds and renames constants its own way."""

import multiprocessing
import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnx
import onnxoptimizer
import onnxruntime
import onnxsim
import onnxslim

SECONDS = 120  # for one file


def slim(source, target):
    onnx.save(onnxslim.slim(onnx.load(source)), target)


def simplify(source, target):
    onnx.save(onnxsim.simplify(onnx.load(source))[0], target)


def optimize(source, target):
    passes = [*onnxoptimizer.get_fuse_and_elimination_passes(), "extract_constant_to_initializer"]
    onnx.save(onnxoptimizer.optimize(onnx.load(source), passes), target)


def optimize_in_the_runtime(source, target):
    """The highest level would add layouts that suit only this processor."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(target)
    options.intra_op_num_threads = 1
    onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])


OPTIMIZERS = {"onnxslim": slim, "onnxsim": simplify, "onnxoptimizer": optimize, "onnxruntime": optimize_in_the_runtime}


def write(optimizer, source, target):
    with target.with_name("optimizers.txt").open("a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    part = target.with_name("part.onnx")
    optimizer(source, part)
    part.replace(target)


def optimize_all(folder):
    """Write EXPORTER.OPTIMIZER.TWIN.onnx beside each export. Each run has a process of its own, since some crash."""
    if (done := folder / "optimized").exists():
        return
    for source in sorted(folder.glob("*.exported.*.onnx")):
        for name, optimizer in OPTIMIZERS.items():
            target = source.with_name(source.name.replace("exported", name))
            process = multiprocessing.get_context("fork").Process(target=write, args=(optimizer, source, target))
            process.start()
            process.join(SECONDS)
            process.kill()
    done.touch()
