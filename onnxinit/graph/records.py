"""What PyTorch's exporters and ONNX Runtime GenAI's builder record of where each stored value came from."""

import re
from enum import Enum, auto

from onnx import ModelProto

from onnxinit.graph.nodes import Graph, Holding, moved_from
from onnxinit.graph.stored import Stored
from onnxinit.ops.facts import DRAWN, Kind
from onnxinit.storage.tensors import bodies

SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
_SIGNATURE_LINE = re.compile(r"^(\S+): (PARAMETER|BUFFER|CONSTANT_TENSOR) target='(.*)'(?: persistent=(\w+))?", re.M)
_DYNAMO_CODE = re.compile(r"val_\d+")
_LEGACY_RESULT = re.compile(r"_output_\d+$")  # of a node, so an optimizer has folded it out of anything
_LEGACY_CODE = re.compile(r"(.*/)?Constant(_\d+)?(_output_0(_quantized)?)?")  # optimizers keep the names
_GENAI_CODE = re.compile(r"/?model/constants/[A-Z0-9]+/[-\d\[]")  # The name spells the value out.


class Source(Enum):
    """From the least trained to the most. A value that was folded from several has the last of their sources."""

    CODE = auto()  # written in the model's source, or computed by it
    BUFFER = auto()  # saved with the parameters but given no gradient: a filter bank, or a running mean
    STATE = auto()  # a parameter or a buffer, or folded from either. The record does not say which.
    PARAMETER = auto()


def find_sources(graph: Graph) -> dict[Stored, Source]:
    """Return the source of each value that has a record. A record that takes most weights for code is void."""
    proto = graph.model.proto
    signature = next((entry.value for entry in proto.graph.metadata_props if entry.key == SIGNATURE), None)
    is_pytorch = proto.producer_name == "pytorch"
    tensors = [holding for holding in graph.holdings if holding.values]
    found = _dynamo(proto, str(signature), tensors) if signature else {}
    constants = {holding.stored: Source.CODE for holding in tensors if _is_legacy_code(holding, is_pytorch)}
    if not signature and is_pytorch and constants:
        found = {stored: Source.STATE for stored, *_ in tensors if not _LEGACY_RESULT.search(stored.name)}
    found |= constants | {stored: Source.CODE for stored, *_ in tensors if _GENAI_CODE.match(stored.name)}
    weights = [found.get(stored) is Source.CODE for stored in _weights(graph)] if found else []
    if 2 * sum(weights) >= len(weights) > 0:  # torch.jit.freeze writes every parameter as a Constant node.
        return {}
    for stored, _, owners in graph.holdings if is_pytorch else ():
        # Optimizers fold parameters into the attributes of layers and of their own operators.
        if owners and all(not node.proto.domain and node.facts.kind is not Kind.LAYER for node, _ in owners):
            found[stored] = Source.CODE
    return found


def _is_legacy_code(holding: Holding, is_pytorch: bool) -> bool:
    node = holding.values[0].producer
    if _LEGACY_CODE.fullmatch(holding.stored.name):
        return "_output_" in holding.stored.name or is_pytorch
    return (
        is_pytorch and node is not None and (not node.proto.name or bool(_LEGACY_CODE.fullmatch(str(node.proto.name))))
    )


def _dynamo(proto: ModelProto, signature: str, tensors: list[Holding]) -> dict[Stored, Source]:
    inputs: dict[str, Source] = {}
    for name, kind, target, persistent in _SIGNATURE_LINE.findall(signature):
        # A constant tensor may be a cache of learned values, unless it is a literal of the forward pass.
        is_code = persistent == "False" or (kind == "CONSTANT_TENSOR" and "lifted_tensor" in target)
        inputs[name] = inputs[target] = (
            Source.PARAMETER if kind == "PARAMETER" else Source.CODE if is_code else Source.BUFFER
        )
    folded = {
        info.name: re.findall("'([^']*)'", str(entry.value))
        for body, _ in bodies(proto)
        for info in body.value_info
        for entry in info.metadata_props
        if entry.key == FOLDED_FROM
    }
    found = {}
    for stored, *_ in tensors:
        if stored.name in inputs:
            found[stored] = inputs[stored.name]
        elif stored.name in folded:
            # A dotted name that is no input was made by a rewrite, such as the bias of a folded BatchNorm.
            parts = [inputs.get(name, Source.STATE if "." in name else Source.CODE) for name in folded[stored.name]]
            found[stored] = max(parts, key=lambda source: source.value, default=Source.CODE)
        elif folded and _DYNAMO_CODE.fullmatch(stored.name):  # With no marks at all, a tool has dropped them.
            found[stored] = Source.CODE
    return found


def _weights(graph: Graph) -> set[Stored]:
    """The stored matrices that layers read."""
    layers = (node for node in graph.nodes if node.facts.kind is Kind.LAYER)
    read = (
        value for node in layers for slot, value in enumerate(node.inputs) if value and node.facts.role(slot) in DRAWN
    )
    stored = (earlier.stored for value in read if value.bulk for earlier in moved_from(value))
    return {each for each in stored if each and not each.is_vector}
