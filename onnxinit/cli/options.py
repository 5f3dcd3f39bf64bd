"""Make flags of the options, and read their values in the ways that people type them."""

import glob
import os
import re
from collections.abc import Callable
from dataclasses import Field, fields
from pathlib import Path
from types import NoneType
from typing import TYPE_CHECKING, Any, Literal, get_args, get_origin

import click

from onnxinit.cli import completion
from onnxinit.cli.sections import SectionedOption
from onnxinit.draw.rules import spelled
from onnxinit.errors import OnnxInitError
from onnxinit.options import Description, Group, flag_of
from onnxinit.runtime.devices import parse_device

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

_SHAPE = re.compile(r"(?:(.*)[:=])?\s*[\[(]?\s*((?:\d+(?:\s*[,xX×\s]\s*\d+)*)?)[\s,]*[\])]?", re.DOTALL)  # noqa: RUF001
_WORDS = {"true": 1, "false": 0}

type Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


class Word(click.ParamType[str]):
    """One of a few words, in any letter case and by any of its usual names."""

    name = "word"

    def __init__(self, choices: tuple[str, ...]) -> None:
        self.choices = choices

    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str:
        return "|".join(self.choices)

    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list[CompletionItem]:
        from click.shell_completion import CompletionItem

        return [CompletionItem(word) for word in completion.starting_with(incomplete.lower(), self.choices)]

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        try:
            return spelled(value, self.choices)
        except OnnxInitError as error:
            self.fail(str(error), param, ctx)


class Share(click.ParamType[float]):
    """A number such as 0.05, or a percentage such as 5%."""

    name = "share"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> float:
        text = value.strip()
        try:
            return float(text[:-1]) / 100 if text.endswith("%") else float(text)
        except ValueError:
            self.fail(f"{value!r} is not a share. Pass one such as 0.05 or 5%.", param, ctx)


def _device(ctx: click.Context, param: click.Parameter, text: str) -> str:
    try:
        parse_device(text)
    except OnnxInitError as error:
        raise click.BadParameter(str(error)) from error
    return text


class UserPath(click.Path):
    """Windows' shells leave a leading ~ to the program. The library says what is wrong with a path."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return super().convert(os.path.expanduser(value), param, ctx)  # noqa: PTH111 - Path drops a trailing slash


def _expand_wildcards(ctx: click.Context, param: click.Parameter, paths: tuple[Path, ...]) -> tuple[Path, ...]:
    """Windows' shells leave those to the program too."""
    expanded: list[Path] = []
    for path in paths:
        matches = sorted(glob.glob(str(path))) if os.name == "nt" and not os.path.lexists(path) else []  # noqa: PTH207
        expanded += [Path(match) for match in matches] or [path]
    return tuple(expanded)


def _shapes(ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> dict[str, list[int]]:
    shapes: dict[str, list[int]] = {}
    for text in texts:
        if not (match := _SHAPE.fullmatch(text.strip())):
            raise click.BadParameter(f"{text!r} is not a name and sizes, such as x:1,3,224,224.")
        shapes[_once((match[1] or "").strip(), shapes)] = [int(size) for size in re.findall(r"\d+", match[2])]
    return shapes


def _inputs(ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> dict[str, Any]:
    inputs: dict[str, Any] = {}
    for text in texts:
        name, separator, value = text.partition("=") if "=" in text else text.rpartition(":")
        if not separator or os.path.exists(text):  # noqa: PTH110 - Path.exists raises on a long list of numbers
            name, value = "", text
        words = [word.lower() for word in re.split(r"[,\s]+", value.strip("[]() ")) if word]
        try:
            numbers = [_WORDS[word] if word in _WORDS else _number(word) for word in words]
        except ValueError:
            numbers = []
        inputs[_once(name.strip(), inputs)] = numbers or re.sub(
            "^~(?=[/\\\\])", lambda _: str(Path.home()), value.strip()
        )
    return inputs


def _once(name: str, given: dict[str, Any]) -> str:
    if name in given:
        raise click.BadParameter(f"{name!r} is given twice." if name else "Only one may be given without a name.")
    return name


def _number(word: str) -> float:
    return int(word) if word.lstrip("+-").isdecimal() and len(word) < 19 else float(word)


def _group(*options: Callable[[Any], Any]) -> Decorator:
    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def _none_if_absent(ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> tuple[str, ...] | None:
    return texts or None


# The options whose values are not plain flags, numbers or words
_PARSING: dict[str, dict[str, Any]] = {
    "only": {"multiple": True, "callback": _none_if_absent, "shell_complete": completion.names},
    "keep": {"multiple": True, "shell_complete": completion.names},
    "learned": {"multiple": True, "shell_complete": completion.names},
    "op_types": {"multiple": True, "callback": _none_if_absent, "shell_complete": completion.op_types},
    "device": {"default": "auto", "callback": _device, "shell_complete": completion.devices},
    "tolerance": {"type": Share()},
    "agreement": {"type": Share()},
    "input_shapes": {"multiple": True, "callback": _shapes, "shell_complete": completion.input_shapes},
    "inputs": {"multiple": True, "callback": _inputs, "type": click.Path(readable=False)},
}


def of(group: type[Group], *names: str) -> Decorator:
    """The flags for a group of onnxinit/options.py, or for those of its options that are named."""
    chosen = [each for each in fields(group) if each.metadata and (not names or each.name in names)]
    return _group(*(_from_field(each, group.section) for each in chosen))


def _from_field(field: Field[Any], section: str) -> Decorator:
    description: Description = field.metadata["description"]
    declaration = flag_of(field.name)
    settings: dict[str, Any]
    if field.name in _PARSING:
        settings = _PARSING[field.name]
    elif field.type is bool and field.default:
        declaration += f"/--no-{declaration.removeprefix('--')}"
        settings = {"default": True}
    elif field.type is bool:
        settings = {"is_flag": True}
    else:
        settings = {"type": _click_type(field.type), "default": field.default}
    section = description.section or section
    return option(
        declaration, field.name, section=section, help=description.help, metavar=description.metavar, **settings
    )


def _click_type(annotation: Any) -> Any:
    """For a number, a string or a Literal, which may be joined with None."""
    if NoneType in get_args(annotation):
        annotation = get_args(annotation)[0]
    return Word(get_args(annotation)) if get_origin(annotation) is Literal else annotation


def option(*declarations: str, section: str = "Output", **settings: Any) -> Decorator:
    return click.option(*declarations, cls=SectionedOption, section=section, **settings)


PATH = UserPath(path_type=Path, readable=False)
model = click.argument("model", type=PATH)
models = click.argument("models", metavar="MODEL...", type=PATH, nargs=-1, required=True, callback=_expand_wildcards)
output = option(
    "-o", "--output", type=UserPath(readable=False), metavar="PATH", help="Where to write.  [default: beside MODEL]"
)
printing = _group(
    option("--json", "as_json", is_flag=True, help="Print the result as JSON."),
    option("-q", "--quiet", is_flag=True, help="Print only errors."),
    option("-v", "--verbose", is_flag=True, help="Print a row for every item."),
)
