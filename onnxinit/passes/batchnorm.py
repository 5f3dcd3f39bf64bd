"""Put a BatchNormalization back after each convolution that an exporter folded one into."""

import re
from dataclasses import replace

from onnx import helper

from onnxinit.graph import walks
from onnxinit.graph.modules import folded_norm
from onnxinit.graph.nodes import Node, Value, origin
from onnxinit.init.layers import Layer, find_layers
from onnxinit.ops.facts import Kind, Trait
from onnxinit.passes.editor import Editor
from onnxinit.passes.job import Job
from onnxinit.results.rewrites import NormReport
from onnxinit.structure.context import Context

# How PyTorch's legacy and dynamo exporters name the bias that comes of folding
_FOLDED_BIAS = re.compile(r"onnx::Conv_\d+|.*weight_bias")
_PARTS = {"scale": 1, "bias": 0, "mean": 0, "variance": 1}
_ACTIVATIONS = (Trait.RECTIFIES, Trait.LEAKS, Trait.DIPS, Trait.GATES, Trait.CLIPS, Trait.SQUASHES)
FIRST_OPSET = 7  # Before it, a BatchNormalization trains unless it is told not to.


def restore_batchnorms(job: Job) -> bool:
    convolutions = _Convolutions(job)
    editor = Editor(job.model)
    reports = []
    for layer in convolutions.layers:
        reason = convolutions.why_no_norm(layer)
        if not reason:
            job.add_new_tensors(_insert_norm(editor, layer))
        reports.append(NormReport(layer.node.name, not reason, reason))
    job.batchnorms = tuple(reports)
    if not reports:
        job.notes.append("It has no convolution to put a BatchNormalization after.")
    return any(report.restored for report in reports)


class _Convolutions:
    """A model's convolutions, and the signs of which of them had a norm."""

    def __init__(self, job: Job) -> None:
        layers = find_layers(job.analysis)
        self.layers = [_with_adjacent_bias(each) for each in layers if _is_convolution(each.node)]
        self._context = job.context
        self._chosen = {finding.stored for finding in job.selection.chosen}
        self._last = set(walks.last_of(job.context.graph.nodes, {each.node for each in layers}))
        self._pooled = _pooled(job.context)
        self._named = {each for each in self.layers if each.bias and _FOLDED_BIAS.fullmatch(each.bias.stored.name)}
        self._any_is_activated = any(_is_activated(_end(each)) for each in self.layers)

    def why_no_norm(self, layer: Layer) -> str | None:
        node = layer.node
        if origin(node.input(1)) not in self._chosen:
            return "it is not chosen"
        if node.call or not self._is_float(node):
            return "it is quantized, or in a function"
        if any(each.facts.kind is Kind.NORM for each in walks.downstream(_end(layer).output, walks.moves)):
            return "a norm follows it"
        if folded_norm(node):  # Its bias is gone if it was all zeros.
            return None
        if not layer.bias:
            return "it has no bias, so none was folded in"
        if node.input(0) in self._pooled:
            return "it reads pooled channels, as in squeeze-and-excitation"
        if node in self._last and not _is_rectified(_end(layer)):
            return "it is a head"
        if self._named and layer not in self._named:
            return "the exporter's names show that it had none"
        if not self._named and not self._any_is_activated:
            return "no convolution here feeds an activation, as those before a BatchNorm do"
        return None

    def _is_float(self, node: Node) -> bool:
        weight = origin(node.input(1))
        is_float = weight is not None and weight.is_float and weight not in self._context.quantization.of_tensor
        return is_float and self._context.graph.opsets[""] >= FIRST_OPSET


def _is_convolution(node: Node) -> bool:
    return node.facts.layout in ("conv", "deconv") and not node.facts.domain


def _with_adjacent_bias(layer: Layer) -> Layer:
    """After a Reshape or a Transpose the channels are elsewhere, so no norm was folded into a bias there."""
    if layer.bias_node is None or layer.bias_node is layer.node or layer.output in layer.bias_node.inputs:
        return layer
    return replace(layer, bias=None, bias_node=None)


def _end(layer: Layer) -> Node:
    """The node that a norm would follow."""
    return layer.bias_node or layer.node


def _is_rectified(node: Node) -> bool:
    after = walks.downstream(node.output, lambda reader: reader.has(Trait.ADDS))
    return any(reader.has(Trait.RECTIFIES, Trait.LEAKS) for reader in after)


def _is_activated(node: Node) -> bool:
    """Vision transformers and ConvNeXt have convolutions too, and hand them to other layers and norms."""
    after = walks.downstream(node.output, lambda reader: reader.facts.kind is Kind.POOL or walks.is_affine(reader))
    return any(reader.has(*_ACTIVATIONS) for reader in after)


def _pooled(context: Context) -> set[Value | None]:
    """The values that have one number for each channel of an image, over which no batch statistics are taken."""
    pooled: set[Value | None] = set()
    for node in context.graph.nodes:
        given = walks.activations(node)
        enlarges = node.has(Trait.RESAMPLES) or node.facts.layout == "deconv"
        if _pools_globally(context, node) or (given and pooled.issuperset(given) and not enlarges):
            pooled.update(node.outputs)
    return pooled


def _pools_globally(context: Context, node: Node) -> bool:
    is_pool = node.facts.kind is Kind.POOL
    if is_pool and not node.attributes:
        return True
    if not node.output or not (is_pool or node.has(Trait.REDUCES)):
        return False
    shape = context.shapes.inferred(node.output)
    return shape is not None and len(shape) > 1 and all(size == 1 for size in shape[2:])


def _insert_norm(editor: Editor, layer: Layer) -> list[str]:
    """Return the names of its tensors."""
    node = layer.node
    weight = origin(node.input(1))
    assert weight
    channels = weight.shape[0] if node.facts.layout == "conv" else weight.shape[1] * node.attribute("group", 1)
    name = editor.unused_name(f"{node.name}.norm")
    tensors = [
        editor.add_filled(f"{name}.{part}", weight.data_type, (channels,), value) for part, value in _PARTS.items()
    ]
    end = _end(layer)
    output = end.proto.output[0]
    norm_input = editor.unused_name(f"{name}.input")
    end.proto.output[0] = norm_input
    editor.insert_after(end, helper.make_node("BatchNormalization", [norm_input, *tensors], [output], name))
    return tensors
