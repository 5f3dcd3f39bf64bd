"""What PyTorch's exporters and ONNX Runtime GenAI's builder record of where each stored value came from.

A record fails closed: it counts only in a form that is known to be complete, and a value that it does not name has no
provenance.
"""

import re
from enum import Enum, auto

from onnx import ModelProto

from onnxinit.graph.nodes import Graph, Holding, moved_from
from onnxinit.graph.stored import Stored
from onnxinit.ops.facts import DRAWN, Kind
from onnxinit.storage.tensors import bodies

SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
# One input of the signature. PyTorch 2.14 writes a line for each, and 2.7 the repr of a list.
_INPUT_LINE = re.compile(
    r"(?P<name>\S+): (?P<kind>[A-Z_]+)(?: target='(?P<target>.*)')?(?: persistent=(?P<persistent>True|False))?"
)
_INPUT_SPEC = re.compile(
    r"kind=<InputKind\.(?P<kind>[A-Z_]+): \d+>, arg=\w+\(name='(?P<name>[^']*)'.*?\), "
    r"target=(?:'(?P<target>.*)'|None), persistent=(?P<persistent>True|False|None)\)(?:, )?"
)
_DYNAMO_CODE = re.compile(r"val_\d+")
_LEGACY_RESULT = re.compile(r"_output_\d+$")  # of a node, so an optimizer has folded it out of anything
_LEGACY_CODE = re.compile(r"(.*/)?Constant(_\d+)?_output_0(_quantized)?")  # Optimizers keep the names of values.
_SCOPED_CONSTANT = re.compile(r".*/Constant(_\d+)?")
_NUMBERED_CONSTANT = re.compile(r"Constant_\d+")  # outside any module, and what onnxsim calls the nodes that it folds
_NUMBERED_VALUE = re.compile(r"(onnx::\w+_)?\d+")
_ATTRIBUTE_PATH = re.compile(r"[A-Za-z_]\w*(\.\w+)+|[A-Za-z_]+")  # Tools number the names that they make up.
_GENAI_CODE = re.compile(r"/?model/constants/[A-Z0-9]+/[-\d\[]")  # The name spells the value out.


class Provenance(Enum):
    """From the least trained to the most. A value that was folded from several has the last of their provenances."""

    CODE = auto()  # written in the model's code, or computed by it
    UNSAVED = auto()  # none of the saved state, as far as the record says: a formula, or a cache of learned values
    BUFFER = auto()  # saved with the parameters but given no gradient: a filter bank, or a running mean
    UNKNOWN = auto()  # never returned, since it is the same as no record
    STATE = auto()  # a parameter or a buffer, or folded from either. The record does not say which.
    PARAMETER = auto()


def find_provenance(graph: Graph) -> dict[Stored, Provenance]:
    """Return the provenance of each value that has a record. A record that takes most weights for code is void."""
    proto = graph.model.proto
    signature = signature_of(graph)
    is_pytorch = proto.producer_name == "pytorch"
    tensors = [holding for holding in graph.holdings if holding.values]
    found = _dynamo(proto, str(signature), tensors) if signature else {}
    is_simplified = any(str(entry.key).startswith("onnxsim.") for entry in proto.metadata_props)
    constants = {each.stored: Provenance.CODE for each in tensors if _is_legacy_code(each, is_pytorch, is_simplified)}
    if not signature and is_pytorch and constants:
        found = {stored: Provenance.STATE for stored, *_ in tensors if not _LEGACY_RESULT.search(stored.name)}
    found |= constants | {stored: Provenance.CODE for stored, *_ in tensors if _GENAI_CODE.match(stored.name)}
    weights = [found.get(stored) is Provenance.CODE for stored in _weights(graph)] if found else []
    if 2 * sum(weights) >= len(weights) > 0:  # torch.jit.freeze writes every parameter as a Constant node.
        return {}
    for stored, _, owners in graph.holdings if is_pytorch else ():
        # Optimizers fold parameters into the attributes of layers and of their own operators.
        if owners and all(not node.proto.domain and node.facts.kind is not Kind.LAYER for node, _ in owners):
            found[stored] = Provenance.CODE
    return found


def signature_of(graph: Graph) -> str | None:
    """Only the dynamo exporter writes one."""
    return next((entry.value for entry in graph.model.proto.graph.metadata_props if entry.key == SIGNATURE), None)


def is_module_state(stored: Stored, provenance: Provenance | None) -> bool:
    """Whether it is itself a parameter or a saved buffer, and not a size that the exporter folded."""
    is_saved = (
        provenance in (Provenance.BUFFER, Provenance.STATE, Provenance.PARAMETER) and "lifted_tensor" not in stored.name
    )
    return is_saved and bool(_ATTRIBUTE_PATH.fullmatch(stored.name))


def _is_legacy_code(holding: Holding, is_pytorch: bool, is_simplified: bool) -> bool:
    """Whether the exporter itself wrote it as a Constant node. A later tool may have folded parameters into one."""
    name, node = holding.stored.name, holding.values[0].producer
    if _LEGACY_CODE.fullmatch(name):
        return True
    if not is_pytorch or node is None or _LEGACY_RESULT.search(name):
        return False
    if _NUMBERED_CONSTANT.fullmatch(str(node.proto.name)):
        return not is_simplified and bool(_NUMBERED_VALUE.fullmatch(name))
    return bool(_SCOPED_CONSTANT.fullmatch(str(node.proto.name)))


def _parse_signature(signature: str) -> list[re.Match[str]]:
    """Return its inputs, or none unless every one parses."""
    if signature.startswith("ExportGraphSignature(input_specs=["):
        specs = signature.partition("], output_specs=")[0].split("InputSpec(")[1:]
        parsed = [_INPUT_SPEC.fullmatch(spec) for spec in specs]
    else:
        lines = signature.partition("# inputs")[2].partition("# outputs")[0].splitlines()
        parsed = [_INPUT_LINE.fullmatch(line.strip()) for line in lines if line.strip()]
    return [] if None in parsed else list(filter(None, parsed))


def _provenance_of_inputs(entries: list[re.Match[str]], present: set[str]) -> dict[str, Provenance]:
    """By name and by target. `present` has the names that the graph's values have, or were folded from."""
    # A lifted tensor is a literal of the forward pass, or a parameter that the model reads through a dict. The
    # signature then lists that parameter too, and the graph lacks it.
    parameters = (entry for entry in entries if entry["kind"] == "PARAMETER")
    lacks_parameters = any(present.isdisjoint(entry.group("name", "target")) for entry in parameters)
    inputs = {}
    for entry in entries:
        kind, target = entry["kind"], entry["target"] or entry["name"]
        if kind == "PARAMETER":
            provenance = Provenance.PARAMETER
        elif kind == "BUFFER":
            provenance = Provenance.CODE if entry["persistent"] == "False" else Provenance.BUFFER
        elif kind == "CONSTANT_TENSOR" and "lifted_tensor" not in target:
            provenance = Provenance.UNSAVED
        else:
            provenance = Provenance.STATE if kind == "CONSTANT_TENSOR" and lacks_parameters else Provenance.UNKNOWN
        inputs[entry["name"]] = inputs[target] = provenance
    return inputs


def _provenance_of_fold(names: list[str], inputs: dict[str, Provenance]) -> Provenance:
    """The names are those of inputs, of literals, and of the results in between, which the signature lacks."""
    provenances = {inputs[name] for name in names if name in inputs}
    lacking = [name for name in names if name not in inputs and not _DYNAMO_CODE.fullmatch(name)]
    if any("." in name for name in lacking):  # A rewrite made it, such as the bias of a folded BatchNorm.
        provenances.add(Provenance.STATE)
    elif len(lacking) == len(names):
        provenances.add(Provenance.UNKNOWN)
    elif (
        lacking and not provenances
    ):  # Any of them may be what the signature forgot, so no few numbers are vouched for.
        provenances.add(Provenance.UNSAVED)
    return max(provenances, key=lambda provenance: provenance.value, default=Provenance.CODE)


def folded_from(proto: ModelProto) -> dict[str, list[str]]:
    """For each value that the dynamo exporter has computed ahead, the names of those that it was made of."""
    return {
        info.name: re.findall("'([^']*)'", str(entry.value))
        for body, _ in bodies(proto)
        for info in body.value_info
        for entry in info.metadata_props
        if entry.key == FOLDED_FROM
    }


def _dynamo(proto: ModelProto, signature: str, tensors: list[Holding]) -> dict[Stored, Provenance]:
    if not (entries := _parse_signature(signature)):
        return {}
    folded = folded_from(proto)
    present = {stored.name for stored, *_ in tensors}.union(*folded.values())
    found, inputs = {}, _provenance_of_inputs(entries, present)
    for stored, *_ in tensors:
        if stored.name in inputs:
            found[stored] = inputs[stored.name]
        elif stored.name in folded:
            found[stored] = _provenance_of_fold(folded[stored.name], inputs)
        elif folded and _DYNAMO_CODE.fullmatch(stored.name):  # With no marks at all, a tool has dropped them.
            found[stored] = Provenance.CODE
    return {stored: provenance for stored, provenance in found.items() if provenance is not Provenance.UNKNOWN}


def _weights(graph: Graph) -> set[Stored]:
    """The stored matrices that layers read."""
    layers = (node for node in graph.nodes if node.facts.kind is Kind.LAYER)
    read = (
        value for node in layers for slot, value in enumerate(node.inputs) if value and node.facts.role(slot) in DRAWN
    )
    stored = (earlier.stored for value in read if value.bulk for earlier in moved_from(value))
    return {each for each in stored if each and not each.is_vector}
