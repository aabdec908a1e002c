"""Brings the operands of products into the forms that kernels read."""

from __future__ import annotations

from onnx_opt.rewriter.ir.dims import Dim, Shape, Sym
from onnx_opt.rewriter.ir.dtypes import FLOAT32, INT32, DType
from onnx_opt.runtime.cuda.codegen.products import COLUMN_GROUP
from onnx_opt.runtime.cuda.ir import movement
from onnx_opt.runtime.cuda.ir.expressions import HALVES, Apply, Expr, Gather, Iota, Load, Scalar, cast
from onnx_opt.runtime.cuda.ir.sizes import dense_strides, fixed, round_up
from onnx_opt.runtime.cuda.ir.weights import is_weight, repacked
from onnx_opt.runtime.cuda.lowering import operations
from onnx_opt.runtime.cuda.lowering.builder import Builder
from onnx_opt.runtime.cuda.schedule.alignment import chunk_of, is_aligned

_PADDED_FROM = 16
_LARGEST_TRANSFORM = 4096


def operand_type(builder: Builder, expr: Expr) -> DType:
    return builder.narrow or FLOAT32 if expr.dtype == FLOAT32 else expr.dtype


def uses_tf32(builder: Builder, b: Expr) -> bool:
    """Whether a float32 product with `b` may round its operands.

    In a 16-bit Session, a layer is float32 only for its range, and tf32 is as precise as float16. Smaller products
    may transform coordinates.
    """
    is_layer = is_weight(b) and fixed(b.size) > _LARGEST_TRANSFORM
    return builder.context.tf32 or (builder.context.narrow is not None and is_layer)


def aligned(builder: Builder, expr: Expr, dtype: DType) -> Load:
    """`expr`, copied unless it `is_aligned`. Zeros lengthen its last axis to whole chunks."""
    size = round_up(expr.shape[-1], chunk_of(dtype))
    if size != expr.shape[-1]:
        expr = movement.padded_axis(operations.movable(builder, expr), len(expr.shape) - 1, size)
    if isinstance(expr, Load) and is_aligned(expr, dtype):
        return expr
    stored = builder.copy(expr, dtype)
    if not isinstance(expr, Load) and dtype == builder.storage_type(expr):
        expr.stored = stored
    return stored


def pitch_of(columns: Dim, dtype: DType) -> Dim:
    """Rows of an awkward length are padded, so that libraries can use their fastest kernels."""
    awkward = dtype in HALVES and not isinstance(columns, Sym) and columns > _PADDED_FROM
    return round_up(columns, chunk_of(dtype)) if awkward else columns


def weight_rows(weight: Load, dtype: DType, inner: Dim) -> Load:
    """[batch, N, K] with rows of `inner` elements. Zeros follow, for kernels that take more than its N rows."""
    batches, columns, _ = weight.shape
    rows = round_up(columns, COLUMN_GROUP) if batches == 1 else pitch_of(columns, dtype)
    return repacked(weight, "rows", dtype, (batches, rows, inner), lambda values: values)


def stacked(builder: Builder, expr: Expr, shape: Shape) -> Expr:
    """`expr` as a stack of matrices of this shape."""
    dtype = operand_type(builder, expr)
    if expr.heavy and not isinstance(expr, Load):
        expr = builder.realize(expr) if dtype == builder.storage_type(expr) else builder.copy(expr, dtype)
    stack = movement.reshape(expr, shape) or movement.reshape(builder.copy(expr, dtype), shape)
    assert stack is not None
    return stack


def looked_up(builder: Builder, expr: Expr, shape: Shape) -> Gather | None:
    """As `stacked` without its copy, for float32 matrices that lie unevenly apart, like the heads of a batch."""
    if operand_type(builder, expr) != FLOAT32 or not is_aligned(expr, FLOAT32) or movement.reshape(expr, shape):
        return None
    number, *within = movement.coordinates(shape, movement.identity(3), [0] * 3)
    batch = expr.shape[:-2]
    places: list[Expr] = []
    for size, step in zip(batch, dense_strides(batch), strict=True):
        whole = Apply("floor_divide", INT32, cast(number, INT32), Scalar(step, INT32, shape))
        places.append(Apply("remainder", INT32, whole, Scalar(size, INT32, shape)))
    return Gather(expr, shape, [*places, *within])


def is_looked_up(expr: Expr) -> bool:
    """Whether our kernel can copy its rows from where they lie."""
    if not isinstance(expr, Gather) or expr.fill or expr.checked or not is_aligned(expr.source, FLOAT32):
        return False
    *others, last = expr.coordinates
    is_row = isinstance(last, Iota) and (last.strides, last.offset) == ((0, 0, 1), 0)
    return is_row and expr.shape[-1] == expr.source.shape[-1] and not any(each.axes >> 2 for each in others)
