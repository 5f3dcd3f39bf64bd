"""The second half of `reduce`: remove what is private from a case, for as long as it still fails."""

import glob
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from onnxinit.compare.terms import is_float
from onnxinit.constants.round_numbers import FEW
from onnxinit.errors import OnnxInitError, some
from onnxinit.init.choice import Choice
from onnxinit.init.modifiers import apply_modifiers
from onnxinit.init.plan import make_plan
from onnxinit.options import ChoiceOptions, DrawOptions, FileOptions, Options, RunOptions
from onnxinit.passes.anonymize import anonymize_all
from onnxinit.passes.job import Job
from onnxinit.passes.split import split_shared_tensors
from onnxinit.pipeline.deliver import Destination
from onnxinit.pipeline.reinit import fit_and_fill, measure_source_of
from onnxinit.reduction.case import DATA_FILE_NAME, MODEL_FILE, Case, as_given, save_inputs
from onnxinit.reduction.fault import Failure, Fault
from onnxinit.reduction.marks import MarkedHistory
from onnxinit.reduction.noise import Likeness, adopt_lone_codes, fill_with_codes, give_rough_sizes, noise_for
from onnxinit.reduction.search import chunk_sizes
from onnxinit.results.reports import Noise
from onnxinit.runtime.inputs.maker import Arrays, Guess, InputMaker
from onnxinit.runtime.inputs.user import UserInputs
from onnxinit.storage import recipe
from onnxinit.storage.scratch import scratch_folder


class Disguise(NamedTuple):
    noise: Noise
    inputs: Likeness


# From the least revealing to the most
DISGUISES = (
    Disguise("plain", Likeness.NOTHING),
    Disguise("sized", Likeness.SIZE),
    Disguise("sized", Likeness.RANGE),
    Disguise("sized", Likeness.RANGE_OF_ONE_SIGN),
    Disguise("like source", Likeness.SIZE),
)


def private_names(case: Case) -> list[str]:
    """Its learned tensors and its private inputs."""
    learned = [finding.stored.name for finding in _job(case, "plain", ()).analysis.learned]
    return list(dict.fromkeys([*learned, *sorted(case.private)]))


def write_disguised(case: Case, disguise: Disguise, kept: Collection[str], folder: Path) -> dict[str, str]:
    """Write the model and its inputs. Those named in `kept` keep their values. Return the old name for each new one."""
    job = _job(case, disguise.noise, kept)
    destination = Destination(job, folder / MODEL_FILE, recipe.REINIT, lambda origin: DATA_FILE_NAME)
    job.run([split_shared_tensors])
    selection = job.selection
    lone_codes = adopt_lone_codes(selection)
    selection.require_possible()
    statistics = measure_source_of(job) if job.options.draw.like_source else None
    inputs = _disguised_inputs(case, job, disguise.inputs, kept)
    maker = InputMaker(job.context, as_given(inputs))
    job.run([anonymize_all])
    ledger = selection.ledger(selection.random_once_replaced())

    plan = make_plan(selection, job.options)
    apply_modifiers(plan, job.options.draw)
    if disguise.noise == "sized":
        give_rough_sizes(plan)
    fit_and_fill(plan, maker, job.options.draw, statistics)
    for stored in lone_codes:
        fill_with_codes(stored)
    recipe.record(job.model.proto, recipe.REINIT, **job.options.recipe({}), reduced=disguise.noise)
    destination.deliver(ledger, check=None)

    assert job.anonymized
    old_names = job.anonymized.names
    new_names = {old_names.get(info.name, info.name): info.name for info in job.model.proto.graph.input}
    save_inputs({new_names[name]: value for name, value in inputs.items()}, folder)
    return old_names


def _job(case: Case, noise: Noise, kept: Collection[str]) -> Job:
    model = case.model.copy()
    del model.proto.metadata_props[:]
    options = Options(
        draw=DrawOptions(like_source=noise == "like source", compressible=noise != "like source"),
        file=FileOptions(anonymize=True),
        run=RunOptions(inputs=as_given(case.inputs).values),
    )
    job = Job(model, options, Choice(ChoiceOptions(keep=[glob.escape(name) for name in kept])))
    job.history = MarkedHistory(model.proto)
    return job


def _disguised_inputs(case: Case, job: Job, likeness: Likeness, kept: Collection[str]) -> Arrays:
    """Floats that were made up are no secret, but other noise zips smaller."""
    given = as_given(case.inputs)
    made_up = InputMaker(job.context, UserInputs({}, given.shapes)).make(Guess())
    inputs = dict(case.inputs)
    for number, (name, value) in enumerate(given.values.items()):
        is_bulky = likeness is Likeness.NOTHING and is_float(value) and value.size > FEW
        if name not in kept and (name in case.private or is_bulky):
            inputs[name] = noise_for(value, made_up[name], likeness, f"input/{number}")
    return inputs


class Disguised(NamedTuple):
    """A case that still fails, in a folder that is about to be removed."""

    folder: Path
    disguise: Disguise
    failure: Failure
    old_names: dict[str, str]


@contextmanager
def disguised(case: Case, fault: Fault, kept: Collection[str]) -> Iterator[Disguised]:
    """Take the first disguise that fails. If none does, raise an error that says what the fault needs."""
    for disguise in DISGUISES:
        with scratch_folder() as folder:
            old_names = write_disguised(case, disguise, kept, folder)
            if failure := fault.found_in(folder):
                yield Disguised(folder, disguise, failure, old_names)
                return
    raise OnnxInitError(_what_it_needs(case, fault, kept))


def _what_it_needs(case: Case, fault: Fault, kept: Collection[str]) -> str:
    def fails_with(real: Collection[str]) -> bool:
        with scratch_folder() as folder:
            write_disguised(case, DISGUISES[1], [*kept, *real], folder)
            return bool(fault.found_in(folder))

    needed = [name for name in private_names(case) if name not in kept]
    if not needed or not fails_with(needed):
        return (
            f"It still fails with {case.nodes} nodes, but not once their names and metadata are gone, so nothing is "
            "written. Check that the fault comes every time, and that neither --match nor the command needs a name."
        )
    for size in chunk_sizes(len(needed)):
        start = 0
        while start < len(needed):
            rest = needed[:start] + needed[start + size :]
            if rest and fails_with(rest):
                needed = rest
            else:
                start += size
    flags = " ".join(f"--keep {name!r}" for name in needed)
    return f"The fault needs the real values of {some(needed)}, so nothing is written. To share them, add {flags}"
