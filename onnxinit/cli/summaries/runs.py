"""What a run showed."""

from typing import TYPE_CHECKING

from onnxinit.cli.summaries.parts import ITEMS_SHOWN, Blocks, listed, percent, shape_text
from onnxinit.cli.text import Line, counted, number
from onnxinit.results.runs import OutputReport, Verification

if TYPE_CHECKING:
    from onnxinit.results.checks import SampleReport, VerifyResult


def verify(result: VerifyResult, verbose: bool) -> Blocks:
    if result.verification.status != "skipped":  # as it is in the partial result of a failure
        yield from verification(result.verification, verbose)
    if result.samples:
        yield Line("Samples", _samples(result.samples))
    if audit := result.audit:
        yield from listed("Interface", audit.interface_changes or ["the same as the source's"], verbose)
    if result.tolerance is not None:
        yield Line("Tolerance", f"{100 * result.tolerance:g}% of each output's size")
    if result.agreement is not None:
        yield Line("Agreement", f"at least {percent(result.agreement)} of the classes or detections")
    if audit and (verbose or (result.tolerance is None and result.agreement is None)):  # A conversion keeps them.
        yield Line("Survivors", f"{len(audit.survivors)} of {counted(audit.learned_tensors, 'learned tensor')}")
        yield from listed("", [f"{each.name}, in {each.found_in}" for each in audit.survivors], verbose)
        if audit.unexplained:
            few = "no formula gives them, and each tensor has only a few"
            yield Line("Also kept", f"{counted(audit.unexplained, 'number')} of the source's: {few}")
        if audit.disclosed:
            yield Line("Disclosed", f"rough sizes of {counted(len(audit.disclosed), 'vector')}, as in any stand-in")
        if audit.outputs_match:
            yield Line("Warning", "The outputs match the source's, so it computes what the source does.")
        if audit.weightless:
            yield Line("Warning", "The source has no weights, so they could not be looked for.")
    if timing := result.timing:
        ours, theirs = (f"{1000 * seconds:.4g} ms" for seconds in (timing.seconds, timing.source_seconds))
        yield Line("Time", f"{ours}, and the source {theirs} (medians of {timing.runs} runs in turns)")
        same = [
            "the same as the source's, once optimized" if timing.operator_changes == () else "cannot be compared here"
        ]
        yield from listed("Operators", timing.operator_changes or same, verbose)


def verification(found: Verification, verbose: bool, what: str = "") -> Blocks:
    if found.status != "verified":
        yield Line("Verified", "no" if found.status == "unverified" else "no, as --no-verify was given")
        return
    inputs = [f"{name}:{shape_text(shape)}" for name, shape in found.input_shapes.items()]
    if not verbose and len(inputs) >= ITEMS_SHOWN:
        inputs = [*inputs[: ITEMS_SHOWN - 1], "..."]
    yield Line("Verified", f"{what}on {found.provider}, with {' '.join(inputs) or 'no inputs'}")
    yield from listed("Output", [_output(output) for output in found.outputs], verbose)
    if found.device_nodes is not None and found.cpu_nodes is not None:
        yield Line("Nodes", f"{found.device_nodes:,} on the device, {len(found.cpu_nodes):,} on the CPU")
        yield from listed("On the CPU", found.cpu_nodes, verbose)
    if found.cpu_difference is not None:
        yield Line("From CPU", f"the outputs are {number(found.cpu_difference)} away, relative to their size")
    yield from listed("Warning", found.warnings, True)


def _output(output: OutputReport) -> str:
    parts = [f"{output.name} {output.dtype}{shape_text(output.shape)}"]
    if output.std is not None:
        parts.append(f"std {number(output.std)}, peak {number(output.peak)}")
    if output.source_shape not in (None, output.shape):
        parts.append(f"the source's is {shape_text(output.source_shape)}")
    if output.change is not None:
        parts.append(f"moved by {percent(output.change)}")
    if output.agreement is not None:
        measure = "top-1 agreement" if output.task == "classes" else "matched boxes"
        parts.append(f"{measure} {100 * output.agreement:.4g}%")
    if output.cosine is not None:
        parts.append(f"cosine {output.cosine:.4f}")
    return ", ".join(parts)


def _samples(samples: SampleReport) -> str:
    count = f"{samples.count:,} {'made up' if samples.are_made_up else 'given'}"
    if samples.count == 1 or samples.median_change is None or samples.worst_change is None:
        return count
    median, worst = percent(samples.median_change), percent(samples.worst_change)
    return f"{count}; the median moved by {median}, and the worst ({samples.worst}) by {worst}"
