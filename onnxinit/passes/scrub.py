"""Remove what an exporter wrote about its author's machine and source code."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import repeat
from typing import Any

from onnx import GraphProto, ModelProto

from onnxinit.passes.job import Job
from onnxinit.results.rewrites import Scrubbed
from onnxinit.storage.tensors import bodies, tensors

_TRACE_KEYS = re.compile(r"stack_?trace|traceback|fx_node|call_?stack", re.IGNORECASE)
_PRIVATE = re.compile(
    r"""(?:^|[\s"'(=\[,:]|file://)(?:~?/[^\s/"']+/[^\s/"']+|[A-Za-z]:[\\/]\w|\\\\\w)"""  # an absolute path
    r"""|File "[^"]+", line \d|\.py(?:\(\d+\)|:\d+)"""  # a frame of a stack trace
)
_FRACTION = r"-?\d*\.\d+(?:[eE][-+]?\d+)?|-?\d+[eE]-\d+"
_WHOLE = r"-?\d+(?:\.0*)?"
_BETWEEN = r"[\s,;|\[\]()]+"
# Three fractions in a row, as the means of an image are, or more numbers of any kind than a shape has.
_NUMBER_LIST = re.compile(
    rf"(?<![\w.])(?:(?:(?:{_FRACTION}){_BETWEEN}){{2}}(?:{_FRACTION})|(?:(?:{_FRACTION}|{_WHOLE}){_BETWEEN}){{8}}-?\d)"
)


def scrub_metadata(job: Job) -> bool:
    job.scrubbed = scrub(job.model.proto, removes=job.options.file.scrub)
    return False


def scrub(model: ModelProto, removes: bool = True) -> Scrubbed:
    """Without `removes`, only say what the model holds."""
    removed = 0
    remaining: list[tuple[str, str | bytes]] = []  # each text with its place
    for kind, part in parts(model):
        if text := part.doc_string:
            if removes and _is_private(text):
                part.ClearField("doc_string")
                removed += 1
            else:
                remaining.append((f"{kind} doc_string", text))
        if kind == "attribute" or not part.metadata_props:
            continue
        entries = part.metadata_props
        for position in reversed(range(len(entries))):
            key = str(entries[position].key)
            if key.startswith("onnxinit"):
                continue
            if removes and (_TRACE_KEYS.search(key) or _is_private(entries[position].value)):
                del entries[position]
                removed += 1
            else:
                remaining.append((f"{kind} metadata {key}", entries[position].value))
    if removes and _is_private(model.graph.name):
        model.graph.name = re.split(r"[\\/]", str(model.graph.name))[-1] or "graph"
        removed += 1
    return _summary(model, removed, remaining)


def _summary(model: ModelProto, removed: int, remaining: list[tuple[str, str | bytes]]) -> Scrubbed:
    listed = [f"{name} {getattr(model, name)}" for name in ("producer_name", "domain") if getattr(model, name)]
    for place, count in sorted(Counter(place for place, _ in remaining).items()):
        listed.append(place if count == 1 else f"{place} ({count} times)")
    number_lists = {place for place, text in set(remaining) if _NUMBER_LIST.search(str(text))}
    return Scrubbed(removed, tuple(listed), tuple(sorted(number_lists)))


def _is_private(text: str | bytes) -> bool:
    """Protobuf returns bytes for a string that is not UTF-8."""
    return bool(text) and bool(_PRIVATE.search(text if isinstance(text, str) else text.decode("latin-1")))


def parts(model: ModelProto) -> Iterator[tuple[str, Any]]:
    """Yield every message that can hold a text, with its kind."""
    yield "model", model
    walked = list(bodies(model))
    yield from zip(repeat("tensor"), tensors(walked))
    for body, attributes in walked:
        is_graph = isinstance(body, GraphProto)
        yield "graph" if is_graph else "function", body
        yield from zip(repeat("node"), body.node)
        yield from zip(repeat("attribute"), attributes)
        yield from zip(repeat("value"), body.value_info)
        if is_graph:
            yield from zip(repeat("value"), (*body.input, *body.output))
