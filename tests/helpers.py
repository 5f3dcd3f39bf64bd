"""Tiny models, and ways to judge them that do not use the product."""

import contextlib
import math
import os
import re
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import onnxinit

ROOT = Path(__file__).parents[1]
BFLOAT16 = helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16)
COMMAND = [sys.executable, "-m", "onnxinit"]


def makes_links():
    """Windows lets only some users make symbolic links, and Wine says that it has made one when it has not."""
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(OSError):
        Path(folder, "link").symlink_to(folder)
        return Path(folder, "link").is_symlink()
    return False


needs_links = pytest.mark.skipif(not makes_links(), reason="needs symbolic links")


def trained(*shape, dtype=np.float32, seed=0):
    """Values near 3, which no rule would draw."""
    return np.asarray(np.random.default_rng([seed, *shape]).normal(3, 0.25, shape)).astype(dtype)


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def array(name, value):
    """A tuple is the shape of a trained tensor; a Python number or list is float32 or int64."""
    if isinstance(value, tuple):
        return trained(*value, seed=zlib.crc32(name.encode()))
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    return np.asarray(value, np.float32 if np.asarray(value).dtype.kind == "f" else None)


def build(text, opset=17, ir=8, **tensors):
    used = dict.fromkeys(re.findall(r"= ([a-z][\w.]*)\.\w+ ?[(<]", text))
    domains = "".join(f', "{name}": 1' for name in used)
    model = onnx.parser.parse_model(f'<ir_version: {ir}, opset_import: ["": {opset}{domains}]> main {text}')
    for name, value in tensors.items():
        tensor = numpy_helper.from_array(array(name, value), name)
        model.graph.initializer.append(tensor)
        if ir < 4:
            model.graph.input.append(helper.make_tensor_value_info(name, tensor.data_type, tensor.dims))
    return model


def conv_relu(**options):
    text = "(float[1,16,8,10] x) => (float[1,32,6,8] y) { [conv] c = Conv(x, w, b)  [act] y = Relu(c) }"
    return build(text, w=(32, 16, 3, 3), b=(32,), **options)


def stack(depth, width=64, kind="float", dtype=np.float32, residual=False, activation="Relu"):
    """Dense layers with an activation between them, each perhaps with a shortcut around it."""
    nodes, tensors = [], {}
    for i in range(depth):
        nodes.append(f"[fc{i}] g{i} = Gemm<transB=1>(h{i}, w{i}, b{i})")
        nodes.append(f"s{i} = Add(g{i}, h{i})" if residual else f"s{i} = Identity(g{i})")
        nodes.append(f"h{i + 1} = {activation}(s{i})")
        tensors |= {
            f"w{i}": (noise(width, width, seed=i) / width).astype(dtype),
            f"b{i}": noise(width, seed=i).astype(dtype),
        }
    return build(f"({kind}[N,{width}] h0) => ({kind}[N,{width}] h{depth}) {{ {' '.join(nodes)} }}", **tensors)


def graphs(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs(attribute.g)


def arrays(model):
    if not isinstance(model, onnx.ModelProto):
        model = onnx.load(model)
    found = {}
    for graph in (body for root in (model.graph, *model.functions) for body in graphs(root)):
        found |= {tensor.name: numpy_helper.to_array(tensor) for tensor in getattr(graph, "initializer", ())}
        for node in graph.node:
            if node.op_type == "Constant" and not node.attribute[0].ref_attr_name:
                value = helper.get_attribute_value(node.attribute[0])
                found[node.output[0]] = (
                    numpy_helper.to_array(value) if node.attribute[0].HasField("t") else np.array(value)
                )
    return found


def fresh(model, **options):
    """Reinitialize with U(-s, s), s = sqrt(3 / fan_in), and return the arrays."""
    return arrays(onnxinit.reinit(model, **{"factor_type": "in", **options}).model)


def rms(values):
    return math.sqrt(np.mean(np.asarray(values, np.float64) ** 2))


def assert_uniform(values, fan):
    values, bound = np.asarray(values, np.float64), math.sqrt(3 / fan)
    assert 1e-7 ** (1 / values.size) - 0.01 <= abs(values).max() / bound <= 1.01
    assert abs(rms(values) * math.sqrt(fan) - 1) <= 0.01 + 2.5 / math.sqrt(values.size)


def run(model, feeds, *extra):
    """Return the outputs, or the named inner values, as ONNX Runtime computes them."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    outputs = {output.name for output in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in extra if name not in outputs)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return session.run(list(extra) or None, feeds)


def save(model, path, external=False):
    path.parent.mkdir(parents=True, exist_ok=True)
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    onnx.save(copy, path, save_as_external_data=external, location=f"{path.name}.data", size_threshold=0)
    return path


def sparse_file_model(path, layers, width, tail=""):
    """Save a stack of MatMuls whose data file is one hole, so that gigabytes cost no time."""
    nodes = " ".join(f"h{i + 1} = MatMul(h{i}, w{i})" for i in range(layers))
    model = build(f"(float[1,{width}] h0) => (float[1,{width}] h{layers}) {{ {nodes} {tail} }}")
    nbytes = 4 * width * width
    for i in range(layers):
        tensor = model.graph.initializer.add(name=f"w{i}", data_type=1, dims=[width, width], data_location=1)
        for key, value in (("location", "big.data"), ("offset", i * nbytes), ("length", nbytes)):
            tensor.external_data.add(key=key, value=str(value))
    path.write_bytes(model.SerializeToString())
    with path.with_name("big.data").open("wb") as file:
        file.truncate(layers * nbytes)
    return path


def cli(*arguments, status=0, **options):
    options.setdefault("env", os.environ)  # Otherwise it inherits the COLUMNS that readline sets behind Python's back.
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, encoding="utf-8", timeout=120, **options
    )
    assert "Traceback" not in done.stderr
    assert done.returncode == status, done.stderr
    return done


def files(folder):
    return {path.relative_to(folder).as_posix(): path.is_file() and path.read_bytes() for path in folder.rglob("*")}
