"""The options that commands share, and the forms in which people type them."""

import glob
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from onnxinit.cli import completion
from onnxinit.draw.rules import DEFAULT_SLOPE, FACTOR_TYPES, FAN_RULES, RND_TYPES, SCHEMES, spelled
from onnxinit.errors import OnnxInitError
from onnxinit.runtime.devices import parse_device

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

Command = TypeVar("Command", bound=Callable[..., Any])
_SHAPE = re.compile(r"(?:(.*)[:=])?\s*[\[(]?\s*((?:\d+(?:\s*[,xX×\s]\s*\d+)*)?)[\s,]*[\])]?", re.DOTALL)  # noqa: RUF001
_WORDS = {"true": 1, "false": 0}


class Word(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    """One of a few words, in any letter case and by any of its usual names."""

    name = "word"

    def __init__(self, choices: tuple[str, ...]) -> None:
        self.choices = choices

    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str:
        return "|".join(self.choices)

    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list["CompletionItem"]:
        from click.shell_completion import CompletionItem

        return [CompletionItem(word) for word in completion.starting_with(incomplete.lower(), self.choices)]

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        try:
            return spelled(value, self.choices)
        except OnnxInitError as error:
            self.fail(str(error), param, ctx)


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


def _group(*options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def flag(*names: str, help: str) -> Callable[[Command], Command]:
    return click.option(*names, is_flag=True, help=help)


def globs(*names: str, **settings: Any) -> Callable[[Command], Command]:
    return click.option(*names, multiple=True, metavar="GLOB", shell_complete=completion.names, **settings)


def _none_if_absent(ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> tuple[str, ...] | None:
    return texts or None


PATH = UserPath(path_type=Path, readable=False)
model = click.argument("model", type=PATH)
models = click.argument("models", metavar="MODEL...", type=PATH, nargs=-1, required=True, callback=_expand_wildcards)
rule = _group(
    flag("--kaiming", help="He et al.: gaussian, in, 2."),
    click.option("--scheme", type=Word(tuple(SCHEMES)), metavar="NAME", help=f"A preset: {', '.join(SCHEMES)}."),
    click.option("--rnd-type", type=Word(RND_TYPES), help="The distribution.  [default: uniform]"),
    click.option("--factor-type", type=Word(FACTOR_TYPES), help="The fan to divide by.  [default: avg]"),
    click.option("--magnitude", type=float, metavar="X", help="scale = sqrt(X / fan).  [default: 3]"),
    click.option(
        "--fan-rule", type=Word(FAN_RULES), default="shape", help="MXNet's fans (the default), or the true ones."
    ),
)
slope = click.option(
    "--slope", type=float, default=DEFAULT_SLOPE, show_default=True, metavar="A", help="PRelu's slope."
)
channel_shared = flag("--channel-shared", help="One slope a Relu, not one a channel.")
choice = _group(
    globs("--only", callback=_none_if_absent, help="Change only tensors or nodes with such names."),
    globs("--keep", help="Leave tensors or nodes with such names as they are."),
    click.option(
        "--op-type",
        "op_types",
        multiple=True,
        metavar="Conv,Gemm",
        callback=_none_if_absent,
        shell_complete=completion.op_types,
        help="Change only layers of these types.",
    ),
)
tensors = _group(
    choice,
    globs("--learned", help="Treat these as learned, though they look fixed."),
    flag("--without-data", help="Do without a data file that is missing."),
)
running = _group(
    click.option("--device", default="auto", metavar="NAME[:N]", callback=_device, shell_complete=completion.devices,
                 help="auto, cpu, or any installed provider: cuda, tensorrt, webgpu..."),
    click.option("--input-shape", "input_shapes", multiple=True, metavar="x:1,3,224,224", callback=_shapes,
                 shell_complete=completion.input_shapes, help="The shape of a made-up input."),
    click.option("--input", "inputs", multiple=True, metavar="x=data.npy|sr=16000|all.npz", callback=_inputs,
                 type=click.Path(readable=False), help="A real input, or a test_data_set folder."),
)  # fmt: skip
writing = _group(
    click.option(
        "--verify/--no-verify", default=True, help="Run the result before it is published.  [default: verify]"
    ),
    click.option(
        "-o",
        "--output",
        type=UserPath(readable=False),
        metavar="PATH",
        help="Where to write.  [default: beside MODEL]",
    ),
    flag("--dry-run", help="Show the plan, and write nothing."),
)
anonymize = flag("--anonymize", help="Replace every name but those of inputs and outputs, and drop all metadata.")
external_data = flag("--external-data", help="Put the weights in FILE.data.")
printing = _group(
    flag("--json", "as_json", help="Print the result as JSON."),
    flag("-q", "--quiet", help="Print only errors."),
    flag("-v", "--verbose", help="Print a row for every item."),
)
