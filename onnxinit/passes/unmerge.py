"""Give each layer its own copy of a learned tensor that an exporter merged because the values were equal.

In a model that was exported before training, all zero biases of one size are one tensor. Training must tell them apart.
"""

from collections import Counter
from collections.abc import Container, Hashable

from onnxinit.graph import walks
from onnxinit.graph.modules import module_path
from onnxinit.graph.nodes import Node, origin
from onnxinit.graph.stored import Stored
from onnxinit.ops.facts import DRAWN, Kind, Role, Trait
from onnxinit.passes.editor import Editor, retain
from onnxinit.passes.job import Job
from onnxinit.passes.split import copy_tensor, redirect_readers
from onnxinit.passes.state_dict import bare
from onnxinit.verdicts.findings import Finding, separate
from onnxinit.verdicts.uses import ZEROS, Use


def unmerge(job: Job, names: Container[str] | None = None) -> bool:
    """With `names`, only the copies of those names are made. A model always gives its copies the same names."""
    merged = [finding for finding in job.analysis.learned if _may_be_merged(job, finding)]
    if not merged:
        return False
    editor = Editor(job.model)
    layers = Counter(_weight_of(node) for node in job.context.graph.nodes if walks.has_weight(node))
    reused = {weight for weight, count in layers.items() if weight and count > 1}
    for finding in merged:
        for copy in separate(_by_layer(finding, reused))[1:]:
            alias = _alias(copy.uses[0])
            name = alias.proto.output[0] if alias else editor.unused_name(_wanted_name(copy.uses[0]))
            if names is not None and name not in names and bare(name) not in names:
                continue
            copy_tensor(editor, finding.stored, name)
            job.unmerged.add(name)
            if alias:
                retain(alias.scope.proto.node, lambda proto, gone=alias.proto: proto is not gone)  # type: ignore[misc]
            else:
                redirect_readers(editor, copy, name)
    return bool(job.unmerged)


def _may_be_merged(job: Job, finding: Finding) -> bool:
    """Trained values are never equal by chance. One trained number is a fill too, and is shared by design."""
    stored = finding.stored
    if len(finding.uses) < 2 or not stored.is_float or stored.constant() is None:
        return False
    return stored.size > 1 or job.selection.is_random(stored) or any(map(_alias, finding.uses))


def _alias(use: Use) -> Node | None:
    """PyTorch's legacy exporter leaves an Identity under the name of each tensor that it has merged into another."""
    node = use.node
    is_copy = node and node.has(Trait.COPIES) and not node.link and not node.call and not node.scope.parent
    return node if node and is_copy and node.output and not node.output.is_output else None


def _by_layer(finding: Finding, reused: Container[Stored | None]) -> list[Finding]:
    """Group the uses. The first group keeps the tensor.

    A block that runs several times shares its weights too, and so keeps one tensor. So does one module that reads its
    parameter twice, as `x + sin(a * x) ** 2 / a` does. In a file with no modules, its reads must differ in kind.
    """
    groups: dict[Hashable, Finding] = {}
    seen: Counter[Hashable] = Counter()
    for use in sorted(finding.uses, key=lambda use: use.end.node.order if use.end.node else 0):
        node, slot = use.end.node, use.end.slot
        key: Hashable = _alias(use)
        if node and not key:
            weight = _nearest_weight(node)
            way = (weight, node.op, slot, *(each.op for each in use.between))
            seen[way] += 1
            place = use.role if node.facts.kind is Kind.POINTWISE else (node.op, slot)
            key = (weight, place, None if weight in reused else module_path(node) or seen[way])
        groups.setdefault(key, Finding(finding.stored, finding.verdict, [])).uses.append(use)

    def rank(group: Finding) -> tuple[bool, bool]:
        return _alias(group.uses[0]) is not None, _wanted_name(group.uses[0]) != finding.stored.name

    return sorted(groups.values(), key=rank)


def _nearest_weight(node: Node) -> Stored | None:
    earlier = walks.walk([node], lambda later: walks.computing(later.operands()), max_items=walks.MAX_SEARCHED)
    return next((_weight_of(each) for each in earlier if walks.has_weight(each)), None)


def _weight_of(layer: Node) -> Stored | None:
    weights = (origin(value) for slot, value in enumerate(layer.inputs) if layer.facts.role(slot) in DRAWN)
    return next(filter(None, weights), None)


def _wanted_name(use: Use) -> str:
    """The name that it had in PyTorch, as far as the file shows that."""
    node = use.end.node
    if node is None:
        return "output"
    if use.end.slot in node.facts.statistics:
        kind = "running_var" if use.role is Role.VARIANCE else "running_mean"
    else:
        kind = "bias" if use.role in ZEROS else "weight"
    return f"{module_path(node) or node.name}.{kind}"
