"""Where the heavy algebra runs, and where large intermediate results wait."""

from __future__ import annotations

import tempfile
from dataclasses import dataclass

import numpy as np

from onnx_opt.rewriter.errors import OnnxOptError
from onnx_opt.rewriter.ir.dtypes import Array
from onnx_opt.rewriter.ops.registry import XP, Value

_SMALLEST_MAPPED = 4 << 20


@dataclass(frozen=True)
class Workspace:
    """`xp` is NumPy or CuPy. NumPy's ufuncs take the arrays of either, but never a mixture."""

    xp: XP = np

    @property
    def is_host(self) -> bool:
        return self.xp is np

    def put(self, array: Array) -> Value:
        return self.xp.asarray(array)

    def get(self, value: Value) -> Array:
        return np.asarray(value if self.is_host else value.get())

    def matmul(self, a: Array, b: Array) -> Array:
        return self.get(self.put(a) @ self.put(b))

    def gram(self, rows: Array) -> Array:
        """The products of each pair of columns."""
        matrix = self.put(rows)
        return self.get(matrix.swapaxes(-1, -2) @ matrix)


HOST = Workspace()


def file_backed(array: Array) -> Array:
    """A writable copy. A large one lives in a temporary file, which the system can page out."""
    if array.nbytes < _SMALLEST_MAPPED:
        return array.copy()
    try:
        with tempfile.TemporaryFile() as file:
            file.write(np.ascontiguousarray(array).data)
            file.flush()
            return np.asarray(np.memmap(file, array.dtype, "r+", shape=array.shape))
    except OSError as error:
        raise OnnxOptError(
            f"cannot keep the statistics in {tempfile.gettempdir()} ({error.strerror}); "
            "set TMPDIR to a folder with more space"
        ) from error
