"""Leave no word of the author's in a model, but for the names that callers and runtimes go by."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TypeProto

from onnxinit.graph.index import index
from onnxinit.graph.nodes import Graph
from onnxinit.graph.stored import Stored
from onnxinit.ops.facts import Kind, Role
from onnxinit.ops.table import OPERATORS, facts_of
from onnxinit.passes.job import Job
from onnxinit.passes.scrub import parts
from onnxinit.results.rewrites import Anonymized
from onnxinit.storage.tensors import bodies, graphs_in, sparse_indices, tensors
from onnxinit.verdicts.findings import Analysis

DOMAIN = "local"  # of every function
# What the new names start with
VALUE = "t"
NODE = "n"
GRAPH = "g"
AXIS = "d"
FUNCTION = "F"
OVERLOAD = "o"
ATTRIBUTE = "a"
LABEL = "class"
_SIZE_FUNCTIONS = ("floor", "ceil", "ceiling", "min", "max", "mod")
_WORD = re.compile(r"[^\s()+*/,?-]*[^\s()+*/,?\d.-][^\s()+*/,?-]*")  # in an axis's name, which may be a formula


class _Names:
    """Gives one new name to one old name, so that every scope reads what it read before."""

    def __init__(self, kept: set[str]) -> None:
        self.kept = kept  # names of values
        self.new: dict[tuple[str, str], str] = {}  # by the prefix and the old name
        self._counts = Counter[str]()

    def __call__(self, prefix: str, old: str) -> str:
        """Return the prefix and a number."""
        if not old or (prefix == VALUE and old in self.kept):
            return old
        while (prefix, old) not in self.new:
            self._counts[prefix] += 1
            name = f"{prefix}{self._counts[prefix]}"
            if name not in self.kept:
                self.new[prefix, old] = name
        return self.new[prefix, old]


def anonymize(job: Job) -> bool:
    """The index stays usable, since no node or tensor is added or removed."""
    graph = job.context.graph
    return _anonymize(job, [value.name for value in (*graph.inputs, *graph.main.outputs)])


def anonymize_all(job: Job) -> bool:
    """The inputs and outputs too."""
    return _anonymize(job, [])


def _anonymize(job: Job, interface: list[str]) -> bool:
    selection = job.selection
    graph = job.context.graph
    model = job.model.proto
    kept = [*interface, *_demanded(model)]
    names = _Names(set(kept))
    _rename_labels(job.analysis, names)
    _clear_texts(model)
    _rename_functions(model, names)
    _rename_values(model, names)
    selection.rekey(_new_keys(graph), job.shared.aliases)
    old_names = {new: str(old) for (_, old), new in names.new.items()}
    job.anonymized = Anonymized(old_names, tuple(dict.fromkeys([*kept, *_words_of_unknown_operators(job)])))
    return False


def _words_of_unknown_operators(job: Job) -> Iterator[str]:
    """Their kernels may need any of these. A long text is a stored value, and has a verdict of its own."""
    graph = job.context.graph
    stored = {id(holding.stored.proto) for holding in graph.holdings}
    for node in (node for node in graph.nodes if not node.facts.known and not node.link):
        yield node.op
        for name, attribute in node.attributes.items():
            texts = [] if id(attribute) in stored else filter(None, [attribute.s, *attribute.strings])
            words = " ".join(text.decode(errors="backslashreplace") for text in texts)
            yield f"{name}={words}" if words else str(name)


def _new_keys(graph: Graph) -> dict[Stored, str]:
    """The key that each stored value has in the renamed model."""
    attributes = {f"{node.name}.{name}" for holding in graph.holdings for node, name in holding.attribute_of}
    renamed = {id(stored.proto): stored.key for stored, *_ in index(graph.model, attributes).holdings}
    return {stored: renamed[id(stored.proto)] for stored, *_ in graph.holdings}


def _rename_labels(analysis: Analysis, names: _Names) -> None:
    for finding in analysis.findings:
        if finding.verdict.role is Role.LABEL and finding.stored.is_text:
            labels = [label.decode(errors="backslashreplace") for label in finding.stored.read().tolist()]
            finding.stored.assign_text([names(LABEL, label).encode() for label in labels])


def _demanded(model: ModelProto) -> Iterator[str]:
    """An operator such as BeamSearch finds its decoder's inputs and outputs by name."""
    for node in (node for body, _ in bodies(model) for node in body.node):
        facts = facts_of(node.domain, node.op_type)
        if facts.known and facts.kind is Kind.CONTROL:  # If, Loop and Scan go by position.
            continue
        for attribute in node.attribute:
            yield from (info.name for graph in graphs_in(attribute) for info in (*graph.input, *graph.output))


def _clear_texts(model: ModelProto) -> None:
    model.DiscardUnknownFields()
    for field in ("producer_name", "producer_version", "domain", "model_version", "configuration"):
        model.ClearField(field)
    for part in (*(part for _, part in parts(model)), *sparse_indices(bodies(model))):
        for field in ("doc_string", "metadata_props", "quantization_annotation", "device_configurations"):
            if hasattr(part, field):
                part.ClearField(field)


def _rename_functions(model: ModelProto, names: _Names) -> None:
    """One that stands in for a runtime's own operator keeps its name, so that the kernel is still used."""
    own = {(each.domain, each.name) for each in model.functions} - OPERATORS.keys()
    if not own:
        return
    nodes = [node for body, _ in bodies(model) for node in body.node]
    for function in (each for each in model.functions if (each.domain, each.name) in own):
        function.attribute[:] = [names(ATTRIBUTE, name) for name in function.attribute]
        for attribute in function.attribute_proto:
            attribute.name = names(ATTRIBUTE, attribute.name)
        for attribute in (each for each in _attributes_within(function.node) if each.ref_attr_name):
            attribute.ref_attr_name = names(ATTRIBUTE, attribute.ref_attr_name)
        function.name = names(FUNCTION, f"{function.domain}.{function.name}")
        function.domain = DOMAIN
        function.overload = names(OVERLOAD, function.overload)
    for node in (node for node in nodes if (node.domain, node.op_type) in own):
        node.op_type = names(FUNCTION, f"{node.domain}.{node.op_type}")
        node.domain = DOMAIN
        node.overload = names(OVERLOAD, node.overload)
        for attribute in node.attribute:
            attribute.name = names(ATTRIBUTE, attribute.name)
    for imports in _imports(model):
        if not any(entry.domain == DOMAIN for entry in imports):
            imports.add(domain=DOMAIN, version=1)


def _imports(model: ModelProto) -> list[Any]:
    return [model.opset_import, *(function.opset_import for function in model.functions)]


def _attributes_within(nodes: Iterable[NodeProto]) -> Iterator[AttributeProto]:
    for node in nodes:
        for attribute in node.attribute:
            yield attribute
            for graph in graphs_in(attribute):
                yield from _attributes_within(graph.node)


def _rename_values(model: ModelProto, names: _Names) -> None:
    domains = {"", "ai.onnx", *(function.domain for function in model.functions)}
    for body, attributes in bodies(model):
        for node in body.node:
            node.name = names(NODE, node.name)
            for field in (node.input, node.output):
                field[:] = [names(VALUE, name) for name in field]
            domains.add(node.domain)
        _rename_interface(body, names)
        for attribute in (each for each in attributes if each.HasField("tp") or each.type_protos):
            for declared in attribute.type_protos or [attribute.tp]:
                _rename_axes(declared, names)
    for tensor in (*tensors(model), *sparse_indices(bodies(model))):
        tensor.name = names(VALUE, tensor.name)
    for info in model.training_info:
        for binding in (*info.initialization_binding, *info.update_binding):
            binding.key = names(VALUE, binding.key)
            binding.value = names(VALUE, binding.value)
    for imports in _imports(model):
        for entry in [entry for entry in imports if entry.domain not in domains]:
            imports.remove(entry)


def _rename_interface(body: GraphProto | FunctionProto, names: _Names) -> None:
    infos = list(body.value_info)
    if isinstance(body, GraphProto):
        body.name = names(GRAPH, body.name)
        infos += [*body.input, *body.output]
    else:
        for field in (body.input, body.output):
            field[:] = [names(VALUE, name) for name in field]
    for info in infos:
        info.name = names(VALUE, info.name)
        _rename_axes(info.type, names)


def _rename_word(word: re.Match[str], names: _Names) -> str:
    """Runtimes parse a formula, so its functions stay."""
    is_call = word.string.startswith("(", word.end())
    return word[0] if is_call and word[0].lower() in _SIZE_FUNCTIONS else names(AXIS, word[0])


def _rename_axes(declared: TypeProto, names: _Names) -> None:
    if declared.denotation:
        declared.ClearField("denotation")
    kind = declared.WhichOneof("value")
    if not kind:
        return
    inner = getattr(declared, kind)
    dims = inner.shape.dim if hasattr(inner, "shape") else ()
    for dim in dims:
        dim.ClearField("denotation")
        if dim.dim_param:
            dim.dim_param = _WORD.sub(lambda word: _rename_word(word, names), str(dim.dim_param))
    for field in ("elem_type", "value_type"):
        if isinstance(element := getattr(inner, field, None), TypeProto):
            _rename_axes(element, names)
