"""Stop promptly on Ctrl-C or SIGTERM, and leave no temporary folder, even in the middle of a native call."""

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from onnxinit.storage.scratch import remove_all

GRACE_SECONDS = 0.3  # for the main thread to unwind by itself


@contextmanager
def prompt() -> Iterator[None]:
    """Python handles a signal only between bytecodes, and ONNX Runtime or LAPACK can take minutes to return."""
    reader, writer = socket.socketpair()
    writer.setblocking(False)

    def watch() -> None:
        if reader.recv(1):
            time.sleep(GRACE_SECONDS)
            remove_all()
            sys.stderr.write("\x1b[?25h" * sys.stderr.isatty() + "\nAborted!\n")  # A progress bar hides the cursor.
            os._exit(1)

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.set_wakeup_fd(writer.fileno())
    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        signal.set_wakeup_fd(-1)
        writer.close()
