"""The errors that a user can fix. Any other exception is a bug."""

from collections.abc import Iterable

NAMES_SHOWN = 3


class OnnxInitError(Exception):
    """Bad input, a failed verification or nothing to change. The message names the cause and the next step.

    Example: `with contextlib.suppress(onnxinit.OnnxInitError): onnxinit.reinit("absent.onnx")`
    """

    result: object = None  # what had been found by then, if anything
    with_flags: str | None = None  # the message for the command line, which has flags in place of arguments


class CannotRunError(OnnxInitError):
    """ONNX Runtime cannot load the model here, or cannot run it on the inputs at hand.

    Example: `with contextlib.suppress(onnxinit.CannotRunError): onnxinit.signal("model.onnx")`
    """


def wrong_type(argument: str, value: object, wanted: str) -> OnnxInitError:
    return OnnxInitError(f"`{argument}` cannot take this {type(value).__name__}. Pass {wanted}.")


def some(names: Iterable[str], most: int = NAMES_SHOWN) -> str:
    """Quote the first few names and count the rest."""
    listed = list(dict.fromkeys(names))
    shown = ", ".join(map(repr, listed[:most]))
    return shown if len(listed) <= most else f"{shown} and {len(listed) - most} more"


def first_line(error: BaseException) -> str:
    """Of another library's error, to quote within a sentence."""
    return str(error).partition("\n")[0].rstrip(".")
