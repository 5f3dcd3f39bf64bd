"""What a rewrite did."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from onnxinit.cli.summaries.parts import ITEMS_SHOWN, Blocks, by_reason, listed, number_lists, percent, shape_text
from onnxinit.cli.summaries.runs import verification
from onnxinit.cli.summaries.tensors import assumed, rule_text, tensor_table, totals
from onnxinit.cli.text import Line, Table, counted
from onnxinit.results.rewrites import Anonymized, PreluResult, ReinitResult, ReluReport, Scrubbed, StripResult, Written
from onnxinit.storage.paths import data_path, is_data_of

if TYPE_CHECKING:
    from onnxinit.results.training import RefitResult


def reinit(result: ReinitResult, verbose: bool) -> Blocks:
    if verbose:
        yield tensor_table(result.tensors, with_std=False)
    yield Line("Rule", f"{'like the source' if result.disclosure else rule_text(result.rule)}, seed {result.seed}")
    yield from totals(result.tensors, result.learned_remaining)
    yield from assumed(result.tensors)
    if result.relus:
        yield from _relus(result.relus, verbose)
    if result.batchnorms:
        restored = [norm.name for norm in result.batchnorms if norm.restored]
        yield Line("BatchNorm", f"restored after {len(restored)} of {counted(len(result.batchnorms), 'convolution')}")
        yield from listed("", restored, verbose)
        left = [(norm.name, norm.reason) for norm in result.batchnorms if not norm.restored]
        yield from listed("Left alone", by_reason(left, verbose), True)
    if result.calibration is not None:
        unset = [(layer.name, layer.reason) for layer in result.calibration if layer.gain is None]
        yield Line(
            "Calibrated", f"{len(result.calibration) - len(unset)} of {counted(len(result.calibration), 'layer')}"
        )
        yield from listed("Not set", by_reason(unset, verbose), verbose)
    if taken := result.disclosure:
        what = (
            "each tensor:"
            if taken.measured_on == "tensors"
            else f"{counted(taken.layers, 'layer')} on {taken.measured_on}:"
        )
        yield Line(
            "Disclosed",
            f"statistics of {what} {counted(taken.numbers, 'number')}, at most {counted(taken.bits, 'bit')}",
        )
    yield from listed("Note", result.notes, True)
    yield from _anonymized(result.anonymized, verbose)
    if result.scrubbed.removed or verbose:
        yield from _scrubbed(result.scrubbed, verbose)
    yield from number_lists(result.scrubbed.number_lists)
    yield from _written(result, verbose)


def prelu(result: PreluResult, verbose: bool) -> Blocks:
    if verbose:
        yield Table(("relu~", "slope"), [(relu.name, shape_text(relu.slope_shape) or "stays") for relu in result.relus])
    yield from _relus(result.relus, verbose)
    if result.slope_reason:
        yield Line("Slope", f"{result.slope:g}, since {result.slope_reason}")
    yield from _written(result, verbose)
    if result.verification.zero_slope_change is not None:
        yield Line("Proved", "with slopes of 0 it matches the source")
    if result.slope and not result.slope_reason:
        moved = max((output.change or 0 for output in result.verification.outputs), default=None)
        effect = "changes the outputs" if moved is None else f"moves the outputs by {percent(moved)}"
        yield Line("Note", f"A slope of {result.slope:g} {effect}. --slope 0 keeps a trained model's function.")


def strip(result: StripResult, verbose: bool) -> Blocks:
    if verbose:
        yield tensor_table(result.tensors, with_std=False)
    yield from totals(result.tensors, result.learned_remaining)
    yield from assumed(result.tensors)
    yield from _anonymized(result.anonymized, verbose) if result.anonymized else _scrubbed(result.scrubbed, verbose)
    yield from number_lists(result.scrubbed.number_lists)
    if result.weights_file and not result.dry_run:
        yield Line("Weights", f"in {result.weights_file}, which is yours to keep private")
    yield from _written(result, verbose, "a temporary refill ran ")


def refit(result: RefitResult, verbose: bool) -> Blocks:
    cast = f", {len(result.cast):,} of them cast" if result.cast else ""
    yield Line("Refitted", counted(len(result.given), "tensor") + cast)
    yield from listed("Redone", result.redone, verbose)
    yield from listed("Tied", [f"{name}, filled from its other copy" for name in result.tied], verbose)
    yield Line("Not given", counted(len(result.not_given), "learned tensor"))
    yield from listed("", result.not_given, verbose)
    if result.random:
        yield Line("Random", f"{counted(len(result.random), 'tensor')} still, so the file stays marked")
        yield from listed("", result.random, verbose)
    yield from _written(result, verbose)


def _relus(relus: Sequence[ReluReport], verbose: bool) -> Blocks:
    swapped = [relu for relu in relus if relu.swapped]
    slopes = sum(math.prod(relu.slope_shape or ()) for relu in swapped)
    yield Line("Swapped", f"{len(swapped)} of {counted(len(relus), 'Relu')}, {counted(slopes, 'slope')}")
    yield from listed("Shared", by_reason([(relu.name, relu.reason) for relu in swapped if relu.reason], verbose), True)
    yield from listed(
        "Stayed", by_reason([(each.name, each.reason) for each in relus if not each.swapped], verbose), True
    )


def _anonymized(anonymized: Anonymized | None, verbose: bool) -> Blocks:
    if anonymized:
        if verbose:
            yield Table(("new", "old~"), list(anonymized.names.items()))
        yield Line("Renamed", f"{counted(len(anonymized.names), 'name')}; -v or --json maps them to the old ones")
        yield Line("Remains", ", ".join(anonymized.remaining))


def _scrubbed(scrubbed: Scrubbed, verbose: bool) -> Blocks:
    yield Line("Scrubbed", f"{counted(scrubbed.removed, 'text')} with a path, a stack trace or source code")
    if verbose or len(scrubbed.remaining) <= ITEMS_SHOWN:
        yield from listed("Remains", scrubbed.remaining, True)
    else:
        yield Line("Remains", f"{len(scrubbed.remaining)} kinds of metadata; -v lists them")


def _written(result: Written, verbose: bool, what: str = "") -> Blocks:
    yield Line("Dry run", f"would write {result.output}") if result.dry_run else Line("Wrote", "", str(result.output))
    output, data = result.output, result.data_file
    if output and data and is_data_of(data, output) and data != (usual := data_path(output)):
        yield Line("Data", f"in {data.name}, since {usual.name} may hold trained values")
    if not result.dry_run:
        yield from verification(result.verification, verbose, what)
