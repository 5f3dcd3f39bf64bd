"""Start the worker process, and hold each request to a budget of time and memory.

This imports nothing heavy, so the command line can start the worker while it is itself still importing.
"""

import os
import pickle
import queue
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from onnxinit import machine
from onnxinit.errors import CannotRunError, OnnxInitError

POLL_SECONDS = 0.05
PATIENT_SECONDS = 0.25  # A shorter request cannot fill gigabytes, and is spared the import of psutil.
RESERVE = 0.05  # of the machine's or the container's memory, which a run may never take
_LOCAL = threading.local()


class Budget(NamedTuple):
    seconds: float
    memory_bytes: float = float("inf")


class OutOfTimeError(CannotRunError):
    pass


class OutOfMemoryError(CannotRunError):
    pass


class CrashError(CannotRunError):
    pass


class Worker:
    """One child process. Once it has been stopped or has crashed, its sessions are gone and `worker()` starts anew."""

    def __init__(self) -> None:
        self.parent = os.getpid()
        self.log = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as the process
        paths = os.pathsep.join(os.path.abspath(path) for path in sys.path if path)  # noqa: PTH100
        self.process = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("worker.py")],
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self.log, cwd=Path(sys.executable).anchor,
            env=os.environ | {"PYTHONPATH": paths, "OPENBLAS_NUM_THREADS": "1"},
        )  # fmt: skip
        self.replies: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
        threading.Thread(target=_listen, args=(self.process, self.replies), daemon=True).start()
        self.stop = weakref.finalize(self, _stop, self.process, self.log, self.parent)

    @property
    def is_alive(self) -> bool:
        return self.parent == os.getpid() and self.process.poll() is None

    def call(self, budget: Budget, method: str, *arguments: object) -> Any:
        assert self.process.stdin
        try:
            with suppress(OSError):  # It has died, which the reply says.
                pickle.dump((method, arguments), self.process.stdin, pickle.HIGHEST_PROTOCOL)
                self.process.stdin.flush()
            status, reply = self._wait(budget)
        except BaseException:  # On Ctrl-C too, since its reply would answer the next request.
            self.stop()
            raise
        if status == "broken":
            raise OnnxInitError(
                f"ONNX Runtime does not import ({reply}). Uninstall onnxruntime and onnxruntime-gpu, and install one."
            )
        if status == "failed":
            raise CannotRunError(reply)
        return reply

    def printed(self) -> str:
        self.log.seek(0)
        return self.log.read().decode(errors="replace")

    def _wait(self, budget: Budget) -> tuple[str, Any]:
        start = time.monotonic()
        while True:
            try:
                status, reply = self.replies.get(timeout=POLL_SECONDS)
            except queue.Empty:
                if (waited := time.monotonic() - start) > budget.seconds:
                    raise OutOfTimeError(f"it did not end within {budget.seconds:.0f} s") from None
                if waited > PATIENT_SECONDS:
                    self._require_memory(budget)
                continue
            if status == "gone":
                raise CrashError(f"ONNX Runtime crashed, with the exit status {self.process.wait()}")
            return status, reply

    def _require_memory(self, budget: Budget) -> None:
        import psutil

        total, available = machine.memory()
        used = 0
        with suppress(psutil.Error):
            process = psutil.Process(self.process.pid)
            processes = [process]
            if sys.platform == "win32":  # A venv's python.exe is only a launcher.
                processes += process.children()
            for each in processes:
                memory = each.memory_info()
                used += memory.rss - getattr(memory, "shared", 0)  # Mapped weights can be dropped and read again.
        is_full = available < RESERVE * total < used
        if used > budget.memory_bytes or is_full:
            raise OutOfMemoryError(f"it takes over {used / 2**30:.1f} GiB of memory")


def worker() -> Worker:
    """Return this thread's worker, which is started when first needed and serves every later call."""
    current: Worker | None = getattr(_LOCAL, "worker", None)
    if current is None or not current.is_alive:
        try:
            current = _LOCAL.worker = Worker()
        except OSError as error:
            raise OnnxInitError(
                f"Cannot start a process for ONNX Runtime: {error.strerror}. Close some programs, and try again."
            ) from error
    return current


def _listen(process: subprocess.Popen[bytes], replies: queue.SimpleQueue[tuple[str, Any]]) -> None:
    assert process.stdout
    try:
        with process.stdout, suppress(EOFError, pickle.UnpicklingError):
            while True:
                replies.put(pickle.load(process.stdout))
    finally:
        replies.put(("gone", None))


def _stop(process: subprocess.Popen[bytes], log: Any, parent: int) -> None:
    if parent == os.getpid():  # A forked copy of the caller leaves it alone.
        process.kill()
        with suppress(OSError):
            assert process.stdin
            process.stdin.close()
        process.wait()
        log.close()
