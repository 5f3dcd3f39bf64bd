"""Redo for a PyTorch checkpoint what the exporter did to its tensors, as far as the file records that."""

import re
from collections.abc import Collection, Container, Mapping
from dataclasses import dataclass, field

import numpy as np

from onnxinit.errors import OnnxInitError, some
from onnxinit.graph.modules import folded_norm, module_path
from onnxinit.graph.nodes import Node
from onnxinit.graph.records import folded_from
from onnxinit.graph.stored import Array, Stored
from onnxinit.init.layers import Layer, find_layers
from onnxinit.ops.facts import Trait
from onnxinit.passes.refit import are_equal, transposed
from onnxinit.storage.weights import Weight
from onnxinit.verdicts.findings import Analysis

COUNTER = "num_batches_tracked"  # Every BatchNorm has one, and no export does.
_VARIANCE = "running_var"
# The dynamo exporter names a value after the call that made it. The transpose inside a Linear has only a number.
_TRANSPOSED = re.compile(r"val_\d+|(t|permute|transpose)(_\d+)?")
_RESHAPED = re.compile(r"(expand|view|reshape|squeeze|unsqueeze)(_\d+)?")
_LITERAL = re.compile(r"val_\d+")
_NUMBERED = re.compile(r"onnx::\w+_\d+|\d+|val_\d+")
_WAY_OUT = "Export the trained module again, or train the module that `to_torch` makes of this file."


def under_own_names(weights: Mapping[str, Weight], known: Collection[str]) -> dict[str, Weight]:
    """Drop the counters, a wrapper's prefix such as `module.`, and the underscores that `to_torch` had to add."""
    named = {name: each for name, each in weights.items() if name in known or name.rpartition(".")[2] != COUNTER}
    if named and not any(name in known for name in named):
        named = _without_prefix(named, known)
    if all(name in known for name in named):
        return named
    unused = {bare(key): key for key in known if key not in named}
    return {name if name in known else unused.pop(bare(name), name): each for name, each in named.items()}


def bare(name: str) -> str:
    """What a tensor's name in the file and its name in the module of `to_torch` have in common."""
    return ".".join(part.rstrip("_") for part in name.split("."))


def _without_prefix(weights: dict[str, Weight], known: Container[str]) -> dict[str, Weight]:
    shorter = weights
    while len({name.partition(".")[0] for name in shorter}) == 1 and all("." in name for name in shorter):
        shorter = {name.partition(".")[2]: each for name, each in shorter.items()}
        if any(name in known for name in shorter):
            return shorter
    return weights


@dataclass
class Export:
    """A checkpoint on its way to the tensors of the file."""

    analysis: Analysis
    weights: dict[str, Weight]  # by the file's names, and by the checkpoint's for those that have no place yet
    known: Container[str]
    redone: list[str] = field(default_factory=list)  # what was done, for the user
    _used: set[str] = field(default_factory=set)

    def redo(self) -> None:
        sources = folded_from(self.analysis.graph.model.proto)
        layers = find_layers(self.analysis)
        for layer in layers:
            self._transpose(layer, sources)
        for layer in layers:
            self._fold_norm(layer)
        for finding in self.analysis.learned:
            self._reshape(finding.stored, sources)
        for name in self._used:
            del self.weights[name]
        self._drop_tied_copies()
        self._require_no_leftover(sources)

    def _spare(self, name: str | None) -> Weight | None:
        """A tensor of the checkpoint that the file has no name for."""
        return self.weights.get(name) if name and name not in self.known else None

    def _take(self, name: str) -> Weight:
        if name not in self.known:
            self._used.add(name)
        return self.weights[name]

    def _transpose(self, layer: Layer, sources: Mapping[str, list[str]]) -> None:
        """A Linear on more than two axes becomes a MatMul, whose weight is transposed and has a number for a name."""
        stored = layer.weights[0].stored
        if stored.key in self.weights or not _reads_transposed(layer):
            return
        if stored.name in sources:
            names = (
                sources[stored.name] if _TRANSPOSED.fullmatch(stored.name) and len(sources[stored.name]) == 1 else []
            )
        else:
            names = _linear_names(layer) if _NUMBERED.fullmatch(stored.name) else []
        for name in names:
            if name in self.weights and self.weights[name].shape == stored.shape[::-1]:
                if stored.name not in sources:
                    _require_plain_linear(name, self.weights[name])
                self.weights[stored.key] = transposed(self._take(name))
                self.redone.append(f"{name} is transposed to {stored.key}")
                return

    def _reshape(self, stored: Stored, sources: Mapping[str, list[str]]) -> None:
        """As a class token is expanded to a batch of 1."""
        names = [name for name in sources.get(stored.name, ()) if not _LITERAL.fullmatch(name)]
        given = self._spare(names[0]) if len(names) == 1 and stored.key not in self.weights else None
        if given and _RESHAPED.fullmatch(stored.name) and np.prod(given.shape) == stored.size:
            self.weights[stored.key] = self._take(names[0])._replace(shape=stored.shape)
            self.redone.append(f"{names[0]} is reshaped to {stored.key}")

    def _fold_norm(self, layer: Layer) -> None:
        norm = folded_norm(layer.node)
        finding = layer.weights[0]
        weight, bias = finding.stored, layer.bias and layer.bias.stored
        if not norm or norm.epsilon is None or not self._spare(f"{norm.path}.{_VARIANCE}"):
            return
        shape, axis = self.analysis.matrix(finding, finding.weight_use) or ((), 0)
        is_given = weight.key in self.weights and self.weights[weight.key].shape == shape
        variance = self.weights[f"{norm.path}.{_VARIANCE}"]
        if not bias or not is_given or len(finding.uses) > 1 or not variance.shape == bias.shape == (shape[axis],):
            return

        def part(name: str, default: float) -> Array:
            return self._take(name).read().astype(np.float64) if name in self.weights else np.array(default)

        gain = part(f"{norm.path}.weight", 1) / np.sqrt(part(f"{norm.path}.{_VARIANCE}", 1) + norm.epsilon)
        own_bias = part(bias.key if bias.key in self.weights else f"{weight.key.removesuffix('weight')}bias", 0)
        shift = (own_bias - part(f"{norm.path}.running_mean", np.nan)) * gain + part(f"{norm.path}.bias", 0)
        scaled = part(weight.key, 0) * gain.reshape(-1, *[1] * (len(shape) - axis - 1))
        self.weights[weight.key] = Weight.of(scaled.astype(weight.dtype))
        self.weights[bias.key] = Weight.of(shift.astype(bias.dtype))
        self.redone.append(f"{norm.path} is folded into {weight.key}")

    def _drop_tied_copies(self) -> None:
        """A state dict lists a tied weight under each of its names, and an export under one."""
        placed = [each for name, each in self.weights.items() if name in self.known and len(each.shape) > 1]
        for name in [name for name in self.weights if name not in self.known]:
            if any(are_equal(self.weights[name], each) for each in placed):
                del self.weights[name]

    def _require_no_leftover(self, sources: Mapping[str, list[str]]) -> None:
        """Name the cause where the exporter is that. Any other name that the model lacks is listed later."""
        spare = {name: each for name, each in self.weights.items() if name not in self.known}
        waiting = [each.stored for each in self.analysis.learned if each.stored.key not in self.weights]
        if norms := [name.rpartition(".")[0] for name in spare if name.endswith(f".{_VARIANCE}")]:
            raise OnnxInitError(
                f"Cannot refit: the exporter has folded the BatchNorm {some(norms)} into a layer. The file lacks "
                f"the record of that, or the bias that it needs. Only an export by dynamo has the record, and "
                f"`reinit --no-scrub` keeps it. {_WAY_OUT}"
            )
        shapes = {stored.shape[::-1] for stored in waiting if len(stored.shape) == 2}
        if names := [name for name, each in spare.items() if each.shape in shapes]:
            raise OnnxInitError(
                f"Cannot refit: the exporter seems to have transposed and renamed {some(names)}, and the file does not "
                f"record to which tensor. {_WAY_OUT}"
            )
        shared = {each.stored.size for each in self.analysis.learned if len(each.readers) > 1}
        if names := [name for name, each in spare.items() if np.prod(each.shape) in shared]:
            raise OnnxInitError(
                f"Cannot refit: the model has no {some(names)}. The exporter seems to have merged layers with equal "
                f"weights, as copies of one layer have before training. {_WAY_OUT}"
            )
        renamed = [stored.key for stored in waiting if stored.name in sources or _NUMBERED.fullmatch(stored.name)]
        if spare and renamed:
            raise OnnxInitError(
                f"Cannot refit: the model has no {some(spare)}. The exporter has folded tensors into {some(renamed)}, "
                f"and the file does not record how. {_WAY_OUT}"
            )


def _require_plain_linear(name: str, weight: Weight) -> None:
    """The legacy exporter folds a factor into the transposed weight, as in StyleGAN's layers, and leaves no trace."""
    if weight.custom_layer:
        raise OnnxInitError(
            f"Cannot refit: {name!r} belongs to the custom layer {weight.custom_layer}, and the file does not record "
            f"what that does to it. If it computes what a Linear does, pass the module's state dict. {_WAY_OUT}"
        )


def _reads_transposed(layer: Layer) -> bool:
    """Whether it multiplies by a stored matrix of inputs by outputs, which is the transpose of a Linear's."""
    finding = layer.weights[0]
    use = finding.weight_use
    is_direct = all(node.has(Trait.COPIES) for node in use.between) and len(layer.weights) == 1
    is_product = layer.node.facts.layout == "matmul" and use.end.slot == 1 and not layer.node.attribute("transB")
    return is_direct and is_product and len(finding.stored.shape) == 2


def _linear_names(layer: Layer) -> list[str]:
    """The legacy exporter keeps the name of the bias, and names the node after its module."""
    bias = _bias_name(layer.bias_node)
    path = module_path(layer.node)
    if bias and bias.endswith("bias"):
        return [f"{bias.removesuffix('bias')}weight"]
    return [f"{path}.weight"] if path else []


def _bias_name(node: Node | None) -> str | None:
    return next((value.name for value in node.inputs[::-1] if value and value.static), None) if node else None
