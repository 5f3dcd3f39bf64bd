"""What the files of one model have in common while they are handled one by one. A lone file is a family of one."""

import os
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from onnxinit.draw.values import Draw
from onnxinit.errors import OnnxInitError
from onnxinit.graph.index import index
from onnxinit.graph.nodes import Graph
from onnxinit.init.choice import Choice
from onnxinit.init.prepare import Prepared, prepare
from onnxinit.init.selection import Shared, TiedChoice
from onnxinit.results import Survivor
from onnxinit.runtime.inputs.user import Inputs, InputShapes, UserInputs, given
from onnxinit.storage import recipe
from onnxinit.storage.load import ModelLike, load
from onnxinit.storage.model import Model
from onnxinit.structure.ties import Tie, Ties

if TYPE_CHECKING:  # A lone file should not pay for importing it.
    from onnxinit.storage.folder_output import FolderOutput


@dataclass
class Family:
    files: dict[str, Path] = field(default_factory=dict)  # by their names in the output
    ties: dict[str, dict[str, Tie]] = field(default_factory=dict)  # of each file, by its name
    transposed: set[str] = field(default_factory=set)
    draws: dict[str, Draw] = field(default_factory=dict)  # of the files so far, by identity
    aliases: dict[str, str] = field(default_factory=dict)  # the anonymous identity for each real one
    input_names: set[str] = field(default_factory=set)
    output: "FolderOutput | None" = None
    choice: Choice | None = None
    is_changed: bool = False
    without_data: bool = False

    def meet(self) -> None:
        """Find what the files share."""
        known = Ties()
        for name, path in self.files.items():
            graph = index(load(path, self.without_data))
            found = ((stored.key, known.add(f"{name}:{stored.key}", stored)) for stored, *_ in graph.holdings)
            self.ties[name] = {key: tie for key, tie in found if tie}
            recorded = (recipe.recall(graph.model.proto, recipe.STRIP) or {}).get("ties", {})
            self.transposed.update(table for table, turns in (*self.ties[name].values(), *recorded.values()) if turns)
            self.input_names.update(feed.name for feed in graph.inputs)

    def shared(self, name: str) -> Shared | None:
        return Shared(f"{name}:", self.ties[name], self.transposed, self._tied_choice) if self.ties else None

    @cached_property
    def _tied_choice(self) -> TiedChoice:
        """A pattern may match a shared weight in one file alone, so all are matched before the first is written."""
        found = TiedChoice()
        if self.choice and not self.choice.is_everything:
            for name, path in self.files.items():
                shared = Shared(f"{name}:", self.ties[name], self.transposed, found)
                prepare(load(path, self.without_data), self.choice, split=False, shared=shared)
        return found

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
    survivors: tuple[Survivor, ...] | None = None  # of its source, in any file of its folder, if that was searched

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

    @property
    def name_data(self) -> Callable[[str], str] | None:
        return partial(self.family.output.name_data_file, self.name) if self.family.output else None

    def prepare(self, model: Model, new: Container[str] = (), must_change: bool = True) -> Prepared:
        prepared = prepare(model, self.choice, new, shared=self.family.shared(self.name))
        self.family.is_changed |= bool(prepared.chosen)
        if not self.name:
            self.family.require_patterns()
        if must_change:
            prepared.require_possible()
            if not self.name:
                self.family.require_change()
        return prepared

    def given(self, graph: Graph, inputs: Inputs | None, input_shapes: InputShapes | None) -> UserInputs:
        return given(graph, inputs, input_shapes, self.family.input_names - {feed.name for feed in graph.inputs})
