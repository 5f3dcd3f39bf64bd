"""Sound conversions of a model, and faulty ones. Each edits the model, and returns False if it does not apply."""

import itertools
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import onnxslim
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.transformers.onnx_model import OnnxModel

LAYERS = ("Conv", "Gemm", "MatMul")


def stored(model):
    tensors = {tensor.name: tensor for tensor in model.graph.initializer}
    return tensors | {node.output[0]: node.attribute[0].t for node in nodes(model, "Constant")}


def nodes(model, *op_types):
    return [node for node in model.graph.node if node.op_type in op_types]


def layers(model):
    """Each with its weight."""
    tensors = stored(model)
    return [(node, tensors[node.input[1]]) for node in nodes(model, *LAYERS) if node.input[1] in tensors]


def middle(items):
    return items[len(items) // 2] if items else None


def change(tensor, edit):
    values = numpy_helper.to_array(tensor)
    tensor.CopyFrom(numpy_helper.from_array(np.asarray(edit(values.copy()), values.dtype), tensor.name))


def insert(model, name, text, **constants):
    """Put nodes that lead from `old` to `new` into the edge of this name."""
    graph = model.graph
    added = onnx.parser.parse_graph(f"added () => () {{ {text} }}").node
    place = next((number + 1 for number, node in enumerate(graph.node) if name in node.output), 0)
    if place:
        outputs = graph.node[place - 1].output
        outputs[list(outputs).index(name)] = f"{name}/old"
    else:
        for node in graph.node:
            node.input[:] = [f"{name}/new" if each == name else each for each in node.input]
    same = {"new" if place else "old": name} | {each.name: each.name for each in graph.input}
    for number, node in enumerate(added):
        for ends in (node.input, node.output):
            ends[:] = [same.get(each, f"{name}/{each}") for each in ends]
        graph.node.insert(place + number, node)
    for key, value in constants.items():
        array = np.float32(value) if isinstance(value, float) else np.asarray(value)
        graph.initializer.append(numpy_helper.from_array(array, f"{name}/{key}"))


# Sound conversions


def float16(model, samples):
    converted = OnnxModel(model)
    converted.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True)
    converted.topological_sort()
    model.CopyFrom(converted.model)


def slimmed(model, samples):
    model.CopyFrom(onnxslim.slim(model))


def fused_with_int32_inputs(model, samples):
    for each in model.graph.input:
        if each.type.tensor_type.elem_type == TensorProto.INT64:
            each.type.tensor_type.elem_type = TensorProto.INT32
            insert(model, each.name, "new = Cast<to=7>(old)")
    with tempfile.TemporaryDirectory() as folder:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(Path(folder, "fused.onnx"))
        onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        model.CopyFrom(onnx.load(options.optimized_model_filepath))


SOUND = (float16, slimmed, fused_with_int32_inputs)


# Faults. `samples` are pairs of inputs and the source's outputs.


def weight_in_another_layout(model, samples):
    change(middle(layers(model))[1], lambda weight: weight.T.reshape(weight.shape))


def bias_dropped(model, samples):
    tensors = stored(model)
    added = [name for node in nodes(model, "Add", "Conv", "Gemm") for name in node.input[:3] if name in tensors]
    biases = [tensors[name] for name in added if max(tensors[name].dims, default=1) == np.prod(tensors[name].dims) > 8]
    change(middle(biases), np.zeros_like)


def weights_of_four_bits(model, samples):
    for _, weight in layers(model):
        change(weight, lambda values: np.rint(values / abs(values).max() * 7) * abs(values).max() / 7)


def activation_clipped(model, samples):
    insert(model, middle(layers(model))[0].output[0], "new = Clip(old, low, high)", low=-0.5, high=0.5)


def input_scaled(model, samples):
    first = model.graph.input[0]
    if first.type.tensor_type.elem_type != TensorProto.FLOAT:
        return False
    insert(model, first.name, "new = Mul(old, factor)", factor=0.5)
    return True


def outputs_in_one_int8_range(model, samples):
    floats = {name: each for _, outputs in samples for name, each in outputs.items() if each.dtype.kind == "f"}
    step = max(float(abs(each).max(initial=0)) for each in floats.values()) / 127
    for name in floats:
        insert(model, name, "steps = Div(old, step)  whole = Round(steps)  new = Mul(whole, step)", step=step)


def classes_off_by_one(model, samples):
    node, weight = layers(model)[-1]
    change(weight, lambda values: np.roll(values, 1, -1 if node.op_type == "MatMul" else 0))


def not_finite_on_one_sample(model, samples):
    _on_last_sample(model, samples, np.nan)


def wrong_on_one_sample(model, samples):
    _on_last_sample(model, samples, 0.5)


def _on_last_sample(model, samples, factor):
    name = model.graph.input[0].name
    text = f"""cast = Cast<to=1>({name})  squares = Mul(cast, cast)  cubes = Mul(squares, cast)
        mean = ReduceMean<keepdims=0>(cubes)  gap = Sub(mean, its)  size = Abs(gap)  is_it = Less(size, near)
        gain = Where(is_it, factor, one)  new = Mul(old, gain)"""
    its = float(np.mean(samples[-1][0][name].astype(np.float64) ** 3))
    constants = {"its": its, "near": abs(its) / 1000, "factor": factor, "one": 1.0}
    insert(model, layers(model)[-1][0].output[0], text, **constants)


def mask_ignored(model, samples):
    if "attention_mask" not in samples[0][0]:
        return False
    insert(model, "attention_mask", "none = Sub(old, old)  new = Add(none, one)", one=1)
    return True


def epsilon_too_large(model, samples):
    found = nodes(model, "LayerNormalization", "BatchNormalization")
    for node in found:
        others = [each for each in node.attribute if each.name != "epsilon"]
        node.ClearField("attribute")
        node.attribute.extend([*others, helper.make_attribute("epsilon", 0.01)])
    return bool(found)


def one_channel_dead(model, samples):
    def edit(values):
        np.moveaxis(values, -1 if node.op_type == "MatMul" else 0, 0)[0] = 0
        return values

    node, weight = layers(model)[-1]
    change(weight, edit)


def outputs_swapped(model, samples):
    outputs = samples[0][1]
    pairs = itertools.combinations(outputs, 2)
    first, second = next((pair for pair in pairs if outputs[pair[0]].shape == outputs[pair[1]].shape), (None, None))
    if not first or outputs[first].dtype != outputs[second].dtype:
        return False
    swap = {first: second, second: first}
    for node in model.graph.node:
        for ends in (node.input, node.output):
            ends[:] = [swap.get(name, name) for name in ends]
    return True


def padding_on_one_side(model, samples):
    found = [each for node in nodes(model, "Conv") for each in node.attribute if each.name == "pads" and any(each.ints)]
    if pads := middle(found):
        rank = len(pads.ints) // 2
        pads.ints[:] = [0] * rank + [pads.ints[axis] + pads.ints[axis + rank] for axis in range(rank)]
    return bool(found)


def activation_swapped(model, samples):
    node = middle(nodes(model, "Relu", "Erf", "Tanh"))
    node.op_type = "Elu" if node.op_type == "Relu" else "Softsign"


def residual_dropped(model, samples):
    varying = {each.name for each in model.graph.input}
    for node in model.graph.node:
        if node.op_type != "Shape" and varying.intersection(node.input):
            varying.update(node.output)
    node = middle([node for node in nodes(model, "Add") if varying.issuperset(node.input)])
    node.op_type = "Identity"
    del node.input[1]


def softmax_on_another_axis(model, samples):
    if node := middle(nodes(model, "Softmax")):
        node.ClearField("attribute")
        node.attribute.append(helper.make_attribute("axis", -2))
    return bool(node)


def colours_reversed(model, samples):
    first = model.graph.input[0]
    if len(first.type.tensor_type.shape.dim) != 4:
        return False
    insert(model, first.name, "new = Gather<axis=1>(old, order)", order=[2, 1, 0])
    return True


def nothing_suppressed(model, samples):
    found = nodes(model, "NonMaxSuppression")
    for node in found:
        node.input[3] = "any_overlap"
        model.graph.initializer.append(numpy_helper.from_array(np.float32([1]), "any_overlap"))
    return bool(found)


# These were written after the gate's measures were fixed.
HELD_OUT = (
    outputs_swapped,
    padding_on_one_side,
    activation_swapped,
    residual_dropped,
    softmax_on_another_axis,
    colours_reversed,
    nothing_suppressed,
)
FAULTS = (
    weight_in_another_layout,
    bias_dropped,
    weights_of_four_bits,
    activation_clipped,
    input_scaled,
    outputs_in_one_int8_range,
    classes_off_by_one,
    not_finite_on_one_sample,
    wrong_on_one_sample,
    mask_ignored,
    epsilon_too_large,
    one_channel_dead,
    *HELD_OUT,
)
