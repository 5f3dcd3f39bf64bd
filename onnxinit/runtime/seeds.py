"""Give a graph's own random operators the same stream in a model and in its conversions.

ONNX Runtime seeds such a node by its index, which one inserted Cast changes.
"""

from dataclasses import replace
from functools import cache

from onnx import ModelProto, NodeProto, defs, helper

from onnxinit.storage.model import Model
from onnxinit.storage.tensors import bodies


def random_nodes(proto: ModelProto) -> list[NodeProto]:
    return [node for body, _ in bodies(proto) for node in body.node if is_random(node)]


def is_random(node: NodeProto) -> bool:
    return _is_random(node.domain, node.op_type)


@cache
def _is_random(domain: str, op_type: str) -> bool:
    """Those have a float seed. Dropout's is an integer, and does nothing outside training."""
    if not isinstance(domain, str) or not isinstance(op_type, str) or not defs.has(op_type, domain):
        return False
    seed = defs.get_schema(op_type, domain).attributes.get("seed")
    return seed is not None and seed.type == defs.OpSchema.AttrType.FLOAT


def with_seeds(model: Model) -> Model:
    """Return a copy in which the random nodes without a seed have 1, 2, 3 and so on, if there are any."""
    if all(map(_has_seed, random_nodes(model.proto))):
        return model
    copy = replace(model.copy(), path=None)
    for number, node in enumerate(random_nodes(copy.proto), 1):
        if not _has_seed(node):
            node.attribute.append(helper.make_attribute("seed", float(number)))
    return copy


def _has_seed(node: NodeProto) -> bool:
    return any(attribute.name == "seed" for attribute in node.attribute)
