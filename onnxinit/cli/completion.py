"""What a shell offers for an option's value. Names come from the model, if that was typed first."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click

from onnxinit.errors import OnnxInitError
from onnxinit.runtime.devices import PROVIDERS

if TYPE_CHECKING:
    from onnxinit.graph.nodes import Graph

Completer = Callable[[click.Context, click.Parameter, str], list[str]]


def starting_with(typed: str, words: Iterable[str]) -> list[str]:
    """A shell takes one word a line, so one with a control character is left out."""
    return [word for word in dict.fromkeys(words) if word.startswith(typed) and word.isprintable()]


def devices(ctx: click.Context, param: click.Parameter, typed: str) -> list[str]:
    return starting_with(typed, ("auto", "cpu", *PROVIDERS))


def _from_model(words: Callable[[Graph], Iterable[str]]) -> Completer:
    def complete(ctx: click.Context, param: click.Parameter, typed: str) -> list[str]:
        from onnxinit.graph.index import index
        from onnxinit.storage.load import load

        # While an option lacks its value, Click leaves the arguments before it unparsed.
        given = [*(ctx.params.get("models") or ()), ctx.params.get("model") or "", *ctx.args]
        for path in filter(Path.is_file, map(Path, given)):
            with suppress(OnnxInitError):
                return starting_with(typed, words(index(load(path, without_data=True))))
        return []

    return complete


def _names(graph: Graph) -> list[str]:
    tables = (stored.name for stored, *_ in graph.holdings if stored.size > 1)
    return [*tables, *(node.name for node in graph.nodes if node.proto.name)]


names = _from_model(_names)
op_types = _from_model(lambda graph: (node.op for node in graph.nodes if node.facts.layout))
input_shapes = _from_model(lambda graph: (f"{value.name}:" for value in graph.inputs))
