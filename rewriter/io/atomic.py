"""Files that appear whole or not at all."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from onnx_opt.rewriter.errors import OnnxOptError


def draft_beside(path: Path) -> Path:
    return path.with_name(f"onnx-opt-{secrets.token_hex(6)}.tmp")


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write a temporary file, and give it the name `path` only if the block succeeds."""
    draft = draft_beside(path)
    try:
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise OnnxOptError(
            f"cannot write {str(path)!r}: {error.strerror}; free some space or choose another path"
        ) from error
    finally:
        if os.path.lexists(draft):
            draft.unlink()
