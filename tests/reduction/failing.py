"""Models with a fault, and checks that stand for another tool."""

import io
import zipfile

import numpy as np
import onnx
from helpers import build, graphs, run, save

import onnxinit


def chain(middle, layers=6, head="float[N,16] x0", **tensors):
    """`middle` leads from `before` to `after`."""
    lines = []
    for at in range(layers):
        if at == layers // 2:
            lines.append(f"before = Identity(x{at})  {middle}")
        read = "after" if at == layers // 2 else f"x{at}"
        lines.append(f"[falcon{at}] m{at} = MatMul({read}, falcon_w{at})  x{at + 1} = Tanh(m{at})")
    weights = {f"falcon_w{at}": np.random.default_rng(at).normal(0, 0.3, (16, 16)).astype("f") for at in range(layers)}
    return build(f"({head}) => (float[N,16] x{layers}) {{ {' '.join(lines)} }}", **weights, **tensors)


def all_nodes(model):
    bodies = [*graphs(model.graph), *model.functions]
    return [node for body in bodies for node in body.node if node.op_type != "Constant"]


def lacks(*operators):
    """A tool that fails if a model has all of these. It also holds each candidate to onnx's checker."""

    def check(model, inputs):
        try:
            onnx.checker.check_model(model, full_check=True)
        except Exception as error:
            raise SystemExit(f"an invalid candidate: {error}") from error
        return not set(operators) <= {node.op_type for node in all_nodes(onnx.load(model))}

    return check


def outputs_of(model, inputs):
    return run(onnx.load(model), dict(np.load(inputs)))


def reduced(model, check, folder, external=False, **options):
    """Return the result, and the model and the inputs in its report."""
    result = onnxinit.reduce(save(model, folder / "falcon.onnx", external), check, **options)
    with zipfile.ZipFile(result.output) as archive:
        proto = onnx.load_from_string(archive.read("model.onnx"))
        return result, proto, dict(np.load(io.BytesIO(archive.read("inputs.npz"))))
