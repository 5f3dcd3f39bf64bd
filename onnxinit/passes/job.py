"""One command's work on one file: the model as the passes have left it, and what is known of it."""

from collections.abc import Callable, Iterable

from onnxinit.init.choice import Choice
from onnxinit.init.history import History
from onnxinit.init.selection import Selection, Shared, select
from onnxinit.options import Options
from onnxinit.results.rewrites import Anonymized, NormReport, ReluReport, Scrubbed
from onnxinit.runtime.devices import Device
from onnxinit.runtime.inputs.samples import read_user_inputs
from onnxinit.runtime.inputs.user import UserInputs
from onnxinit.storage.model import Model
from onnxinit.structure.context import Context
from onnxinit.verdicts.findings import Analysis

# A pass edits `job.model`, and returns whether the index is out of date now.
Pass = Callable[["Job"], bool]


class Job:
    """`context`, `analysis` and `selection` are made when first asked for, and again after an edit."""

    def __init__(
        self,
        model: Model,
        options: Options | None = None,
        choice: Choice | None = None,
        shared: Shared | None = None,
        device: Device | None = None,
    ) -> None:
        self.model = model
        self.options = options or Options()
        self.choice = choice or Choice()
        self.shared = shared or Shared()
        self.device = device  # that will verify the result, if any will
        self.history = History(model.proto)
        # What the passes have done
        self.new_tensors: dict[str, None] = {}  # by name. They count as learned, and are always chosen.
        self.copied_from: dict[str, str] = {}  # the original's name for each tensor that was split off
        self.unmerged: set[str] = set()  # the names of copies of learned fills. They count as learned too.
        self.notes: list[str] = []
        self.relus: tuple[ReluReport, ...] = ()
        self.batchnorms: tuple[NormReport, ...] = ()
        self.anonymized: Anonymized | None = None
        self.scrubbed = Scrubbed(0, ())
        self._user_inputs: UserInputs | None = None
        self._forget_analyses()

    def run(self, passes: Iterable[Pass]) -> None:
        for each in passes:
            if each(self):
                self._forget_analyses()

    def _forget_analyses(self) -> None:
        self.context = Context(self.model, self.history.learned_keys)
        self._analysis: Analysis | None = None
        self._selection: Selection | None = None

    def add_new_tensors(self, names: Iterable[str]) -> None:
        self.new_tensors |= dict.fromkeys(names)

    @property
    def analysis(self) -> Analysis:
        """The verdict on each stored value."""
        if self._analysis is None:
            statements = self.history.statements(self.choice, self.unmerged.union(self.new_tensors))
            self._analysis = Analysis(self.context, statements, biases_apart=self.options.draw.sets_biases)
        return self._analysis

    @property
    def selection(self) -> Selection:
        """What the user's choice replaces."""
        if self._selection is None:
            self._selection = select(
                self.analysis, self.choice, self.history, self.shared, self.new_tensors, self.copied_from
            )
        return self._selection

    @property
    def user_inputs(self) -> UserInputs:
        if self._user_inputs is None:
            self._user_inputs = read_user_inputs(self.context.graph, self.options.run, self.shared.input_names)
        return self._user_inputs
