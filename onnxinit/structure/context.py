"""One model and the analyses of its graph. Each is made when first asked for, and only once."""

from collections.abc import Container
from functools import cached_property

from onnxinit.compare.terms import Terms
from onnxinit.graph.index import index
from onnxinit.graph.nodes import Graph, Value
from onnxinit.graph.shapes import Shapes
from onnxinit.storage.model import Model
from onnxinit.structure.channels import Channels, find_channels
from onnxinit.structure.output_terms import find_output_terms
from onnxinit.structure.quantization import Quantization


class Context:
    """It stays true when tensors get other values. After an edit of the graph, make a new one."""

    def __init__(self, model: Model, listed: Container[str] = ()) -> None:
        """`listed` is as for `index`."""
        self.model = model
        self._listed = listed

    @cached_property
    def graph(self) -> Graph:
        return index(self.model, self._listed)

    @cached_property
    def shapes(self) -> Shapes:
        return Shapes(self.graph)

    @cached_property
    def data_types(self) -> dict[Value, int]:
        return self.shapes.data_types()

    @cached_property
    def quantization(self) -> Quantization:
        return Quantization(self.graph)

    @cached_property
    def channels(self) -> dict[Value, Channels]:
        return find_channels(self.graph, self.shapes)

    @cached_property
    def output_terms(self) -> dict[str, Terms]:
        return find_output_terms(self.graph)
