"""Which operands our product kernels can copy as they lie."""

from __future__ import annotations

from onnx_opt.rewriter.ir.dtypes import DType
from onnx_opt.runtime.cuda.codegen.products import CHUNK_BYTES
from onnx_opt.runtime.cuda.ir.expressions import Apply, Expr, Load, Scalar, walk
from onnx_opt.runtime.cuda.ir.sizes import divides


def chunk_of(dtype: DType) -> int:
    """Elements in one of our product kernel's loads."""
    return CHUNK_BYTES // dtype.itemsize


def is_aligned(expr: Expr, dtype: DType) -> bool:
    """Whether `expr` lies in memory in this type, with its last axis in whole, aligned chunks."""
    if not isinstance(expr, Load) or expr.pending or expr.buffer.dtype != dtype:
        return False
    return expr.strides[-1] == 1 and divides(chunk_of(dtype), expr.offset, expr.shape[-1], *expr.strides[:-1])


def copied_operand(a: Expr, dtype: DType) -> Load | None:
    """The one activation that a pointwise expression scales and shifts, if that is all it does."""
    if not isinstance(a, Apply) or a.heavy:
        return None
    parts = walk(a)
    views = [part for part in parts if isinstance(part, Load) and part.axes == a.axes]
    simple = all(isinstance(part, Apply | Load | Scalar) for part in parts)
    if not simple or len({(view.buffer, view.strides, view.offset) for view in views}) != 1:
        return None
    others = (part for part in parts if isinstance(part, Load) and part not in views)
    return views[0] if is_aligned(views[0], dtype) and all(o.buffer is not views[0].buffer for o in others) else None
