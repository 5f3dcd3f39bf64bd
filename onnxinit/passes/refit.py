"""Take a model's learned values out by name, and put such values back in."""

from collections.abc import Container, Iterable, Mapping

import numpy as np
from onnx import TensorProto

from onnxinit.errors import OnnxInitError, some
from onnxinit.graph.nodes import Graph
from onnxinit.graph.stored import PLAIN_ATTRIBUTES, Stored, is_float
from onnxinit.init.selection import Selection
from onnxinit.storage.checksums import tensor_checksum
from onnxinit.storage.payloads import whole
from onnxinit.storage.tensors import bits_of, dtype_of, name_of
from onnxinit.storage.weights import Weight
from onnxinit.verdicts.findings import Finding

NAMES_LISTED = 10  # enough to show how a checkpoint names its tensors


def weights_of(selection: Selection, findings: Iterable[Finding]) -> dict[str, Weight]:
    """These readers still return the old values after the tensors are replaced."""
    weights = {}
    for stored in (finding.stored for finding in findings):
        if stored.payload:
            weight = Weight(stored.data_type, stored.shape, stored.payload)
        else:
            weight = Weight.of(stored.read().reshape(stored.shape))
        weights[stored.key] = weight._replace(is_random=selection.is_random(stored))
    return weights


class _Transposed:
    """A matrix, which is read whole to transpose it."""

    def __init__(self, weight: Weight) -> None:
        self.weight = weight
        self.nbytes = weight.payload.nbytes
        self.chunk_bytes = self.nbytes

    def chunk(self, index: int) -> bytes:
        return self.weight.read().T.tobytes()


def transposed(weight: Weight) -> Weight:
    return weight._replace(shape=weight.shape[::-1], payload=_Transposed(weight))


def are_equal(first: Weight, second: Weight) -> bool:
    return first.shape == second.shape and whole(first.payload) == whole(second.payload)


def tied_weights(selection: Selection, weights: Mapping[str, Weight]) -> dict[str, Weight]:
    """A checkpoint holds a tied weight once. Return it for each copy in the model that is not given itself."""
    learned = [finding.stored for finding in selection.chosen_in_order() if finding.stored.size > 1]
    given = {selection.identities.of(stored).table: stored for stored in learned if stored.key in weights}
    found = {}
    for stored in (each for each in learned if each.key not in weights):
        identity = selection.identities.of(stored)
        if not (other := given.get(identity.table)):
            continue
        weight = weights[other.key]
        if identity.transposed != selection.identities.of(other).transposed and stored.bits >= 8:
            weight = transposed(weight)
        if _fits(weight._replace(shape=stored.shape), stored) and other.size == stored.size:
            found[stored.key] = weight._replace(shape=stored.shape)
    return found


def is_unchanged(stored: Stored, weight: Weight) -> bool:
    """Whether it is given the very values that it has."""
    return not stored.absent and tensor_checksum(weight.data_type, weight.payload) == stored.checksum()


class _Cast:
    """Floats of another width."""

    def __init__(self, name: str, weight: Weight, dtype: np.dtype[np.generic]) -> None:
        self.name = name
        self.payload = weight.payload
        self.given = dtype_of(weight.data_type)
        self.dtype = dtype
        self.nbytes = self.payload.nbytes // self.given.itemsize * dtype.itemsize
        self.chunk_bytes = self.payload.chunk_bytes // self.given.itemsize * dtype.itemsize

    def chunk(self, index: int) -> bytes:
        values = np.frombuffer(self.payload.chunk(index), self.given)
        with np.errstate(over="ignore"):
            cast = values.astype(self.dtype)
        if np.isfinite(cast).sum() != np.isfinite(values).sum():
            raise OnnxInitError(f"{self.name!r} has values too large for {self.dtype.name}. Refit a wider model.")
        return cast.tobytes()


def find_targets(graph: Graph, weights: Mapping[str, Weight]) -> dict[str, Stored]:
    """Return the model's tensor for each weight, or raise an error that lists all that do not fit."""
    known = {stored.key: stored for stored, *_ in graph.holdings}
    if not known.keys() >= weights.keys():
        known = _neutral_attributes(graph, weights) | known
    lacking = [name for name in weights if name not in known]
    misfits = [
        _describe_misfit(name, weight, stored)
        for name, weight in weights.items()
        if (stored := known.get(name)) and not _fits(weight, stored)
    ]
    problems = misfits[:NAMES_LISTED]
    if lacking:
        problems.insert(0, f"the model has no {some(lacking, NAMES_LISTED)}")
    if len(misfits) > NAMES_LISTED:
        problems.append(f"{len(misfits) - NAMES_LISTED} more do not fit")
    if problems:
        raise OnnxInitError(f"Cannot refit: {'; '.join(problems)}. `onnxinit inspect` lists its names and shapes.")
    return {name: known[name] for name in weights}


def _neutral_attributes(graph: Graph, keys: Container[str]) -> dict[str, Stored]:
    """An attribute that holds a plain number is not in the index, though it may be given a learned one."""
    found: dict[str, Stored] = {}
    for node in graph.nodes:
        for name, attribute in node.attributes.items():
            key = f"{node.name}.{name}"
            if key in keys and attribute.type in PLAIN_ATTRIBUTES:
                found.setdefault(key, Stored(graph.model, key, attribute))
    return found


def put_back(stored: Stored, weight: Weight) -> None:
    if stored.is_text:
        stored.assign_text(list(TensorProto.FromString(whole(weight.payload)).string_data))
    elif stored.size and weight.data_type == stored.data_type:
        stored.assign(weight.payload)
    elif stored.size:
        stored.assign(_Cast(stored.key, weight, stored.dtype))


def _fits(weight: Weight, stored: Stored) -> bool:
    """Floats under 16 bits are quantized values, which mean nothing without their scale."""
    are_real = all(is_float(each) and bits_of(each) >= 16 for each in (weight.data_type, stored.data_type))
    return weight.shape == stored.shape and (weight.data_type == stored.data_type or are_real)


def _describe_misfit(name: str, weight: Weight, stored: Stored) -> str:
    text = (
        f"{name!r} is {_spelled(weight.data_type, weight.shape)} and must be {_spelled(stored.data_type, stored.shape)}"
    )
    return f"{text}, its transpose" if weight.shape != stored.shape == weight.shape[::-1] else text


def _spelled(data_type: int, shape: tuple[int, ...]) -> str:
    return f"{name_of(data_type)}{list(shape)}"
