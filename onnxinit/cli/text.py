"""Print lines, tables and JSON. Names from a model stay text: no markup, no control characters."""

import dataclasses
import json
import math
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import click


class Table(NamedTuple):
    headers: Sequence[str]  # one that ends in ">" heads a column of numbers
    rows: Sequence[Sequence[str]]


def plain(text: str) -> str:
    return text if text.isprintable() else "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def number(value: float | None) -> str:
    return "" if value is None else f"{value:.3g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def show(blocks: Iterable[str | Table]) -> None:
    if lines := [plain(block) if isinstance(block, str) else _render(block) for block in blocks]:
        click.echo("\n".join(lines))


def _render(table: Table) -> str:
    """rich measures the cells. Its own Table would wrap or cut names to fit the terminal."""
    from rich.cells import cell_len

    rows = [[header.rstrip(">") for header in table.headers], *([plain(cell) for cell in row] for row in table.rows)]
    columns = []
    for header, cells in zip(table.headers, zip(*rows, strict=True), strict=True):
        lengths = [len(cell) if cell.isascii() else cell_len(cell) for cell in cells]
        width = max(lengths)
        gaps = (" " * (width - length) for length in lengths)
        right = header.endswith(">")
        columns.append([gap + cell if right else cell + gap for gap, cell in zip(gaps, cells, strict=True)])
    head, *lines = ("  ".join(cells).rstrip() for cells in zip(*columns, strict=True))
    return "\n".join([click.style(head, bold=True) if sys.stdout.isatty() else head, *lines, ""])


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
