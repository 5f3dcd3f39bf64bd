"""What the files of one model have in common while they are handled one by one. A lone file is a family of one."""

import os
from collections.abc import Container
from dataclasses import dataclass, field
from pathlib import Path

from onnxinit.draw.values import Draw
from onnxinit.errors import OnnxInitError
from onnxinit.graph.index import index
from onnxinit.graph.nodes import Graph
from onnxinit.rewrite.choice import Choice
from onnxinit.rewrite.prepare import Prepared, prepare
from onnxinit.runtime.given import Given, Inputs, InputShapes, given
from onnxinit.storage import recipe
from onnxinit.storage.load import ModelLike, load
from onnxinit.storage.model import Model
from onnxinit.structure.ties import Tie, Ties


@dataclass
class Family:
    ties: dict[str, dict[str, Tie]] = field(default_factory=dict)  # of each file, by its name
    turned: set[str] = field(default_factory=set)
    draws: dict[str, Draw] = field(default_factory=dict)  # of the files so far, by identity
    aliases: dict[str, str] = field(default_factory=dict)  # the anonymous identity for each real one
    input_names: set[str] = field(default_factory=set)
    other_files: list[Path] = field(default_factory=list)  # in its folder: neither models nor their data
    choice: Choice | None = None
    is_changed: bool = False

    def meet(self, files: dict[str, Path], without_data: bool) -> None:
        """Find what these files share."""
        known = Ties()
        for name, path in files.items():
            graph = index(load(path, without_data))
            found = ((stored.key, known.add(f"{name}:{stored.key}", stored)) for stored, *_ in graph.holdings)
            self.ties[name] = {key: tie for key, tie in found if tie}
            recorded = (recipe.recall(graph.model.proto, recipe.STRIP) or {}).get("ties", {})
            self.turned.update(table for table, turns in (*self.ties[name].values(), *recorded.values()) if turns)
            self.input_names.update(feed.name for feed in graph.feeds)

    def require_patterns(self) -> None:
        """Each must match in one of the files."""
        if self.choice:
            self.choice.require_used()

    def require_change(self) -> None:
        if not self.is_changed:
            raise OnnxInitError("Nothing to change: no learned tensor is chosen. See `onnxinit inspect`.")


@dataclass
class Member(os.PathLike[str]):
    """One file of a family. It is a path, so that the public functions take it as they take any other."""

    path: ModelLike
    name: str = ""  # within the family, unless it is alone
    family: Family = field(default_factory=Family)

    def __fspath__(self) -> str:
        assert isinstance(self.path, str | os.PathLike)
        return os.fspath(self.path)

    @classmethod
    def of(cls, model: ModelLike, choice: Choice | None = None) -> "Member":
        member = model if isinstance(model, Member) else cls(model)
        member.family.choice = member.family.choice or choice
        return member

    @property
    def choice(self) -> Choice:
        return self.family.choice or Choice()

    def prepare(self, model: Model, new: Container[str] = (), must_change: bool = True) -> Prepared:
        prepared = prepare(model, self.choice, new)
        if self.name in self.family.ties:
            prepared.join(f"{self.name}:", self.family.ties[self.name], self.family.turned)
        self.family.is_changed |= bool(prepared.chosen)
        if not self.name:
            self.family.require_patterns()
        if must_change:
            prepared.require_possible()
            if not self.name:
                self.family.require_change()
        return prepared

    def given(self, graph: Graph, inputs: Inputs | None, input_shapes: InputShapes | None) -> Given:
        return given(graph, inputs, input_shapes, self.family.input_names - {feed.name for feed in graph.feeds})
