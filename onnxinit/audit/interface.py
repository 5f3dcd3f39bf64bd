"""How a model's inputs and outputs differ from its source's."""

from collections.abc import Iterator

from onnxinit.graph.nodes import Graph, Value
from onnxinit.graph.shapes import dtype


def interface_changes(new: Graph, old: Graph) -> Iterator[str]:
    yield from _changes("input", new.inputs, old.inputs)
    yield from _changes("output", new.main.outputs, old.main.outputs)


def _changes(kind: str, new: list[Value], old: list[Value]) -> Iterator[str]:
    now = {value.name: _declared_type(value) for value in new}
    before = {value.name: _declared_type(value) for value in old}
    yield from (f"{kind} {name!r} is gone" for name in before if name not in now)
    for name, declared in now.items():
        if name not in before:
            yield f"{kind} {name!r} is new"
        elif declared != before[name]:
            yield f"{kind} {name!r} was {before[name]} and is {declared}"
    if now.keys() == before.keys() and list(now) != list(before):
        yield f"the {kind}s are in another order"


def _declared_type(value: Value) -> str:
    element = dtype(value)
    if value.declared is None or element is None:
        return " ".join(str(value.declared).split())
    dims = value.declared.tensor_type.shape.dim
    sizes = [str(dim.dim_value if dim.HasField("dim_value") else dim.dim_param or "?") for dim in dims]
    return f"{element.name}[{','.join(sizes)}]"
