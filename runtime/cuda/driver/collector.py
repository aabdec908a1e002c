"""Decides when Python's garbage collector runs."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def collect_now() -> None:
    """Compiling leaves so many new objects that a full collection is due, which would stall some later request."""
    if gc.isenabled():
        gc.collect()
