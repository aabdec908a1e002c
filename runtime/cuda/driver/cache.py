"""Compiled kernels and tuning results on disk. Entries are disposable: a damaged one is made again."""

from __future__ import annotations

import contextlib
import hashlib
import os
from pathlib import Path

_VERSION = 2
_DIGEST_BYTES = 32


class DiskCache:
    """`context` names whatever the entries depend on besides their keys, such as the GPU and the libraries."""

    def __init__(self, kind: str, context: str) -> None:
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        self._folder = Path(os.environ.get("ONNX_OPT_CACHE") or Path(home, "onnx-opt"), kind)
        self._context = f"{_VERSION}\n{context}\n"

    def get(self, key: str) -> bytes | None:
        try:
            stored = self._path(key).read_bytes()
        except OSError:
            return None
        digest = stored[:_DIGEST_BYTES]
        value = stored[_DIGEST_BYTES:]
        return value if hashlib.sha256(value).digest() == digest else None

    def put(self, key: str, value: bytes) -> None:
        """Renaming keeps concurrent writers apart. A cache that cannot be written only costs time."""
        path = self._path(key)
        draft = path.with_suffix(f".{os.urandom(6).hex()}")
        with contextlib.suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            try:
                draft.write_bytes(hashlib.sha256(value).digest() + value)
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)

    def _path(self, key: str) -> Path:
        return self._folder / hashlib.sha256((self._context + key).encode()).hexdigest()[:40]
