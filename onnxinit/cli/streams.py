"""Keep standard output for the result alone, and end well when it is closed or full."""

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

STDOUT = 1


def reserve_stdout() -> None:
    """Native code, such as onnx's checker, prints to the descriptor. So the result gets a copy, and that gets nothing.

    A closed stream is opened for reading: no file can then take its number, and printing to it fails.
    """
    while (spare := os.open(os.devnull, os.O_RDONLY)) <= 2:
        pass
    os.close(spare)
    encoding = sys.stdout.encoding if sys.stdout else "utf-8"
    sys.stdout = os.fdopen(os.dup(STDOUT), "w", encoding=encoding, errors="backslashreplace")
    sys.__stdout__ = sys.stdout  # type: ignore[misc]  # which is asked for the terminal's size
    with Path(os.devnull).open("w") as nothing:
        os.dup2(nothing.fileno(), STDOUT)


def give_up(error: OSError) -> NoReturn:
    with suppress(OSError):
        os.write(2, f"Error: Cannot print the result: {error.strerror}. Send it elsewhere, or pass -q.\n".encode())
    os._exit(1)  # A plain exit would try to flush the stream again.
