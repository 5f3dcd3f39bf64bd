"""Give readers that disagree about a tensor a copy each, as when an exporter merged a zero bias with a constant."""

from itertools import pairwise

from onnx import AttributeProto, NodeProto, numpy_helper

from onnxinit.graph.nodes import Node
from onnxinit.graph.stored import Stored
from onnxinit.passes.editor import Editor
from onnxinit.passes.job import Job
from onnxinit.verdicts.findings import Finding


def split_shared_tensors(job: Job) -> bool:
    changing = {finding.stored for finding in job.selection.chosen}
    needing_a_copy = [each for each in job.analysis.findings if each.copy_at and each.stored in changing]
    if not needing_a_copy:
        return False
    editor = Editor(job.model)
    for finding in needing_a_copy:
        name = editor.unused_name(f"{finding.stored.name}_{finding.verdict.role}")
        copy_tensor(editor, finding.stored, name)
        redirect_readers(editor, finding, name)
        job.copied_from[name] = finding.stored.name
    return True


def copy_tensor(editor: Editor, stored: Stored, name: str) -> None:
    tensor = editor.add_initializer(name, stored.data_type, stored.shape)
    if isinstance(stored.proto, AttributeProto):
        tensor.CopyFrom(numpy_helper.from_array(stored.read().reshape(stored.shape)))
    else:
        tensor.CopyFrom(stored.proto)
    tensor.name = name


def redirect_readers(editor: Editor, finding: Finding, copy_name: str) -> None:
    """They also get copies of any nodes on the way that they share with others."""
    copies: dict[tuple[Node, int, str], NodeProto] = {}  # by the node, its input, and what that now is
    for path in finding.copy_at:
        name = copy_name
        for hop, following in pairwise(path):
            assert hop.node and following.node
            key = (hop.node, hop.slot, name)
            if key not in copies:
                copies[key] = _copy_node(editor, hop.node, hop.slot, name)
            output = hop.node.outputs.index(following.node.inputs[following.slot])
            name = copies[key].output[output]
        reader = path[-1].node
        assert reader
        slot = path[-1].slot if reader.slot is None else reader.slot
        reader.proto.input[slot] = name


def _copy_node(editor: Editor, node: Node, slot: int, new_input: str) -> NodeProto:
    """Put a copy of the node right after it, with one input changed."""
    copy = NodeProto()
    copy.CopyFrom(node.proto)
    copy.input[slot] = new_input
    copy.output[:] = [editor.unused_name(name) if name else "" for name in copy.output]
    if copy.name:
        copy.name = next(filter(None, copy.output))
    editor.insert_after(node, copy)
    return copy
