"""Indices that come from a model's data. One that is out of range is an error on every device."""

import numpy as np

from onnx_opt.rewriter.ir.dtypes import INT64
from onnx_opt.rewriter.ops.registry import XP, Value


def from_start(xp: XP, indices: Value, size: int) -> Value:
    """Indices into an axis of this size, with the negative ones counted from its end."""
    if checked := getattr(xp, "checked_indices", None):  # traced: the kernel that uses them reports a bad one
        return checked(indices, size)
    indices = indices.astype(INT64)
    if xp is np and indices.view(np.uint64).max(initial=0) < size:  # one pass shows that all are from the start already
        return indices
    if ((indices < -size) | (indices >= size)).any():
        raise IndexError(f"an index is out of range for {size} places")
    return xp.where(indices < 0, indices + size, indices)


def below(xp: XP, numbers: Value, limit: int) -> Value:
    """Numbers that must be at least 0 and less than `limit`."""
    return from_start(xp, xp.where(numbers < 0, limit, numbers.astype(INT64)), limit)
