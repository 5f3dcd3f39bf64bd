"""Carry the names of a model's data files through `strip`, since loaders look for them by name."""

from collections.abc import Callable, Iterator, Mapping

from onnx import TensorProto

from onnxinit.graph.nodes import Graph
from onnxinit.storage.model import ORIGIN, notes


def list_data_files(graph: Graph, rename: Callable[[str], str]) -> dict[str, list[str]]:
    """The keys of each file's tensors. The first file's are left out, as it takes all that no other does."""
    files: dict[str, list[str]] = {}
    for key, tensor in _tensors(graph):
        if origin := notes(tensor).get(ORIGIN):
            files.setdefault(rename(origin), []).append(key)
    return {name: keys if position else [] for position, (name, keys) in enumerate(files.items())}


def note_data_files(graph: Graph, files: Mapping[str, list[str]]) -> None:
    origins = {key: name for name, keys in files.items() for key in keys}
    for key, tensor in _tensors(graph) if files else ():
        if (own := notes(tensor)) and ORIGIN not in own:
            tensor.external_data.add(key=ORIGIN, value=origins.get(key, next(iter(files))))


def _tensors(graph: Graph) -> Iterator[tuple[str, TensorProto]]:
    return ((stored.key, stored.proto) for stored, *_ in graph.holdings if isinstance(stored.proto, TensorProto))
