"""Print lines, tables and JSON. Names from a model stay text: no markup, no control characters.

Lines and tables fit the terminal, or `COLUMNS`. In a pipe they are whole.
"""

import dataclasses
import json
import math
import re
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import click

LABEL_WIDTH = 11
MIN_WIDTH = 40  # Nothing is gained by fitting a narrower terminal.
MIN_NAME_WIDTH = 26  # still shows how a name starts and how it ends
GAP, CUT = "  ", ".."
_NUMBER = re.compile(r"\d+")


class Line(NamedTuple):
    label: str
    text: str
    exact: str = ""  # is never broken or shortened, since it will be copied. `text` follows if there is room.


class Table(NamedTuple):
    headers: Sequence[str]  # One that ends in ">" heads numbers, and one in "~" text that may be shortened.
    rows: Sequence[Sequence[str]]
    spare: Sequence[str] = ()  # the columns to leave out, in this order, until it fits


Block = str | Line | Table


def plain(text: str) -> str:
    return text if text.isprintable() else "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def number(value: float | None) -> str:
    return "" if value is None else f"{value:.3g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def show(blocks: Iterable[Block]) -> None:
    width = max(shutil.get_terminal_size((sys.maxsize, 0)).columns, MIN_WIDTH)
    if lines := [line for block in blocks for line in _render(block, width)]:
        click.echo("\n".join(lines))


def _render(block: Block, width: int) -> Iterable[str]:
    if isinstance(block, Table):
        return _table(block, width)
    if isinstance(block, str):
        return _wrapped(plain(block), width)
    text, exact, room = plain(block.text), plain(block.exact), width - LABEL_WIDTH
    lines = [exact + text * (_cells(exact + text) <= room)] if exact else _wrapped(text, room)
    return [f"{'' if position else block.label:<{LABEL_WIDTH}}{line}" for position, line in enumerate(lines)]


def _cells(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def shortened(text: str, width: int) -> str:
    """Names tend to differ at their ends, so the middle goes, but for a layer's number."""
    for kept in range(width, -1, -1) if _cells(text) > width else ():
        head, tail = kept // 4, len(text) - (kept - kept // 4)
        numbers = (found[0] for found in _NUMBER.finditer(text) if head <= found.start() and found.end() <= tail)
        cut = CUT.join([text[:head], *islice(numbers, 1), text[tail:]])
        if _cells(cut) <= width:
            return cut
    return text


def _wrapped(text: str, width: int) -> list[str]:
    if _cells(text) <= width:
        return [text]
    lines: list[str] = []
    for word in (shortened(word, width) for word in text.split()):
        if lines and _cells(lines[-1]) + 1 + _cells(word) <= width:
            lines[-1] += f" {word}"
        else:
            lines.append(word)
    return lines


def _table(table: Table, width: int) -> Iterator[str]:
    """rich's own Table cuts names at their ends, and takes seconds for thousands of rows."""
    rows = [[header.rstrip(">~") for header in table.headers], *([plain(cell) for cell in row] for row in table.rows)]
    cells = dict(zip(table.headers, zip(*rows, strict=True), strict=True))
    widths = _fitted({header: max(map(_cells, column)) for header, column in cells.items()}, table.spare, width)
    columns = [[_padded(cell, each, header.endswith(">")) for cell in cells[header]] for header, each in widths.items()]
    head, *lines = (GAP.join(row).rstrip() for row in zip(*columns, strict=True))
    yield click.style(head, bold=True) if sys.stdout.isatty() else head
    yield from lines
    if left_out := [header.rstrip(">~") for header in cells if header not in widths]:
        yield from _wrapped(f"A wider terminal or a pipe also shows: {', '.join(left_out)}.", width)
    yield ""


def _fitted(widths: dict[str, int], spare: Sequence[str], room: int) -> dict[str, int]:
    """Leave out spare columns until the names have their least width, and give them what room there is."""

    def capped(most: int) -> dict[str, int]:
        return {header: min(each, most) if header.endswith("~") else each for header, each in widths.items()}

    def fits(most: int) -> bool:
        return sum(capped(most).values()) + len(GAP) * (len(widths) - 1) <= room

    for name in spare:
        if not fits(MIN_NAME_WIDTH):
            widths = {header: each for header, each in widths.items() if header.rstrip(">~") != name}
    return capped(next(filter(fits, range(min(max(widths.values()), room), 0, -1)), MIN_NAME_WIDTH))


def _padded(cell: str, width: int, is_right: bool) -> str:
    cell = shortened(cell, width)
    gap = " " * (width - _cells(cell))
    return gap + cell if is_right else cell + gap


def to_json(result: object, error: str | None = None) -> str:
    data = _plain_data(result)
    if error is not None:
        data = {"error": error} | ({"results": data} if isinstance(data, list) else data or {})
    return json.dumps(data, allow_nan=False)


def _plain_data(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Path):
        return str(value)
    if dataclasses.is_dataclass(value):
        value = {name: field for name, field in vars(value).items() if name != "model"}
    if isinstance(value, dict):
        return {str(name): _plain_data(field) for name, field in value.items()}
    return [_plain_data(item) for item in value]
