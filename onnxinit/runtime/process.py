"""Whether the process belongs to onnxinit's command line, which alone may change what the whole process shares."""

import threading

_CLAIMED = threading.Event()


def claim() -> None:
    _CLAIMED.set()


def is_ours() -> bool:
    return _CLAIMED.is_set()
