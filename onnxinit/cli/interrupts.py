"""Stop promptly on Ctrl-C, SIGTERM or SIGHUP, and leave no temporary folder, even in the middle of a native call."""

import os
import signal
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from onnxinit.storage.scratch import remove_all

GRACE_SECONDS = 0.3  # for the main thread to unwind by itself
_FORGIVING = threading.Event()


def forgive_one() -> None:
    """Leave the first Ctrl-C to the library, which then finishes what it has."""
    _FORGIVING.set()


@contextmanager
def prompt() -> Iterator[None]:
    """Python handles a signal only between bytecodes, and LAPACK can take minutes to return."""
    reader, writer = socket.socketpair()
    writer.setblocking(False)

    def watch() -> None:
        received = reader.recv(1)
        if received == bytes([signal.SIGINT]) and _FORGIVING.is_set():
            received = reader.recv(1)
        if received:
            time.sleep(GRACE_SECONDS)
            remove_all()
            with suppress(OSError):  # After SIGHUP the terminal is gone. Otherwise a progress bar hid its cursor.
                show_cursor = b"\x1b[?25h" if os.isatty(2) else b""
                os.write(2, show_cursor + b"\nAborted!\n")
            os._exit(1)

    for number in (signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):  # Windows has no SIGHUP.
        if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, signal.default_int_handler)
    signal.set_wakeup_fd(writer.fileno())
    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        signal.set_wakeup_fd(-1)
        writer.close()
