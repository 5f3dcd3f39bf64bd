"""Time a model against its source in turns, so that a busy machine slows both alike."""

import statistics
import time
from collections import Counter
from contextlib import ExitStack, suppress

from onnxinit.errors import CannotRunError
from onnxinit.graph.index import index
from onnxinit.results import Timing
from onnxinit.runtime.devices import Device
from onnxinit.runtime.inputs.maker import Arrays
from onnxinit.runtime.runner import as_inputs_of
from onnxinit.runtime.session import Session, session_for
from onnxinit.storage.load import load
from onnxinit.storage.model import Model
from onnxinit.storage.scratch import scratch_folder

SECONDS = 2  # for all the runs, unless the fewest take longer
MIN_RUNS, MAX_RUNS = 5, 500


def time_against(model: Model, source: Model, feeds: Arrays, device: Device) -> Timing:
    with ExitStack() as stack:
        sessions = [stack.enter_context(session_for(each, device, False, from_file=True)) for each in (model, source)]
        inputs, runs = [as_inputs_of(each, feeds) for each in (model, source)], list[list[float]]()
        deadline = time.monotonic() + SECONDS
        while len(runs) <= MIN_RUNS or (len(runs) <= MAX_RUNS and time.monotonic() < deadline):
            runs.append([session.time(given) for session, given in zip(sessions, inputs, strict=True)])
        ours, theirs = map(_optimized_operators, sessions)
    changes = None
    if ours and theirs:
        names = sorted(name for name in ours | theirs if ours[name] != theirs[name])
        changes = tuple(f"{name}: {ours[name]}, and {theirs[name]} in the source" for name in names)
    seconds, source_seconds = map(statistics.median, zip(*runs[1:], strict=True))  # The first runs warm up.
    return Timing(seconds, source_seconds, len(runs) - 1, changes)


def _optimized_operators(session: Session) -> Counter[str] | None:
    """A provider that compiles its nodes has no graph to save."""
    with scratch_folder() as folder, suppress(CannotRunError):
        session.save_optimized(path := folder / "optimized.onnx")
        return Counter(node.op for node in index(load(path, without_data=True)).nodes if not node.link)
    return None
