"""Check calibration, quantization and stripping on real files, and print the figures in docs/.

Usage: python scripts/checks/check_exports.py MODEL...

For instance on FOLDER/*/trained/model.onnx from scripts/leaks/export_twins.py. Exits 1 if a model falls short.
"""

import os
import sys
import tempfile
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime

import onnxinit
from onnxinit.graph.index import index
from onnxinit.options import RunOptions
from onnxinit.runtime.inputs.maker import InputMaker
from onnxinit.runtime.inputs.samples import read_user_inputs
from onnxinit.storage.load import load
from onnxinit.structure.context import Context
from onnxinit.structure.quantization import Quantization, is_one_sided

MIN_OUTPUTS = 64


def fresh_input(path, shapes):
    context = Context(load(path))
    maker = InputMaker(context, read_user_inputs(context.graph, RunOptions(input_shapes=shapes)))
    return maker.make(next(maker.guesses(seed=7)))


def calibrated_range(source, output):
    """The lowest and highest RMS, on an input that calibration did not see, of the wide layers that it set."""
    result = onnxinit.reinit(source, output, kaiming=True, calibrate=True)
    assert result.verification.status == "verified"
    wide = {tensor.layer for tensor in result.tensors if (tensor.fan_out or 0) >= MIN_OUTPUTS}
    names = {layer.name for layer in result.calibration if layer.gain} & wide
    feeds = fresh_input(output, onnxinit.signal(output).input_shapes)
    layers = onnxinit.signal(output, inputs=feeds).layers  # An LSTM's gain is for its first product, not its output.
    sizes = [layer.rms for layer in layers if layer.name in names and layer.op_type != "LSTM"]
    return sum(bool(layer.gain) for layer in result.calibration), len(result.calibration), min(sizes), max(sizes)


def saturated(source, output):
    """The largest share of any statically quantized activation that is at an end of its range."""
    result = onnxinit.reinit(source, output, kaiming=True)
    assert not any("depend on the input" in warning for warning in result.verification.warnings)
    everything = Quantization(index(load(output))).of_value.values()
    quantized = {each.value.name: each for each in everything if each.quantizer and not each.tensor}
    model = onnx.load(output)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in quantized)
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    shares = []
    for name, values in zip(quantized, session.run(list(quantized), fresh_input(output, None)), strict=True):
        ends = np.iinfo(values.dtype)
        shares.append(np.mean((values == ends.max) | ((values == ends.min) & (not is_one_sided(quantized[name])))))
    return max(shares)


def stripped(source, scratch):
    """Its share of the source's size, and whether it refills to the file that the source gives."""
    small = onnxinit.strip(source, scratch / "stripped.onnx").output
    for name, model in (("direct", source), ("refilled", small)):
        (scratch / name).mkdir()
        onnxinit.reinit(model, scratch / name / "model.onnx", seed=3, verify=False)
    direct, refilled = (onnx.load(scratch / name / "model.onnx") for name in ("direct", "refilled"))
    values = [{tensor.name: tensor.raw_data for tensor in model.graph.initializer} for model in (direct, refilled)]
    same = values[0] == values[1] and direct.graph.node == refilled.graph.node
    return small.stat().st_size / sum(path.stat().st_size for path in load(source).files), same


def row(source, scratch):
    done, layers, low, high = calibrated_range(source, scratch / "model.onnx")
    is_static = any(node.op_type == "QuantizeLinear" for node in load(source).proto.graph.node)
    clipped = saturated(source, scratch / "model.onnx") if is_static else 0
    share, same = stripped(source, scratch)
    name = source.parents[1].name if source.stem == "model" else source.stem
    cells = [name, f"{done} of {layers}", f"{low:.2f} to {high:.2f}", f"{clipped:.2%}" * is_static, f"{share:.2%}"]
    print(f"| {' | '.join(cells)} | {'yes' if same else 'NO'} |", flush=True)
    return 0.5 <= low <= high <= 2 and clipped < 0.01 and same


if __name__ == "__main__":
    print("| Model | Layers set | Their RMS | Most saturated | Stripped size | Refills the same |")
    print("|---|--:|--:|--:|--:|---|")
    held = []
    for argument in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as folder:
            held.append(row(Path(argument), Path(folder)))
    sys.exit(not all(held))
