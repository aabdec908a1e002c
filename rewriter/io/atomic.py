"""Files that appear whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from onnx_opt.rewriter.errors import OnnxOptError


def require_writable(path: Path) -> None:
    """Refuse a path that cannot take a file, before the work that leads to it."""
    if os.path.isdir(path):
        raise OnnxOptError(f"cannot write {str(path)!r}: it is a folder; add a file name")
    if not os.path.isdir(path.parent):
        raise OnnxOptError(f"cannot write {str(path)!r}: its folder does not exist; create it or choose another path")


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
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if path.is_file() and not path.is_symlink():
            shutil.copymode(path, draft)
        draft.replace(path)
    except OSError as error:
        raise OnnxOptError(
            f"cannot write {str(path)!r}: {error.strerror}; free some space or choose another path"
        ) from error
    finally:
        if os.path.lexists(draft):
            draft.unlink()
