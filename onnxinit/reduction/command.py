"""The user's own check: a command, or a function."""

import os
import signal
import subprocess
import tempfile
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

import click
import numpy as np
import psutil

from onnxinit.errors import OnnxInitError
from onnxinit.reduction.case import INPUTS_FILE, MODEL_FILE
from onnxinit.reduction.fault import Failure

Command = Sequence[str | os.PathLike[str]]
Function = Callable[[Path, Path], object]  # takes the paths of the model and its inputs

MODEL, INPUTS = "{model}", "{inputs}"
SENTENCE_WORDS = 3  # A frame has at most "at" and a function's name.
MAX_OUTPUT_BYTES = 1 << 24  # of each stream, from its end


def require_usable(command: Command) -> None:
    if isinstance(command, str | bytes | os.PathLike):
        raise OnnxInitError(f"The command runs with no shell. Pass a list, such as ['converter', '{MODEL}'].")
    if not any(MODEL in os.fspath(word) for word in command):
        raise OnnxInitError(f"The command would never see the model. Put {MODEL} where it takes the model's path.")


def run_command(command: Command, timeout: float, folder: Path) -> Failure | None:
    words = [os.fspath(word) for word in command]
    words = [word.replace(MODEL, str(folder / MODEL_FILE)).replace(INPUTS, str(folder / INPUTS_FILE)) for word in words]
    # Files, since a pipe stays open for as long as any process that the command has left behind.
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        try:
            process = subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr)
        except OSError as error:
            raise OnnxInitError(
                f"Cannot run {words[0]!r}: {error.strerror}. Check that it is installed and on the PATH, and give "
                "each argument as a word of its own."
            ) from error
        code = _wait(process, timeout)
        printed, errors = _tail(stdout), _tail(stderr)
    output = "\n".join(filter(None, [printed, errors]))
    if code is None:
        return Failure(f"a timeout after {timeout:g} s", output, "")
    if code < 0:  # Only an abort has last words. Before any other crash, the last line is whatever came last.
        name = signal.strsignal(-code) or f"signal {-code}"
        return Failure(f"a crash ({name})", output, _headline(errors) if -code == signal.SIGABRT else "")
    return Failure(f"exit status {code}", output, _headline(output)) if code else None


def call_function(function: Function, folder: Path) -> Failure | None:
    """It fails by raising an exception, or by returning False."""
    try:
        result = function(folder / MODEL_FILE, folder / INPUTS_FILE)
    except Exception as error:
        output = "".join(traceback.format_exception_only(error)).strip()
        return Failure(f"an exception ({type(error).__name__})", output, _headline(output))
    return Failure("a result of False", "", "") if result is False or result is np.False_ else None


def _wait(process: subprocess.Popen[bytes], timeout: float) -> int | None:
    """Return None if the time ran out. Then, as on Ctrl-C, it is killed with its children."""
    try:
        return process.wait(timeout)
    except subprocess.TimeoutExpired:
        return None
    finally:
        if process.poll() is None:
            with suppress(psutil.Error):
                children = psutil.Process(process.pid).children(recursive=True)
                process.kill()
                for child in children:
                    with suppress(psutil.Error):
                        child.kill()
            process.wait()


def _tail(file: IO[bytes]) -> str:
    """Without the codes that colour it."""
    file.seek(max(file.seek(0, os.SEEK_END) - MAX_OUTPUT_BYTES, 0))
    return click.unstyle("\n".join(file.read().decode(errors="replace").splitlines())).strip()


def _headline(text: str) -> str:
    """The last line with a message. A stack trace may follow it, whose frames are indented and are no sentences."""
    for line in reversed(text.splitlines()):
        is_sentence = sum(word.isalpha() for word in line.split()) >= SENTENCE_WORDS
        if is_sentence or (line[:1].isalpha() and not line.rstrip().endswith(":")):
            return line.strip()
    return ""
