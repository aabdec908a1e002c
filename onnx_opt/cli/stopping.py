"""Ends the command on SIGTERM, promptly and with nothing half-written."""

from __future__ import annotations

import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_EXIT_CODE = 128 + signal.SIGTERM
_GRACE_SECONDS = 0.5
_SHOW_CURSOR = b"\x1b[?25h\n"


@contextmanager
def stopping_on_sigterm() -> Iterator[None]:
    """The signal becomes an exception, so that the usual clean-up runs.

    Python raises it only between its own steps, and one call into NumPy or ONNX Runtime can take minutes. So a thread
    also hears of the signal, and ends the process if the exception has not been raised soon after.
    """
    noticed = threading.Event()

    def stop(*_: object) -> None:
        noticed.set()
        sys.exit(_EXIT_CODE)

    reader, writer = socket.socketpair()
    writer.setblocking(False)
    threading.Thread(target=_watch, args=(reader, noticed), daemon=True).start()
    previous_handler = signal.signal(signal.SIGTERM, stop)
    previous_descriptor = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
    try:
        yield
    finally:
        signal.set_wakeup_fd(previous_descriptor)
        signal.signal(signal.SIGTERM, previous_handler)
        writer.close()


def _watch(reader: socket.socket, noticed: threading.Event) -> None:
    with reader:
        while numbers := reader.recv(64):
            if signal.SIGTERM in numbers and not noticed.wait(_GRACE_SECONDS):
                _exit_now()


def _exit_now() -> None:
    # Until that module is imported, nothing has been written.
    if atomic := sys.modules.get("onnx_opt.rewriter.io.atomic"):
        atomic.remove_unfinished()
    if os.isatty(2):
        os.write(2, _SHOW_CURSOR)  # which a progress bar has hidden
    os._exit(_EXIT_CODE)
