"""The summary of `reduce`."""

from collections import Counter

from onnxinit.cli.summaries.parts import Blocks, listed
from onnxinit.cli.text import Line, counted
from onnxinit.results.reports import Noise, ReduceResult

_DISCLOSED: dict[Noise, str] = {
    "plain": "noise that shows nothing of the real values",
    "sized": "noise that shows each tensor's size, to a power of two, and whether it has one sign",
    "like source": "noise that shows each channel's rough statistics, as --like-source does",
}


def reduce(result: ReduceResult, verbose: bool) -> Blocks:
    operators = (name if count == 1 else f"{count} {name}" for name, count in Counter(result.operators).items())
    cut = f"{counted(result.source_nodes, 'node')} to {len(result.operators):,} in {counted(result.checks, 'check')}"
    yield Line("Fault", result.fault)
    yield Line("Cut", f"{cut}: {', '.join(operators)}")
    if result.is_interrupted:
        yield Line("Stopped", "early, so a smaller model may fail too")
    yield Line("Values", _DISCLOSED[result.noise])
    yield from listed("Real", result.kept, True)
    yield Line("Remains", "the operators, their settings and constants, the shapes, and the output of the check")
    yield Line("Wrote", f", {counted(result.size_bytes, 'byte')}: {', '.join(result.members)}", str(result.output))
    if verbose:
        yield from listed("Names", [f"{new} was {old}" for new, old in result.names.items()], True)
