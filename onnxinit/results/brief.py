"""How a result prints."""

from collections.abc import Sized
from dataclasses import fields

LONGEST_FIELD = 160  # characters in a repr, which is two lines


class Brief:
    """A result prints in a few lines. Its repr leaves out empty fields, and counts the items of long ones."""

    def __repr__(self) -> str:
        values = ((each.name, getattr(self, each.name)) for each in fields(self) if each.repr)  # type: ignore[arg-type]
        shown = (f"{name}={_brief(value)}" for name, value in values if value not in (None, (), {}))
        return f"{type(self).__name__}({', '.join(shown)})"


def _brief(value: object) -> str:
    text = repr(value)
    if len(text) <= LONGEST_FIELD or not isinstance(value, Sized):
        return text
    return f"{text[:LONGEST_FIELD]}..." if isinstance(value, str) else f"<{len(value)} items>"
