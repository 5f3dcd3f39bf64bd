"""What the files of one model have in common while they are handled one by one. A lone file is a family of one."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from onnxinit.draw.values import Draw
from onnxinit.errors import OnnxInitError
from onnxinit.graph.index import index
from onnxinit.init.choice import Choice
from onnxinit.init.matching import TiedChoice
from onnxinit.init.selection import Selection, Shared
from onnxinit.options import Options
from onnxinit.passes.job import Job
from onnxinit.passes.order import COMPLETING
from onnxinit.runtime.devices import Device
from onnxinit.storage import recipe
from onnxinit.storage.load import ModelLike, load
from onnxinit.storage.model import Model
from onnxinit.structure.ties import Tie, Ties

if TYPE_CHECKING:  # A lone file should not pay for importing these.
    from onnxinit.init.plan import Plan
    from onnxinit.storage.folder_output import FolderOutput


class Family:
    def __init__(self, options: Options, files: dict[str, Path], output: FolderOutput | None = None) -> None:
        """`files` go by their names in the output."""
        self.options = options
        self.files = files
        self.output = output
        self.choice = Choice(options.choice)
        self.draws: dict[str, Draw] = {}  # of the files so far, by identity
        self.input_names: set[str] = set()
        self.is_changed = False
        self._ties: dict[str, dict[str, Tie]] = {}  # of each file, by its name
        self._transposed: set[str] = set()
        self._aliases: dict[str, str] = {}
        self._tied_choice = TiedChoice()
        if len(files) > 1:
            self._find_ties()
            self._match_tied_weights()

    def members(self) -> list[Member]:
        return [Member(path, self, name) for name, path in self.files.items()]

    def load(self, model: ModelLike) -> Model:
        return load(model, self.options.choice.without_data)

    def shared_by(self, name: str) -> Shared:
        if len(self.files) < 2:
            return Shared()
        return Shared(
            f"{name}:", self._ties[name], self._transposed, self._tied_choice, self._aliases, self.input_names
        )

    def _find_ties(self) -> None:
        known = Ties()
        for name, path in self.files.items():
            graph = index(self.load(path))
            ties = {}
            for stored, *_ in graph.holdings:
                if tie := known.add(f"{name}:{stored.key}", stored):
                    ties[stored.key] = tie
            self._ties[name] = ties
            recorded = (recipe.recall(graph.model.proto, recipe.STRIP) or {}).get("ties", {})
            for identity, is_transposed in (*ties.values(), *recorded.values()):
                if is_transposed:
                    self._transposed.add(identity)
            self.input_names.update(value.name for value in graph.inputs)

    def _match_tied_weights(self) -> None:
        """A pattern may match a shared weight in one file alone, so all are matched before the first is written."""
        if not self.choice.is_everything:
            for name, path in self.files.items():
                select_as_it_is(self.load(path), self.choice, self.shared_by(name))

    def require_change(self) -> None:
        if not self.is_changed:
            raise OnnxInitError("Nothing to change: no learned tensor is chosen. See `onnxinit inspect`.")


@dataclass
class Member:
    """One file of a family."""

    model: ModelLike
    family: Family
    name: str = ""  # within the family, unless it is alone

    @classmethod
    def alone(cls, model: ModelLike, options: Options) -> Member:
        return cls(model, Family(options, {}))

    @property
    def options(self) -> Options:
        return self.family.options

    @property
    def name_data_file(self) -> Callable[[str], str] | None:
        """In a folder, what a data file of the source is called in the output."""
        return partial(self.family.output.name_data_file, self.name) if self.family.output else None

    def load(self, device: Device | None = None) -> Job:
        family = self.family
        return Job(family.load(self.model), family.options, family.choice, family.shared_by(self.name), device)

    def remember(self, plan: Plan) -> None:
        """Have later files repeat the draws of the tensors that they share with this one."""
        if self.name:
            self.family.draws |= plan.by_identity()

    def require_patterns_used(self) -> None:
        """In a folder, that is checked after the last file."""
        if not self.name:
            self.family.choice.require_used()

    def require_possible(self, selection: Selection) -> None:
        """Refuse a pattern that matches nothing, a tensor that cannot be replaced, and a choice of nothing."""
        self.require_patterns_used()
        selection.require_possible()
        if selection.chosen:
            self.family.is_changed = True
        if not self.name:
            self.family.require_change()


def select_as_it_is(model: Model, choice: Choice | None = None, shared: Shared | None = None) -> Selection:
    """Select with no edit, so readers that disagree about a tensor go on sharing it."""
    job = Job(model, choice=choice, shared=shared)
    job.run(COMPLETING)
    return job.selection
