"""Host arrays as device buffers, which all programs of a Session share so that each is uploaded once."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterable

import numpy as np
from numpy.lib.stride_tricks import as_strided

from onnx_opt.rewriter.errors import UnsupportedError
from onnx_opt.rewriter.ir import dims
from onnx_opt.rewriter.ir.dims import Shape, Sym
from onnx_opt.rewriter.ir.dtypes import FLOAT16, FLOAT32, INT32, INT64, UINT8, Array, DType
from onnx_opt.rewriter.ir.scans import finite_span, of_parts
from onnx_opt.runtime.cuda.ir.expressions import (
    DEVICE_TYPES,
    LARGEST_HALF,
    NIBBLES,
    Buffer,
    DeclinedError,
    Expr,
    Load,
    Scalar,
)
from onnx_opt.runtime.cuda.ir.sizes import dense_strides, fixed

# Arrays up to this size are recognized by their contents, since tracing computes many of them afresh.
_COMPARED_BYTES = 16 * 1024
# Tables above this size are stored in the Session's 16-bit type; smaller ones keep their precision.
_NARROWED_ELEMENTS = 64 * 1024
_SHORT_AXIS = 4
_LEAST_NORMAL = 2.0**-112
"""As in split_product.cuh."""


class Weights:
    """Large tables are stored in the `narrow` type, except for those that are `precise`."""

    def __init__(self, narrow: DType | None, precise: Iterable[Array] = ()) -> None:
        self._narrow = narrow
        self._precise = {array.ctypes.data: array for array in precise}
        self._buffers: weakref.WeakValueDictionary[Hashable, Buffer] = weakref.WeakValueDictionary()
        self._of_the_model: set[Buffer] = set()
        self._adopted: dict[int, Array] = {}
        self._views: dict[int, Load] = {}

    def adopt(self, arrays: Iterable[Array]) -> None:
        """The model's own arrays, which are recognized at once and stay on the device."""
        self._adopted |= {id(array): array for array in arrays}

    def lift(self, array: Array) -> Expr:
        """An expression for the array. Nothing is copied or uploaded until a kernel reads it."""
        if view := self._views.get(id(array)):
            return view
        expr = self._lift(array)
        if id(array) in self._adopted and isinstance(expr, Load):
            self._views[id(array)] = expr
        return expr

    def _lift(self, array: Array) -> Expr:
        if array.dtype not in DEVICE_TYPES and array.dtype not in NIBBLES:
            raise DeclinedError(f"kernels have no type {array.dtype}")
        if not array.size:
            return Scalar(0, array.dtype, array.shape)
        compact = array[(*(slice(None) if stride else slice(1) for stride in array.strides), ...)]
        if compact.size == 1:
            return Scalar(compact.item(), array.dtype, array.shape)
        order = sorted(range(array.ndim), key=lambda axis: -abs(compact.strides[axis]))
        small = compact.nbytes <= _COMPARED_BYTES
        fastest = [axis for axis in order if compact.shape[axis] > 1][-1]
        if small and compact.shape[fastest] <= _SHORT_AXIS:
            order.sort(key=lambda axis: compact.shape[axis])  # a table is read along its long axis
        laid_out = compact.transpose(order)
        by_contents = small and id(array) not in self._adopted
        identity = laid_out.tobytes() if by_contents else (laid_out.ctypes.data, laid_out.strides)
        key = (identity, laid_out.shape, array.dtype)
        if (buffer := self._buffers.get(key)) is None:
            buffer = self._buffers[key] = self._new(laid_out)
            if not small and not array.flags.writeable and compact.size == array.size:
                self._of_the_model.add(buffer)
        strides = dense_strides(compact.shape, order)
        return Load(
            buffer, array.dtype, array.shape, [s * (n > 1) for s, n in zip(strides, compact.shape, strict=True)]
        )

    def rearranged(self, weight: Load, name: Hashable, rearrange: Callable[[Array], Array]) -> Load:
        """A new weight that is made once from another, and can be repacked in its turn."""
        key = (name, weight.shape, weight.strides, weight.offset)
        if key not in weight.buffer.rearranged:
            elements = on_host(weight)
            assert elements is not None
            array = rearrange(elements)
            weight.buffer.rearranged[key] = Load(
                self._new(array, weight), array.dtype, array.shape, dense_strides(array.shape)
            )
        return weight.buffer.rearranged[key]

    def _new(self, array: Array, origin: Load | None = None) -> Buffer:
        source = np.ascontiguousarray(array).reshape(-1)
        stored = array.dtype
        is_table = source.size > _NARROWED_ELEMENTS and array.ctypes.data not in self._precise
        is_large = stored == FLOAT32 and _largest(source) > LARGEST_HALF
        if stored == FLOAT32 and self._narrow is not None and is_table and not is_large:
            stored = self._narrow
        elif stored == INT64 and _largest(source) < 2**31:
            stored = INT32

        def contents(keeps_alive: object = (array, origin)) -> Array:
            return to_bytes(source.astype(stored, copy=False))

        return Buffer(stored, source.size, contents, source, may_overflow_fp16=is_large)


def is_weight(expr: Expr) -> bool:
    """Whether it is a view of a host array that is the same for every request, and so can be repacked."""
    if not isinstance(expr, Load) or expr.buffer.source is None:
        return False
    return dims.is_static((*expr.shape, *expr.strides, expr.offset))


def is_normal(expr: Expr) -> bool:
    """Whether it is a float32 weight with no element so close to zero that its low bits would underflow."""
    if not isinstance(expr, Load) or (source := expr.buffer.source) is None or source.dtype != FLOAT32:
        return False
    if expr.buffer.is_normal is None:
        expr.buffer.is_normal = not any(of_parts(lambda part: part[np.abs(part) < _LEAST_NORMAL].any(), source))
    return expr.buffer.is_normal


def on_host(expr: Expr) -> Array | None:
    """The elements of an expression that is just a weight."""
    if isinstance(expr, Scalar) and not isinstance(expr.value, Sym) and dims.is_static(expr.shape):
        return np.broadcast_to(np.array(expr.value, expr.dtype), [fixed(size) for size in expr.shape])
    if not isinstance(expr, Load) or (source := expr.buffer.source) is None or not is_weight(expr):
        return None
    bits = source[fixed(expr.offset) :].view(f"u{source.itemsize}")
    shape = [fixed(size) for size in expr.shape]
    strides = [fixed(stride) * source.itemsize for stride in expr.strides]
    return as_strided(bits, shape, strides, writeable=False).view(source.dtype)


def repacked(weight: Load, name: Hashable, dtype: DType, shape: Shape, pack: Callable[[Array], Array]) -> Load:
    """The weight in another form, made once. `pack` gives its elements; zeros fill what it leaves of `shape`."""
    key = (name, dtype, shape, weight.shape, weight.strides, weight.offset)
    if key not in weight.buffer.repacked:
        if dtype == FLOAT16 and weight.may_overflow_fp16:
            raise UnsupportedError('a weight exceeds the range of float16; use precision="bf16" or "fp32"')
        elements = on_host(weight)
        assert elements is not None

        def contents(keeps_origin_known: Buffer = weight.buffer) -> Array:
            part = pack(elements)
            whole = np.zeros([fixed(size) for size in shape], dtype)
            whole[tuple(map(slice, part.shape))] = part.astype(dtype, copy=False)
            return to_bytes(whole)

        weight.buffer.repacked[key] = Buffer(dtype, dims.volume(shape), contents)
    return Load(weight.buffer.repacked[key], weight.dtype, shape, dense_strides(shape))


def to_bytes(array: Array) -> Array:
    data = array.reshape(-1).view(UINT8)
    if array.dtype not in NIBBLES:
        return data
    pairs = np.pad(data & 15, (0, data.size % 2))
    return np.asarray(pairs[::2] | pairs[1::2] << 4)


def _largest(flat: Array) -> float:
    low, high = finite_span(flat)
    return max(-low, high)
