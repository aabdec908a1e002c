"""Files that appear whole or not at all."""

import os
import secrets
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from onnx_opt.rewriter.errors import OnnxOptError

_UNFINISHED: set[Path] = set()
_POLL_SECONDS = 0.05


def require_writable(path: Path) -> None:
    """Refuse a path that cannot take a file, before the work that leads to it."""
    if os.path.isdir(path):
        raise OnnxOptError(f"cannot write {str(path)!r}: it is a folder; add a file name")
    if not os.path.isdir(path.parent):
        raise OnnxOptError(f"cannot write {str(path)!r}: its folder does not exist; create it or choose another path")


def write_failure(path: Path, error: OSError) -> OnnxOptError:
    return OnnxOptError(f"cannot write {str(path)!r}: {error.strerror}; free some space or choose another path")


def is_stream(path: Path) -> bool:
    """Whether this is a device, a pipe or an open descriptor, which is written to and never replaced."""
    is_descriptor = os.path.abspath(path).startswith(("/dev/std", "/dev/fd/"))
    return is_descriptor or (os.path.exists(path) and not os.path.isfile(path))


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write a temporary file, and give it the name `path` only if the block succeeds."""
    require_writable(path)
    draft = path.with_name(f"onnx-opt-{secrets.token_hex(6)}.tmp")
    try:
        if is_stream(path):
            with path.open("wb") as file:
                yield file
            return
        with unfinished(draft), draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if path.is_file() and not path.is_symlink():
            shutil.copymode(path, draft)
        draft.replace(path)
    except OSError as error:
        raise write_failure(path, error) from error
    finally:
        if os.path.lexists(draft):
            draft.unlink()


@contextmanager
def unfinished(path: Path) -> Iterator[None]:
    """Meanwhile, `remove_unfinished` removes this file or folder."""
    _UNFINISHED.add(path)
    try:
        yield
    finally:
        _UNFINISHED.discard(path)


def remove_unfinished() -> None:
    """For a process that is about to end without unwinding."""
    for path in list(_UNFINISHED):
        with suppress(OSError):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()


@contextmanager
def sole_writer(path: Path) -> Iterator[None]:
    """Wait until no other thread or process holds this for `path`. The system frees the lock if its holder dies."""
    with ExitStack() as stack:
        with suppress(OSError):  # a file system without locks, or a folder that the write will refuse by itself
            if sys.platform == "win32":
                while True:
                    try:
                        descriptor = os.open(f"{path}.lock", os.O_CREAT | os.O_EXCL | os.O_TEMPORARY)
                        break
                    except FileExistsError:
                        time.sleep(_POLL_SECONDS)
                stack.callback(os.close, descriptor)
            else:
                import fcntl

                descriptor = os.open(path.parent, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
