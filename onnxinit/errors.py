"""The errors that a user can fix. Any other exception is a bug."""

from collections.abc import Iterable

NAMES_SHOWN = 3


class OnnxInitError(Exception):
    """Bad input, a failed verification or nothing to change. The message names the cause and the next step.

    Example: `with contextlib.suppress(onnxinit.OnnxInitError): onnxinit.reinit("absent.onnx")`
    """

    result: object = None  # what had been found by then, if anything


class CannotRunError(OnnxInitError):
    """ONNX Runtime cannot load the model here, or cannot run it on the inputs at hand.

    Example: `with contextlib.suppress(onnxinit.CannotRunError): onnxinit.signal("model.onnx")`
    """


def some(names: Iterable[str], most: int = NAMES_SHOWN) -> str:
    """Quote the first few names and count the rest."""
    listed = list(dict.fromkeys(names))
    shown = ", ".join(map(repr, listed[:most]))
    return shown if len(listed) <= most else f"{shown} and {len(listed) - most} more"
