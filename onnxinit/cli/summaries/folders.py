"""What was done to each file of a folder."""

from typing import Any

from onnxinit.cli.summaries import summarize
from onnxinit.cli.summaries.parts import Blocks, listed, number_lists
from onnxinit.cli.text import Line
from onnxinit.results.checks import FolderResult


def folder(result: FolderResult[Any], verbose: bool) -> Blocks:
    for position, each in enumerate(result.models):
        if position:
            yield ""
        yield Line("Model", str(each.source))
        yield from summarize(each, verbose)
    if result.copied or result.left_out or result.survivors or result.unsearched:
        yield ""
    yield from listed("Copied", result.copied, True)
    yield from listed("Left out", result.left_out, verbose)
    if result.anonymized:
        settings = f", and the keys, numbers and model types in {', '.join(result.copied)}" if result.copied else ""
        yield Line("Remains", f"the names of the files{settings}")
    yield from number_lists(result.number_lists)
    yield from listed("Survivors", [f"{each.name}, in {each.found_in}" for each in result.survivors], verbose)
    yield from listed("Warning", [f"{name} could not be searched." for name in result.unsearched], verbose)
