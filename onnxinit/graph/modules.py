"""What PyTorch's exporters record of the module that each node came from."""

import re
from typing import NamedTuple

from onnxinit.graph.nodes import Node

_SCOPES = "pkg.torch.onnx.name_scopes"  # the dynamo exporter's list of modules, from the model inwards, then the call
_CALL = "pkg.torch.onnx.fx_node"  # `reinit` removes it with the author's source lines
_REWRITES = "pkg.onnxscript.rewriter.rule_name"
_EPSILON = re.compile(r"batch_norm.*args = \(.*, (\d[\d.]*(?:e-?\d+)?)\), kwargs")


class FoldedNorm(NamedTuple):
    path: str | None
    epsilon: float | None


def module_path(node: Node) -> str | None:
    """The name that a state dict gives the node's module, such as `layer1.0.conv2`."""
    if scopes := _metadata(node, _SCOPES):
        modules = re.findall("'([^']*)'", scopes)[1:-1]
        return modules[-1] if modules else None
    name = str(node.proto.name)
    if not name.startswith("/"):
        return None
    # The legacy exporter writes /layer1/layer1.0/conv2/Conv: a numbered module repeats the name of its container.
    parts: list[str] = []
    for part in name.split("/")[1:-1]:
        if parts and part.startswith(f"{parts[-1]}."):
            parts.pop()
        parts.append(part)
    return ".".join(parts) or None


def folded_norm(layer: Node) -> FoldedNorm | None:
    """The dynamo exporter gives a layer the records of the BatchNorm that it has folded into it."""
    if "FuseBatchNorm" not in _metadata(layer, _REWRITES):
        return None
    epsilon = _EPSILON.search(_metadata(layer, _CALL))
    return FoldedNorm(module_path(layer), float(epsilon[1]) if epsilon else None)


def _metadata(node: Node, key: str) -> str:
    return next((str(entry.value) for entry in node.proto.metadata_props if entry.key == key), "")
