"""Make the models that scripts/benchmark.py times. Usage: python scripts/benchmark_models.py NAME FILE"""

import sys
import urllib.request
from functools import partial
from pathlib import Path

INPUTS = ("20KB", "piper", "constants", "float_data", "float16", "bfloat16", "int8", "4-bit", "10k-nodes", "100k-nodes")
PIPER = "https://huggingface.co/rhasspy/piper-voices/resolve/main/en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def dense(path, layers, width, form="raw", kind="FLOAT"):
    """Gemm and Relu, repeated. The weights are stored in the given form."""
    import numpy as np
    import onnx
    from onnx import helper, numpy_helper

    data_type, rng = getattr(onnx.TensorProto, kind), np.random.default_rng(0)
    dtype, graph = helper.tensor_dtype_to_np_dtype(data_type), onnx.GraphProto(name="dense")
    weight = (rng.standard_normal((width, width), np.float32) * (2 / width) ** 0.5).astype(dtype)

    def store(name, values):
        tensor = numpy_helper.from_array(values, name)
        if form == "float_data":
            tensor.ClearField("raw_data")
            tensor.float_data.extend(values.ravel())
        if form == "constants":
            graph.node.append(helper.make_node("Constant", [], [name], value=tensor))
        else:
            graph.initializer.append(tensor)

    def node(op, inputs, output, **attributes):
        graph.node.append(helper.make_node(op, inputs, [output], **attributes))

    for i in range(layers):
        store(f"b{i}", (0.01 * rng.standard_normal(width)).astype(dtype))
        weight_name, bias = f"w{i}", f"b{i}"
        if form in ("int8", "4-bit"):
            codes = helper.tensor_dtype_to_np_dtype(onnx.TensorProto.INT8 if form == "int8" else onnx.TensorProto.INT4)
            store(f"q{i}", rng.integers(-7, 8, (width, width), np.int8).astype(codes))
            store(f"s{i}", (0.01 * rng.random(width)).astype(dtype))
            node("DequantizeLinear", [f"q{i}", f"s{i}"], weight_name, axis=0)
        else:
            store(weight_name, weight)
        if kind == "BFLOAT16":  # which the CPU provider has no Gemm for
            for name in (weight_name, bias):
                node("Cast", [name], f"{name}f", to=1)
            weight_name, bias = f"{weight_name}f", f"{bias}f"
        node("Gemm", [f"h{i}", weight_name, bias], f"g{i}", transB=1)
        node("Relu", [f"g{i}"], f"h{i + 1}")
    ends = 1 if kind == "BFLOAT16" else data_type
    graph.input.append(helper.make_tensor_value_info("h0", ends, [1, width]))
    graph.output.append(helper.make_tensor_value_info(f"h{layers}", ends, [1, width]))
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
    onnx.save(model, path, save_as_external_data=form == "external", location="model.data")


def hollow(path, shapes, tied=False):
    """MatMuls whose data file is a hole, since nothing reads trained weights. A tied pair gets values to match."""
    import numpy as np
    import onnx
    from onnx import helper

    graph, offset = onnx.GraphProto(name="hollow"), 0
    with path.with_name("model.data").open("wb") as file:
        for i, shape in enumerate(shapes):
            nbytes, lookup = 4 * shape[0] * shape[1], tied and i == 0
            tensor = graph.initializer.add(name=f"w{i}", data_type=1, dims=shape, data_location=1)
            for key, value in (("location", "model.data"), ("offset", offset), ("length", nbytes)):
                tensor.external_data.add(key=key, value=str(value))
            inputs = [f"w{i}", f"h{i}"] if lookup else [f"h{i}", f"w{i}"]
            graph.node.append(helper.make_node("Gather" if lookup else "MatMul", inputs, [f"h{i + 1}"]))
            if tied:
                table = np.random.default_rng(0).standard_normal(shapes[0], np.float32)
                file.write(np.ascontiguousarray(table.T if i else table))
            offset += nbytes
        file.truncate(offset)
    graph.input.append(helper.make_tensor_value_info("h0", 7 if tied else 1, [1, shapes[0][0]][: 2 - tied]))
    graph.output.append(helper.make_tensor_value_info(f"h{len(shapes)}", 1, [1, shapes[-1][1]]))
    onnx.save(helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)]), path)


MODELS = {
    "100MB": partial(dense, layers=24, width=1024),
    "500MB": partial(dense, layers=30, width=2048),
    "4GB": partial(dense, layers=60, width=4096, form="external"),
    "3GB-tensor": partial(hollow, shapes=[(27500, 27500)]),
    "2GB-tied": partial(hollow, shapes=[(128256, 2048), (2048, 128256)], tied=True),
    "20GB": partial(hollow, shapes=[(8192, 8192)] * 75),
    "piper": partial(urllib.request.urlretrieve, PIPER),
    "20KB": partial(dense, layers=5, width=32),
    **{form: partial(dense, layers=24, width=1024, form=form) for form in ("constants", "float_data", "int8", "4-bit")},
    **{kind.lower(): partial(dense, layers=24, width=1024, kind=kind) for kind in ("FLOAT16", "BFLOAT16")},
    "10k-nodes": partial(dense, layers=5_000, width=16),
    "100k-nodes": partial(dense, layers=50_000, width=16),
}

if __name__ == "__main__":
    target = Path(sys.argv[2])
    target.parent.mkdir(parents=True, exist_ok=True)
    MODELS[sys.argv[1]](target)
