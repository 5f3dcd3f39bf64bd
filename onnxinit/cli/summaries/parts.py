"""Pieces that every summary uses."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from onnxinit.cli.text import Block, Line

Blocks = Iterator[Block]

ITEMS_SHOWN = 4  # of a list, without -v


def listed(label: str, texts: Sequence[str], verbose: bool) -> Blocks:
    if not verbose and len(texts) > ITEMS_SHOWN:
        shown = texts[: ITEMS_SHOWN - 1]
        texts = [*shown, f"and {len(texts) - len(shown)} more; -v lists them"]
    for position, text in enumerate(texts):
        yield Line("" if position else label, text)


def number_lists(places: Sequence[str]) -> Blocks:
    texts = [f"{place} holds a list of numbers, which stays. Remove it if it came from training." for place in places]
    yield from listed("Warning", texts, True)


def by_reason(items: Sequence[tuple[str, str | None]], verbose: bool) -> list[str]:
    if verbose:
        return [f"{name}: {reason}" for name, reason in items]
    first = {reason: name for name, reason in reversed(items)}
    counts = Counter(reason for _, reason in items)
    texts = []
    for reason, count in counts.items():
        more = f" and {count - 1} more" if count > 1 else ""
        texts.append(f"{first[reason]}{more}: {reason}")
    return texts


def shape_text(shape: Sequence[int] | None) -> str:
    return "" if shape is None else f"[{','.join(map(str, shape))}]"


def percent(share: float) -> str:
    if share == math.inf:
        return "an unknown amount"
    return f"{100 * share:.3g}%" if share < 9 else f"{share:.3g} times their size"
