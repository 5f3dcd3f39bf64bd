"""Have the errors of a public function name its arguments. They are written with the command line's flags."""

import functools
import re
from collections.abc import Callable
from dataclasses import fields

from onnxinit.errors import OnnxInitError
from onnxinit.options import Options, flag_of

_OWN_FLAGS = {
    "-o": "output",
    "--from": "weights",
    "--weights": "weights",
    "--against": "against",
    "--partial": "partial",
}
_QUOTED = r"""(?<!\w)'[^']*'|(?<!\w)"[^"]*\""""  # a name or a path, which stays as it is
_VALUE = rf"{_QUOTED}|\d+(?:\.\d+)?|cpu\b|SOURCE|\S+:[\dN,]*[\dN]"  # The last is a name with a shape.
_FLAG = rf"(?<![\w-])(?P<flag>-o|--[a-z]+(?:-[a-z]+)*)\b(?: (?P<value>{_VALUE}))?"
_COMMAND = r"`(?:onnxinit )?(?P<command>[a-z][a-z-]*) (?P<options>--[^`]*)`"


def public[**Arguments, Result](function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    @functools.wraps(function)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        try:
            return function(*arguments, **keywords)
        except OnnxInitError as error:
            error.with_flags = error.with_flags or str(error)
            error.args = (with_arguments(error.with_flags),)
            raise

    return call


def with_arguments(message: str) -> str:
    """Turn `--keep 'w'` into `keep='w'`, and `reinit --calibrate` into `reinit(calibrate=True)`."""
    return re.sub(f"{_COMMAND}|{_FLAG}|{_QUOTED}", _replace, message)


def _replace(match: re.Match[str]) -> str:
    if match["command"]:
        arguments = filter(None, map(_argument, re.finditer(_FLAG, match["options"])))
        return f"`{match['command'].replace('-', '_')}({', '.join(arguments)})`"
    argument = match["flag"] and _argument(match)
    return f"`{argument}`" if argument else match[0]


def _argument(match: re.Match[str]) -> str | None:
    options = {flag_of(each.name): each for group in fields(Options) for each in fields(group.type)}  # type: ignore[arg-type]
    flag, value = match["flag"], match["value"]
    name = options[flag].name if flag in options else _OWN_FLAGS.get(flag)
    if name == "partial" or (flag in options and options[flag].default is False):
        return f"{name}=True"
    if not name or value in (None, "SOURCE"):
        return name
    if name == "input_shapes":
        input_name, _, sizes = value.rpartition(":")
        return f"{name}={{{input_name!r}: [{sizes.replace(',', ', ')}]}}"
    return f"{name}={value!r}" if value == "cpu" else f"{name}={value}"
