"""Carry the names of a model's data files through `strip`, since loaders look for them by name."""

from collections.abc import Callable, Iterator

from onnx import TensorProto

from onnxinit.graph.nodes import Graph
from onnxinit.passes.job import Job
from onnxinit.storage.model import ORIGIN, notes


def list_data_files(graph: Graph, rename: Callable[[str], str]) -> dict[str, list[str]]:
    """The keys of each file's tensors. The first file's are left out, as it takes all that no other does."""
    files: dict[str, list[str]] = {}
    for key, tensor in _tensors(graph):
        if origin := notes(tensor).get(ORIGIN):
            files.setdefault(rename(origin), []).append(key)
    if files:
        files[next(iter(files))] = []
    return files


def restore_data_file_names(job: Job) -> bool:
    """Note on each tensor of a stripped model the file that it came from."""
    files: dict[str, list[str]] = job.history.stripped.get("data_files", {})
    if not files:
        return False
    first = next(iter(files))
    origins = {key: name for name, keys in files.items() for key in keys}
    for key, tensor in _tensors(job.context.graph):
        own = notes(tensor)
        if own and ORIGIN not in own:
            tensor.external_data.add(key=ORIGIN, value=origins.get(key, first))
    return False


def _tensors(graph: Graph) -> Iterator[tuple[str, TensorProto]]:
    return ((stored.key, stored.proto) for stored, *_ in graph.holdings if isinstance(stored.proto, TensorProto))
