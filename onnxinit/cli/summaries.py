"""What each command says about its result."""

import math
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import singledispatch
from typing import Any

from onnxinit import records
from onnxinit.cli.text import Table, counted, number
from onnxinit.draw.rules import Rule
from onnxinit.storage.paths import data_path

Blocks = Iterator[str | Table]

ITEMS_SHOWN = 4  # of a list, without -v
BAR_DECADES, BAR_STEPS = 6, 2  # either side of an RMS of 1, and characters a decade


def _line(label: str, text: str) -> str:
    return f"{label:<11}{text}"


def _lines(label: str, texts: Sequence[str], verbose: bool) -> Iterator[str]:
    shown = texts if verbose or len(texts) <= ITEMS_SHOWN else texts[: ITEMS_SHOWN - 1]
    more = [f"and {len(texts) - len(shown)} more; -v lists them"] * (len(shown) < len(texts))
    for position, text in enumerate([*shown, *more]):
        yield _line("" if position else label, text)


def _by_reason(items: Sequence[tuple[str, str | None]], verbose: bool) -> list[str]:
    if verbose:
        return [f"{name}: {reason}" for name, reason in items]
    first = {reason: name for name, reason in reversed(items)}
    counts = Counter(reason for _, reason in items)
    return [f"{first[reason]}{f' and {count - 1} more' * (count > 1)}: {reason}" for reason, count in counts.items()]


def _shape(shape: Sequence[int] | None) -> str:
    return "" if shape is None else f"[{','.join(map(str, shape))}]"


@singledispatch
def summarize(result: object, verbose: bool) -> Blocks:
    raise NotImplementedError(type(result))


@summarize.register(list)
def _signals(result: list[records.Signal], verbose: bool) -> Blocks:
    for position, signal in enumerate(result):
        inputs = " ".join(f"{name}:{_shape(shape)}" for name, shape in signal.input_shapes.items())
        yield from [""] * bool(position)
        nodes = "" if signal.device_nodes is None else f" ({counted(signal.device_nodes, 'node')} of the probe)"
        yield f"{signal.source} on {signal.provider}{nodes}, with {inputs}"
        rows = [
            (layer.name, layer.op_type, number(layer.rms) or "not run", number(layer.peak),
             "" if layer.dead is None else f"{layer.dead:.0%}", _bar(layer.rms))
            for layer in signal.layers
        ]  # fmt: skip
        half = BAR_DECADES * BAR_STEPS
        yield Table(
            ("layer", "op", "rms>", "peak>", "dead>", f"{f'1e-{BAR_DECADES}':<{half}}1{f'1e+{BAR_DECADES}':>{half}}"),
            rows,
        )
        faults = {
            "explodes": signal.explodes_at,
            "vanishes": signal.vanishes_at,
            "leaves its type's range": signal.overflows_at,
        }
        yield from (f"The signal first {fault} at {name}." for fault, name in faults.items() if name)
        if not any(faults.values()):
            yield "The signal neither explodes nor vanishes."
        elif signal.advice:
            yield f"{signal.advice}."


@summarize.register(records.FolderResult)
def _folder(result: records.FolderResult[Any], verbose: bool) -> Blocks:
    for position, each in enumerate(result.models):
        yield from [""] * bool(position)
        yield _line("Model", str(each.source))
        yield from summarize(each, verbose)
    yield from [""] * bool(result.copied or result.left_out)
    yield from _lines("Copied", result.copied, True)
    yield from _lines("Left out", result.left_out, verbose)


def _bar(rms: float | None) -> str:
    """A bar that grows from the middle, which is 1, on a log scale."""
    if rms is None:
        return ""
    half = BAR_DECADES * BAR_STEPS
    steps = -half if rms == 0 else round(max(-half, min(half, math.log10(rms) * BAR_STEPS)))
    return f"{'#' * -steps:>{half}}|{'#' * steps}"


@summarize.register
def _reinit(result: records.ReinitResult, verbose: bool) -> Blocks:
    if verbose:
        yield _tensor_table(result.tensors, spreads=False)
    yield _line("Rule", f"{'like the source' if result.disclosure else _rule(result.rule)}, seed {result.seed}")
    yield from _totals(result.tensors, result.learned_remaining)
    yield from _assumed(result.tensors)
    if result.relus:
        yield from _relus(result.relus, verbose)
    if result.batchnorms:
        restored = [norm.name for norm in result.batchnorms if norm.restored]
        yield _line("BatchNorm", f"restored after {len(restored)} of {counted(len(result.batchnorms), 'convolution')}")
        yield from _lines("", restored, verbose)
        left = [(norm.name, norm.reason) for norm in result.batchnorms if not norm.restored]
        yield from _lines("Left alone", _by_reason(left, verbose), True)
    if result.calibration is not None:
        unset = [(layer.name, layer.reason) for layer in result.calibration if layer.gain is None]
        yield _line(
            "Calibrated", f"{len(result.calibration) - len(unset)} of {counted(len(result.calibration), 'layer')}"
        )
        yield from _lines("Not set", _by_reason(unset, verbose), verbose)
    if taken := result.disclosure:
        what = (
            "each tensor:"
            if taken.measured_on == "tensors"
            else f"{counted(taken.layers, 'layer')} on {taken.measured_on}:"
        )
        yield _line(
            "Disclosed",
            f"statistics of {what} {counted(taken.numbers, 'number')}, at most {counted(taken.bits, 'bit')}",
        )
    yield from _lines("Note", result.notes, True)
    yield from _anonymized(result.anonymized, verbose)
    if result.scrubbed and (result.scrubbed.removed or verbose):
        yield from _scrubbed(result.scrubbed)
    yield from _written(result, verbose)


@summarize.register
def _prelu(result: records.PreluResult, verbose: bool) -> Blocks:
    if verbose:
        yield Table(("relu", "slope"), [(relu.name, _shape(relu.slope_shape) or "stays") for relu in result.relus])
    yield from _relus(result.relus, verbose)
    yield from _written(result, verbose)
    if result.verification.zero_slope_change is not None:
        yield _line("Proved", "with slopes of 0 it matches the source")
    if result.slope:
        moved = max((output.change or 0 for output in result.verification.outputs), default=None)
        effect = "changes the outputs" if moved is None else f"moves the outputs by {_percent(moved)}"
        yield _line("Note", f"A slope of {result.slope:g} {effect}. --slope 0 keeps a trained model's function.")


@summarize.register
def _strip(result: records.StripResult, verbose: bool) -> Blocks:
    if verbose:
        yield _tensor_table(result.tensors, spreads=False)
    yield from _totals(result.tensors, result.learned_remaining)
    yield from _assumed(result.tensors)
    yield from _anonymized(result.anonymized, verbose) if result.anonymized else _scrubbed(result.scrubbed)
    if result.weights_file and not result.dry_run:
        yield _line("Weights", f"in {result.weights_file}, which is yours to keep private")
    yield from _written(result, verbose, "a temporary refill ran ")


@summarize.register
def _refit(result: records.RefitResult, verbose: bool) -> Blocks:
    yield _line(
        "Refitted", counted(len(result.given), "tensor") + f", {len(result.cast):,} of them cast" * bool(result.cast)
    )
    yield _line("Not given", counted(len(result.not_given), "learned tensor"))
    yield from _lines("", result.not_given, verbose)
    yield from _written(result, verbose)


@summarize.register
def _inspect(result: records.Inspection, verbose: bool) -> Blocks:
    yield _tensor_table(result.tensors, spreads=True)
    labels = dict.fromkeys(", ".join(tensor.labels) for tensor in result.tensors if tensor.labels)
    yield from _lines("Labels", list(labels), True)
    yield _line("Rule", _rule(result.rule))
    yield from _totals(result.tensors, result.learned_remaining)
    yield from _assumed(result.tensors)


@summarize.register
def _verify(result: records.VerifyResult, verbose: bool) -> Blocks:
    if result.verification.status != "skipped":  # as it is in the partial result of a failure
        yield from _verification(result.verification, verbose)
    if audit := result.audit:
        yield from _lines("Interface", audit.interface_changes or ["the same as the source's"], verbose)
        yield _line("Survivors", f"{len(audit.survivors)} of {counted(audit.learned_tensors, 'learned tensor')}")
        yield from _lines("", [f"{each.name}, in {each.found_in}" for each in audit.survivors], verbose)
        if audit.disclosed:
            yield _line("Disclosed", f"as a stand-in, it has the outline of {counted(len(audit.disclosed), 'vector')}")
        if audit.outputs_match:
            yield _line("Warning", "The outputs match the source's, so it computes what the source does.")
        if audit.weightless:
            yield _line("Warning", "The source has no weights, so they could not be looked for.")
    if timing := result.timing:
        ours, theirs = (f"{1000 * seconds:.4g} ms" for seconds in (timing.seconds, timing.source_seconds))
        yield _line("Time", f"{ours}, and the source {theirs} (medians of {timing.runs} runs in turns)")
        same = [
            "the same as the source's, once optimized" if timing.operator_changes == () else "cannot be compared here"
        ]
        yield from _lines("Operators", timing.operator_changes or same, verbose)


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%" if share < 9 else f"{share:.3g} times their size"


def _rule(rule: Rule) -> str:
    magnitude = f"{rule.magnitude:.4g}{' / (1 + slope^2)' * rule.follows_slope}"
    fans = "" if rule.fan_rule == "shape" else f" by {rule.fan_rule}"
    return f"{rule.rnd_type}, fan {rule.factor_type}{fans}, magnitude {magnitude}"


def _tensor_table(tensors: Sequence[records.TensorReport], spreads: bool) -> Table:
    def becomes(tensor: records.TensorReport) -> str:
        if tensor.std:
            around = f" around {number(tensor.mean)}" if tensor.mean else ""
            return f"{tensor.action}, std {number(tensor.std)}{around}"
        return tensor.action if tensor.mean is None else f"{tensor.action} to {number(tensor.mean)}"

    rows = [
        (
            each.name,
            _shape(each.shape),
            each.dtype,
            each.role,
            f"{each.fan_in:.9g}/{each.fan_out:.9g}" if each.fan_in else "",
            *[number(each.spread)] * spreads,
            becomes(each),
            each.evidence,
            f"{each.reason} ({each.layer})" if each.layer else each.reason,
        )
        for each in tensors
    ]
    return Table(
        ("tensor", "shape", "type", "role", "fans>", *["spread>"] * spreads, "verdict", "evidence", "reason"), rows
    )


def _totals(tensors: Sequence[records.TensorReport], learned_remaining: int) -> Iterator[str]:
    labels = {"drawn": "Redrawn", "reset": "Reset", "stripped": "Stripped", "refused": "Refused", "kept": "Kept"}
    for action, label in labels.items():
        sizes = [tensor.size for tensor in tensors if tensor.action == action]
        if sizes or action == "kept":
            remain = (
                f"; {counted(learned_remaining, 'learned value')} remain" if learned_remaining else "; none learned"
            )
            text = f"{counted(len(sizes), 'tensor')}, {counted(sum(sizes), 'value')}"
            yield _line(label, text + remain * (action == "kept" and bool(sizes)))


def _assumed(tensors: Sequence[records.TensorReport]) -> Iterator[str]:
    """Every one is named, even without -v, since a constant must not change unannounced."""
    doubtful = {each.name: each for each in tensors if each.evidence == "assumed" and each.action != "refused"}
    if doubtful:
        yield _line("Assumed", f"{counted(len(doubtful), 'tensor')} replaced on no evidence. To save a constant, add:")
        for name, tensor in doubtful.items():
            yield _line("", f"--keep {shlex.quote(name)}  # {tensor.dtype}{_shape(tensor.shape)}, {tensor.reason}")


def _relus(relus: Sequence[records.ReluReport], verbose: bool) -> Iterator[str]:
    swapped = [relu for relu in relus if relu.swapped]
    slopes = sum(math.prod(relu.slope_shape or ()) for relu in swapped)
    yield _line("Swapped", f"{len(swapped)} of {counted(len(relus), 'Relu')}, {counted(slopes, 'slope')}")
    yield from _lines(
        "Shared", _by_reason([(relu.name, relu.reason) for relu in swapped if relu.reason], verbose), True
    )
    yield from _lines(
        "Stayed", _by_reason([(each.name, each.reason) for each in relus if not each.swapped], verbose), True
    )


def _anonymized(anonymized: records.Anonymized | None, verbose: bool) -> Blocks:
    if anonymized:
        yield from [Table(("new", "old"), list(anonymized.names.items()))] * verbose
        yield _line("Renamed", f"{counted(len(anonymized.names), 'name')}; -v or --json maps them to the old ones")
        yield _line("Remains", ", ".join(anonymized.remaining))


def _scrubbed(scrubbed: records.Scrubbed) -> Iterator[str]:
    yield _line("Scrubbed", f"{counted(scrubbed.removed, 'text')} with a path, a stack trace or source code")
    yield from _lines("Remains", scrubbed.remaining, True)


def _written(result: records.Written, verbose: bool, what: str = "") -> Iterator[str]:
    yield _line("Dry run", f"would write {result.output}") if result.dry_run else _line("Wrote", str(result.output))
    if result.output and result.data_file and result.data_file != (usual := data_path(result.output)):
        yield _line("Data", f"in {result.data_file.name}, since {usual.name} was not onnxinit's to replace")
    if not result.dry_run:
        yield from _verification(result.verification, verbose, what)


def _verification(found: records.Verification, verbose: bool, what: str = "") -> Iterator[str]:
    if found.status != "verified":
        yield _line("Verified", "no" if found.status == "unverified" else "no, as --no-verify was given")
        return
    inputs = [f"{name}:{_shape(shape)}" for name, shape in found.input_shapes.items()]
    shown = inputs if verbose else inputs[: ITEMS_SHOWN - 1] + ["..."] * (len(inputs) >= ITEMS_SHOWN)
    yield _line("Verified", f"{what}on {found.provider}, with {' '.join(shown) or 'no inputs'}")
    yield from _lines("Output", [_output(output) for output in found.outputs], verbose)
    if found.device_nodes is not None and found.cpu_nodes is not None:
        yield _line("Nodes", f"{found.device_nodes:,} on the device, {len(found.cpu_nodes):,} on the CPU")
        yield from _lines("On the CPU", found.cpu_nodes, verbose)
    if found.cpu_difference is not None:
        yield _line("From CPU", f"the outputs are {number(found.cpu_difference)} away, relative to their size")
    yield from _lines("Warning", found.warnings, True)


def _output(output: records.OutputReport) -> str:
    parts = [f"{output.name} {output.dtype}{_shape(output.shape)}"]
    if output.std is not None:
        parts.append(f"std {number(output.std)}, peak {number(output.peak)}")
    if output.source_shape not in (None, output.shape):
        parts.append(f"the source's is {_shape(output.source_shape)}")
    if output.change is not None:
        parts.append(f"moved by {_percent(output.change)}")
    return ", ".join(parts)
