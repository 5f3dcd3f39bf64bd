"""A model with one set of inputs, which is what a check is given."""

import zipfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto, TensorShapeProto, ValueInfoProto
from onnx.parser import parse_model

from onnxinit.graph.index import in_order
from onnxinit.graph.stored import Array
from onnxinit.ops.facts import Trait
from onnxinit.ops.table import facts_of
from onnxinit.runtime.inputs.maker import Arrays
from onnxinit.runtime.inputs.user import UserInputs
from onnxinit.storage.model import Model
from onnxinit.storage.tensors import bodies, graphs_in
from onnxinit.storage.write import write

MODEL_FILE = "model.onnx"
DATA_FILE_NAME = f"{MODEL_FILE}.data"
INPUTS_FILE = "inputs.npz"
_IDENTITY = """<ir_version: 8, opset_import: ["": 13]> g (float[1,4] x) => (float[1,4] y) { y = Identity(x) }"""

Body = GraphProto | FunctionProto


@dataclass(frozen=True, eq=False)
class Case:
    """An edit makes a new one. Its model has no path, since no file holds it."""

    model: Model
    inputs: Arrays
    private: frozenset[str]  # the inputs whose values came from the user's data or from trained weights

    @property
    def graph(self) -> GraphProto:
        return self.model.proto.graph

    @property
    def nodes(self) -> int:
        """At any depth."""
        return sum(not has(node, Trait.HOLDS) for body in bodies_of(self.model.proto) for node in body.node)

    def copy(self) -> Case:
        return replace(self, model=self.model.copy(), inputs=dict(self.inputs))

    def save(self, folder: Path) -> None:
        write(self.model, folder / MODEL_FILE, lambda origin: DATA_FILE_NAME, external=False, progress=None)
        save_inputs(self.inputs, folder)


def trivial_case() -> Case:
    """One that any tool should pass."""
    return Case(Model(parse_model(_IDENTITY)), {"x": np.ones((1, 4), np.float32)}, frozenset())


def as_given(inputs: Arrays) -> UserInputs:
    """Its arrays, as if the user had given them."""
    arrays = {name: value for name, value in inputs.items() if isinstance(value, np.ndarray)}
    return UserInputs(arrays, {name: value.shape for name, value in arrays.items()})


def save_inputs(inputs: Arrays, folder: Path) -> None:
    """A sequence is left out, since an .npz file holds only arrays."""
    arrays = {name: _as_saved(value) for name, value in inputs.items() if isinstance(value, np.ndarray)}
    # np.savez would take an input named `file` for its own argument.
    with zipfile.ZipFile(folder / INPUTS_FILE, "w") as archive:
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.save(member, array)


def _as_saved(array: Array) -> Array:
    """Strings need no pickle this way, and float32 holds each type that NumPy lacks."""
    if array.dtype.kind == "O":
        return array.astype(str)
    return array if array.dtype.isbuiltin == 1 or array.dtype.kind == "U" else array.astype(np.float32)


def bodies_of(proto: ModelProto) -> list[Body]:
    """The main graph comes first."""
    return [body for body, _ in bodies(proto)]


def declared_axes(proto: ModelProto) -> list[TensorShapeProto.Dimension]:
    graphs = [body for body in bodies_of(proto) if isinstance(body, GraphProto)]
    declared = (info for graph in graphs for info in (*graph.input, *graph.output, *graph.value_info))
    return [dim for info in declared for dim in info.type.tensor_type.shape.dim]


def spell_out_names(proto: ModelProto) -> None:
    """Protobuf reads a name that is not UTF-8, and refuses to write it. Such a value gets its name in the index."""
    for body in bodies_of(proto):
        lists = [names for node in body.node for names in (node.input, node.output)]
        named: list[TensorProto | ValueInfoProto] = list(body.value_info)
        if isinstance(body, GraphProto):
            named += [*body.input, *body.output, *body.initializer]
        else:
            lists += [body.input, body.output]
        for names in lists:
            names[:] = list(map(str, names))
        for each in named:
            each.name = str(each.name)


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [graph for attribute in node.attribute for graph in graphs_in(attribute)]


def has(node: NodeProto, trait: Trait) -> bool:
    return trait in facts_of(node.domain, node.op_type).traits


def working_nodes(body: Body) -> list[int]:
    """The positions of its nodes, each after those that it reads. A Constant goes with its readers, like a weight."""
    return [position for position in in_order(body.node) if not has(body.node[position], Trait.HOLDS)]
