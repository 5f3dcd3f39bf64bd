"""Time a model against its source in turns, so that a busy machine slows both alike."""

import statistics
import time
from collections import Counter
from contextlib import suppress

from onnxinit.errors import CannotRunError
from onnxinit.graph.index import index
from onnxinit.results.checks import Timing
from onnxinit.runtime.devices import Device
from onnxinit.runtime.inputs.maker import Arrays
from onnxinit.runtime.runner import as_inputs_of
from onnxinit.runtime.session import Session, session_for
from onnxinit.storage.load import load
from onnxinit.storage.model import Model
from onnxinit.storage.scratch import scratch_folder

SECONDS = 2  # for all the runs, unless the fewest take longer
MIN_RUNS = 5  # whose median outvotes two disturbed runs
MAX_RUNS = 500  # after which a median no longer moves


def time_against(model: Model, source: Model, inputs: Arrays, device: Device) -> Timing:
    our_inputs = as_inputs_of(model, inputs)
    their_inputs = as_inputs_of(source, inputs)
    our_seconds: list[float] = []
    their_seconds: list[float] = []
    with (
        session_for(model, device, light=False, from_file=True) as ours,
        session_for(source, device, light=False, from_file=True) as theirs,
    ):
        deadline = time.monotonic() + SECONDS
        ours.time(our_inputs)  # The first runs warm up.
        theirs.time(their_inputs)
        while len(our_seconds) < MIN_RUNS or (len(our_seconds) < MAX_RUNS and time.monotonic() < deadline):
            our_seconds.append(ours.time(our_inputs))
            their_seconds.append(theirs.time(their_inputs))
        changes = _operator_changes(_optimized_operators(ours), _optimized_operators(theirs))
    return Timing(statistics.median(our_seconds), statistics.median(their_seconds), len(our_seconds), changes)


def _optimized_operators(session: Session) -> Counter[str] | None:
    """A provider that compiles its nodes has no graph to save."""
    with scratch_folder() as folder, suppress(CannotRunError):
        path = folder / "optimized.onnx"
        session.save_optimized(path)
        return Counter(node.op for node in index(load(path, without_data=True)).nodes if not node.link)
    return None


def _operator_changes(ours: Counter[str] | None, theirs: Counter[str] | None) -> tuple[str, ...] | None:
    if not ours or not theirs:
        return None
    names = sorted(name for name in ours | theirs if ours[name] != theirs[name])
    return tuple(f"{name}: {ours[name]}, and {theirs[name]} in the source" for name in names)
