"""Put a BatchNormalization back after each convolution that an exporter folded one into."""

import re

from onnx import helper

from onnxinit.draw.encode import Encoded
from onnxinit.draw.values import Draw
from onnxinit.graph import walks
from onnxinit.graph.nodes import Node, Value, origin, readers
from onnxinit.init.prepare import Prepared
from onnxinit.ops.facts import Kind, Role, Trait
from onnxinit.passes.editor import Editor
from onnxinit.results import NormReport

# How PyTorch's legacy and dynamo exporters name the bias that comes of folding
_FOLDED_BIAS = re.compile(r"onnx::Conv_\d+|.*weight_bias")
_PARTS = {"scale": 1, "bias": 0, "mean": 0, "variance": 1}
FIRST_OPSET = 7  # Before it, a BatchNormalization trains unless it is told not to.


def restore_batchnorms(prepared: Prepared) -> tuple[tuple[NormReport, ...], list[str]]:
    """Return a report on each convolution, and the names of the new tensors."""
    graph, editor = prepared.analysis.graph, Editor(prepared.analysis.graph)
    chosen, layers = {finding.stored for finding in prepared.chosen}, prepared.learned_layers()
    convolutions = [node for node in layers if node.facts.layout in ("conv", "deconv") and not node.facts.domain]
    biases = {node: _bias(node) for node in convolutions}
    marked = {node for node, (_, name) in biases.items() if _FOLDED_BIAS.fullmatch(name)}
    last, pooled, reports, names = set(walks.last_of(graph.nodes, layers)), _pooled(prepared), [], []
    is_plain_net = marked or any(_is_activated(end) for end, _ in biases.values())
    for node in convolutions:
        end, bias = biases[node]
        reasons = {
            "it is not chosen": origin(node.input(1)) not in chosen,
            "it is quantized, or in a function": node.call or not _is_plain(node, prepared),
            "a norm follows it": any(
                each.facts.kind is Kind.NORM for each in walks.downstream(end.output, walks.moves)
            ),
            "it has no bias, so none was folded in": not bias,
            "it reads pooled channels, as in squeeze-and-excitation": node.input(0) in pooled,
            "it is a head": node in last and not _is_rectified(end),
            "the exporter's names show that it had none": marked and node not in marked,
            "no convolution here feeds an activation, as those before a BatchNorm do": not is_plain_net,
        }
        reason = next((reason for reason, holds in reasons.items() if holds), None)
        names += [] if reason else _insert(prepared, editor, node, end)
        reports.append(NormReport(node.name, not reason, reason))
    return tuple(reports), names


def _bias(layer: Node) -> tuple[Node, str]:
    """The node that adds its bias, and that tensor's name if it has one."""
    own = (origin(value) for slot, value in enumerate(layer.inputs) if layer.facts.role(slot) is Role.BIAS)
    if stored := next(own, None):
        return layer, stored.name
    after = readers(layer.output)
    if len(after) == 1 and (node := after[0][0]).has(Trait.ADDS) and node.scope is layer.scope:
        stored = next((each for each in map(origin, node.inputs) if each and each.is_vector), None)
    return (after[0][0], stored.name) if stored else (layer, "")


def _is_plain(layer: Node, prepared: Prepared) -> bool:
    weight, quantization = origin(layer.input(1)), prepared.analysis.quantization
    is_float = weight is not None and weight.is_float and weight not in quantization.of_tensor
    return is_float and prepared.analysis.graph.opsets[""] >= FIRST_OPSET


def _is_rectified(node: Node) -> bool:
    after = walks.downstream(node.output, lambda reader: reader.has(Trait.ADDS))
    return any(reader.has(Trait.RECTIFIES, Trait.LEAKS) for reader in after)


def _is_activated(node: Node) -> bool:
    """Vision transformers and ConvNeXt have convolutions too, and hand them to other layers and norms."""
    after = walks.downstream(node.output, lambda reader: reader.facts.kind is Kind.POOL or walks.is_affine(reader))
    return any(
        reader.has(Trait.RECTIFIES, Trait.LEAKS, Trait.DIPS, Trait.GATES, Trait.CLIPS, Trait.SQUASHES)
        for reader in after
    )


def _pooled(prepared: Prepared) -> set[Value | None]:
    """The values that have one number for each channel of an image, over which no batch statistics are taken."""
    pooled = set[Value | None]()
    for node in prepared.analysis.graph.nodes:
        given = walks.activations(node)
        is_global = node.facts.kind is Kind.POOL and not node.attributes
        shrinks = node.output and (node.facts.kind is Kind.POOL or node.has(Trait.REDUCES))
        shape = prepared.analysis.shapes.inferred(node.output) if shrinks and node.output else None
        is_point = shape is not None and len(shape) > 1 and set(shape[2:]) <= {1}
        stays = given and pooled.issuperset(given) and not node.has(Trait.RESAMPLES) and node.facts.layout != "deconv"
        if is_global or is_point or stays:
            pooled.update(node.outputs)
    return pooled


def _insert(prepared: Prepared, editor: Editor, layer: Node, after: Node) -> list[str]:
    weight = origin(layer.input(1))
    assert weight
    channels = weight.shape[0] if layer.facts.layout == "conv" else weight.shape[1] * layer.attribute("group", 1)
    name, names = editor.fresh(f"{layer.name}.norm"), []
    for part, value in _PARTS.items():
        tensor = editor.add_initializer(editor.fresh(f"{name}.{part}"), weight.data_type, (channels,))
        editor.model.assign(tensor, Encoded(Draw(value), channels, weight.dtype, weight.bits))
        names.append(tensor.name)
    result, after.proto.output[0] = after.proto.output[0], editor.fresh(f"{name}.input")
    editor.insert_after(after, helper.make_node("BatchNormalization", [after.proto.output[0], *names], [result], name))
    return names
