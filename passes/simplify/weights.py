"""When a weight may be changed, and equal weights stored once."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable
from typing import TypeGuard

import numpy as np

from onnx_opt.passes.simplify import forms
from onnx_opt.rewriter import Constant, Pass, Rewriter, Tensor
from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.dtypes import Array
from onnx_opt.rewriter.ir.tensors import Encoded

# Multiplying by more than this may be meant to overflow, as attention masks do.
_LARGEST_FACTOR = 2.0**24
_FLOATS = (dtypes.FLOAT32, dtypes.FLOAT16, dtypes.BFLOAT16, dtypes.FLOAT64)
_MOST_CANCELLATION = 64
_SAMPLED_ELEMENTS = 64


def is_changeable(tensor: Tensor | None, rw: Rewriter) -> TypeGuard[Constant]:
    """Whether this is a dense constant that is small or has one reader, so that a changed copy costs nothing."""
    if not isinstance(tensor, Constant) or isinstance(tensor.stored, Encoded):
        return False
    return tensor.only_user is not None or tensor.values.nbytes <= rw.options.fold_limit


def is_float_weight(tensor: Tensor | None, rw: Rewriter) -> TypeGuard[Constant]:
    return isinstance(tensor, Constant) and tensor.dtype in _FLOATS and is_changeable(tensor, rw)


def along(tensor: Tensor, shape: tuple[object, ...] | None, axis: int) -> Array | None:
    """A constant's elements as a vector, if they vary only along this axis of the shape and do not widen it."""
    if not isinstance(tensor, Constant) or shape is None or len(tensor.shape) > len(shape):
        return None
    values = forms.padded(tensor.values, len(shape))
    fits = values.size == values.shape[axis] and values.size in (1, shape[axis])
    return values.reshape(-1) if fits else None


def scaled(weight: Array, factor: Array) -> Array | None:
    """weight * factor, unless the product leaves the range of the weight's type."""
    if not (np.abs(factor) <= _LARGEST_FACTOR).all():
        return None
    if (factor == 1).all():
        return weight
    wide = weight.dtype if weight.dtype.itemsize >= 4 else dtypes.FLOAT32
    with np.errstate(all="ignore"):
        return _narrowed(weight * factor.astype(wide), weight.dtype)


def summed(first: Array, second: Array, dtype: dtypes.DType) -> Array | None:
    """Two offsets as one, unless they cancel: adding a large number and taking it away again rounds on purpose."""
    with np.errstate(all="ignore"):
        total = first + second
    return (
        _narrowed(total, dtype) if (np.abs(first) <= _MOST_CANCELLATION * np.maximum(1, np.abs(total))).all() else None
    )


def _narrowed(exact: Array, dtype: dtypes.DType) -> Array | None:
    """The values in a type that holds them to within its usual rounding."""
    with np.errstate(all="ignore"):
        result = np.asarray(exact).astype(dtype, copy=False)
    if not np.isfinite(result).all():
        return None
    if dtype == dtypes.FLOAT16 and np.linalg.norm(result - exact) > 2.0**-10 * np.linalg.norm(exact):
        return None
    return result


class MergeDuplicateWeights(Pass):
    name = "merge-duplicate-weights"
    description = "Store equal constants once."

    def run(self, rw: Rewriter) -> None:
        originals = _Originals()
        for node in rw.model.graph.walk():
            for index, tensor in enumerate(node.inputs):
                if _is_plain(tensor) and not rw.keeps(node) and (first := originals.find(tensor)) is not tensor:
                    stale = node.stale
                    node.set_input(index, first)
                    node.stale = stale
                    rw.changes += 1


def _is_plain(tensor: Tensor) -> TypeGuard[Constant]:
    if not isinstance(tensor, Constant) or isinstance(tensor.stored, Encoded):
        return False
    return tensor.dtype != dtypes.STRING and not tensor.is_output


class _Originals:
    """Finds the first constant with the same bytes. Only weights that begin alike are read in full."""

    def __init__(self) -> None:
        self._by_start: dict[Hashable, Constant] = {}
        self._by_digest: dict[tuple[Constant, bytes], Constant] = {}
        self._digests: dict[Constant, bytes] = {}

    def find(self, constant: Constant) -> Constant:
        values = constant.values
        start = values.dtype, values.shape, values.flat[:_SAMPLED_ELEMENTS].tobytes()
        first = self._by_start.setdefault(start, constant)
        if first is constant or values.size <= _SAMPLED_ELEMENTS or self._digest(first) == self._digest(constant):
            return first
        return self._by_digest.setdefault((first, self._digest(constant)), constant)

    def _digest(self, constant: Constant) -> bytes:
        if constant not in self._digests:
            self._digests[constant] = hashlib.sha256(np.ascontiguousarray(constant.values).view(np.uint8).data).digest()
        return self._digests[constant]


merge_duplicate_weights = MergeDuplicateWeights()
