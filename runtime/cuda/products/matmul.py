"""Matrix products."""

from __future__ import annotations

import math

from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.dtypes import FLOAT32, FLOAT64, INT8, INT32, UINT8, DType
from onnx_opt.runtime.cuda.codegen.tensor_cores import CHUNK_BYTES, Operands
from onnx_opt.runtime.cuda.launches import Activation, MatmulCall
from onnx_opt.runtime.cuda.products import quantized
from onnx_opt.runtime.cuda.products.product import Product
from onnx_opt.runtime.cuda.trace import movement, operations
from onnx_opt.runtime.cuda.trace.builder import Builder
from onnx_opt.runtime.cuda.trace.expressions import FLOAT8S, HALVES, Apply, Expr, Load, Reduce, Scalar, cast, walk
from onnx_opt.runtime.cuda.trace.sizes import Sizes, Varying, divides, round_up, typical
from onnx_opt.runtime.cuda.trace.weights import repacked

SHORTEST_INNER = 8
"""Shorter sums, such as the angles of a rotary embedding, are ordinary arithmetic in full precision."""
MOST_BATCHES = 65535
_PADDED_FROM, _FEW_ROWS, _FLOAT8_CORES = 16, 4, 89


def operand_type(builder: Builder, expr: Expr) -> DType:
    return builder.context.narrow or FLOAT32 if expr.dtype == FLOAT32 else expr.dtype


def chunk_of(dtype: DType) -> int:
    """Elements in one of the tensor-core kernel's loads; 1 for the types that it lacks."""
    return CHUNK_BYTES // dtype.itemsize if dtype in (*HALVES, INT8, UINT8, FLOAT8S[0]) else 1


def is_aligned(expr: Expr, dtype: DType) -> bool:
    """Whether `expr` lies in memory in this type, with its last axis in whole, aligned chunks."""
    if not isinstance(expr, Load) or expr.pending or expr.buffer.dtype != dtype:
        return False
    return expr.strides[-1] == 1 and divides(chunk_of(dtype), expr.offset, expr.shape[-1], *expr.strides[:-1])


def aligned(builder: Builder, expr: Expr, dtype: DType, size: int | None = None) -> Load:
    """`expr`, copied unless it `is_aligned`. Zeros lengthen its last axis to `size`, or to whole chunks."""
    size = size or round_up(expr.shape[-1], chunk_of(dtype))
    if size != expr.shape[-1]:
        expr = movement.padded_axis(operations.movable(builder, expr), len(expr.shape) - 1, size)
    if isinstance(expr, Load) and is_aligned(expr, dtype):
        return expr
    stored = builder.copy(expr, dtype)
    if not isinstance(expr, Load) and dtype == builder.storage_type(expr):
        expr.stored = stored
    return stored


def pitch_of(columns: int, dtype: DType) -> int:
    """Rows of an awkward length are padded, so that libraries can use their fastest kernels."""
    awkward = dtype in HALVES and not isinstance(columns, Varying) and columns > _PADDED_FROM
    return round_up(columns, chunk_of(dtype)) if awkward else columns


def product(builder: Builder, a: Expr, b: Expr, dtype: DType) -> Expr:
    """`numpy.matmul`, with sums of this type."""
    if not a.shape or not b.shape or a.shape[-1] != b.shape[-2:][0]:
        raise ValueError(f"the shapes {a.shape} and {b.shape} cannot be multiplied")
    batch = operations.broadcast_shapes([a.shape[:-2], b.shape[:-2]])
    shape = (*batch, *a.shape[-2:-1], *(b.shape[-1:] if len(b.shape) > 1 else ()))
    if not a.size or not b.size:
        return Scalar(0, dtype, shape)
    a = a if len(a.shape) > 1 else operations.reshape(builder, a, (1, *a.shape))
    b = b if len(b.shape) > 1 else operations.reshape(builder, b, (*b.shape, 1))
    rank = len(b.shape)
    b = movement.transpose(b, [*range(rank - 2), rank - 1, rank - 2])
    integers = dtype == INT32 and a.dtype.itemsize == 1
    if (
        a.shape[-1] < SHORTEST_INNER
        or not (dtypes.is_float(dtype) or integers)
        or math.prod(b.shape[:-2]) > MOST_BATCHES
    ):
        result = _by_reduction(builder, a, b, batch, dtype)
    elif math.prod(b.shape[:-2]) == 1:
        result = rows_by_matrix(builder, a, operations.reshape(builder, b, (1, *b.shape[-2:])), dtype)
    else:
        a, b = (operations.broadcast(builder, x, (*batch, *x.shape[-2:])) for x in (a, b))
        result = _planned(
            builder, _stacked(builder, a, (-1, *a.shape[-2:])), _stacked(builder, b, (-1, *b.shape[-2:])), dtype
        )
    return operations.reshape(builder, result, shape)


def rows_by_matrix(builder: Builder, a: Expr, b: Expr, dtype: DType) -> Expr:
    """[..., K] by [1, N, K], as [..., N]. The rows are taken in the order in which they lie in memory."""
    last = len(a.shape) - 1
    order = [*(axis for axis in movement.memory_order(a) if axis != last), last]
    a = movement.transpose(a, order)
    result = operations.reshape(builder, _rows_by_matrix(builder, a, b, dtype), (*a.shape[:-1], b.shape[1]))
    return movement.transpose(result, [order.index(axis) for axis in range(last + 1)])


def _rows_by_matrix(builder: Builder, a: Expr, b: Expr, dtype: DType) -> Expr:
    sizes, factors = (1, -1, a.shape[-1]), (quantized.float8_factors(a), quantized.float8_factors(b))
    if factors[0] and factors[1] and not factors[0][1].axes and builder.context.target.capability >= _FLOAT8_CORES:
        sums = _planned(builder, _stacked(builder, factors[0][0], sizes), factors[1][0], FLOAT32)
        a_scale = movement.remap(factors[0][1], sums.shape, [None, None])
        scale = Apply("multiply", FLOAT32, a_scale, movement.remap(factors[1][1], sums.shape, [None, (1, 1)]))
        return cast(Apply("multiply", FLOAT32, sums, scale), dtype)
    packed, a_type = quantized.packed_weight(b), operand_type(builder, a)
    flat = (math.prod(a.shape[:-1]), a.shape[-1])
    is_scaled_by_item = _copied_operand(a, a_type) and movement.reshape(a, flat) is None
    if is_scaled_by_item and chunk_of(a_type) > 1 and _is_weight(b):  # as after squeeze-and-excite
        return _planned(builder, operations.reshape(builder, a, (1, *a.shape)), b, dtype)
    a = _stacked(builder, a, sizes)
    if packed and typical(a.shape[1]) <= _FEW_ROWS:
        return cast(_by_teams(operations.movable(builder, a, 1), packed), dtype)
    return _planned(builder, a, b, dtype, packed)


def _by_teams(a: Expr, packed: Expr) -> Expr:
    """With so few rows, the time goes into reading the weights, which a team of threads does for each result."""
    shape = (a.shape[1], *packed.shape[1:])
    left = movement.remap(cast(a, FLOAT32), shape, [(1, 1), None, (2, shape[3]), (2, 1)])
    right = movement.remap(packed, shape, [None, *movement.identity(4)[1:]])
    total = Reduce("add", Apply("multiply", FLOAT32, left, right), 2)
    total.wide = False
    return total


def _stacked(builder: Builder, expr: Expr, sizes: Sizes) -> Expr:
    """`expr` as a stack of matrices. One of the sizes, -1, stands for the product of its leading axes."""
    leading = math.prod(expr.shape[: len(expr.shape) - (2 - sizes.index(-1))])
    shape = tuple(leading if size == -1 else size for size in sizes)
    if expr.heavy and not isinstance(expr, Load):
        dtype = operand_type(builder, expr)
        expr = builder.realize(expr) if dtype == builder.storage_type(expr) else builder.copy(expr, dtype)
    stack = movement.reshape(expr, shape) or movement.reshape(builder.copy(expr, operand_type(builder, expr)), shape)
    assert stack is not None
    return stack


def _planned(builder: Builder, a: Expr, b: Expr, dtype: DType, packed: Expr | None = None) -> Load:
    batches, rows, inner, columns = a.shape[0], math.prod(a.shape[1:-1]), a.shape[-1], b.shape[1]
    a_type, b_type = operand_type(builder, a), operand_type(builder, b)
    floats, is_weight = dtypes.is_float(dtype), _is_weight(b)
    on_tensor_cores = chunk_of(a_type) > 1 and (
        is_weight or bool(packed) or a_type not in HALVES or is_aligned(b, b_type)
    )
    pitch, raw = pitch_of(columns, a_type) if is_weight else columns, None
    if on_tensor_cores:
        inner = round_up(inner, chunk_of(a_type))
        raw = _copied_operand(a, a_type)
        a = a if raw else aligned(builder, a, a_type)
    else:
        a = _for_library(builder, a, a_type)
    if is_weight:
        assert isinstance(b, Load)
        padded = repacked(b, "rows", b_type, (batches, pitch, inner), lambda values: values)
    elif packed:
        padded = builder.allocate(b, b_type)
    else:
        padded = aligned(builder, b, b_type) if on_tensor_cores else _for_library(builder, b, b_type)

    def library(first: Load, out: Load, bias: Load | None, residual: Load | None, activation: Activation) -> MatmulCall:
        def stack(matrix: Load) -> Load:
            step = matrix.strides[0]
            return matrix.moved((batches, rows, matrix.shape[1]), (rows * step, step, 1), matrix.offset)

        return MatmulCall(
            a=first.moved((batches, rows, inner), (first.strides[0], inner, 1), 0) if raw else first,
            b=movement.narrow(padded, 1, 0, out.shape[1]),
            out=stack(out),
            bias=bias,
            residual=residual and stack(residual),
            activation=activation,
            tf32=builder.context.tf32,
        )

    return Product(
        operands=Operands(
            a, movement.narrow(padded, 1, 0, columns), len(a.shape) - 2, a_type, grouped=False, raw=raw, packed=packed
        ),
        rows=batches * rows,
        columns=columns,
        pitch=pitch,
        sum_type=a_type if floats and a_type not in FLOAT8S else dtype,
        on_tensor_cores=on_tensor_cores,
        library=library if a_type in (*HALVES, FLOAT32, FLOAT64) else None,
        first=a,
        is_quantized=a_type.itemsize == 1,
        library_first=not packed,
        has_gelu=True,
    ).result(dtype)


def _is_weight(expr: Expr) -> bool:
    """A slice of a table that follows the feed is none: it would be packed, and kept, for every length."""
    varies = any(isinstance(size, Varying) for size in expr.shape)
    return isinstance(expr, Load) and expr.buffer.source is not None and not varies


def _copied_operand(a: Expr, dtype: DType) -> Load | None:
    """The one activation that a pointwise expression scales and shifts, if that is all it does."""
    if not isinstance(a, Apply) or a.heavy or a.cost > 4 * operations.CHEAP:
        return None
    parts = walk(a)
    views = [part for part in parts if isinstance(part, Load) and part.axes == a.axes]
    simple = all(isinstance(part, Apply | Load | Scalar) for part in parts)
    if not simple or len({(view.buffer, view.strides, view.offset) for view in views}) != 1:
        return None
    others = (part for part in parts if isinstance(part, Load) and part not in views)
    return views[0] if is_aligned(views[0], dtype) and all(o.buffer is not views[0].buffer for o in others) else None


def _for_library(builder: Builder, expr: Expr, dtype: DType) -> Load:
    """Libraries read a matrix by rows or by columns."""
    if isinstance(expr, Load) and not expr.pending and expr.buffer.dtype == dtype and expr.strides[0] >= 0:
        for along, across in ((2, 1), (1, 2)):
            if expr.strides[along] == 1 and (expr.shape[across] == 1 or expr.strides[across] >= expr.shape[along]):
                return expr
    return builder.copy(expr, dtype)


def _by_reduction(builder: Builder, a: Expr, b: Expr, batch: Sizes, dtype: DType) -> Expr:
    a, b = (operations.movable(builder, x, operations.CHEAP) for x in (a, b))
    shape = (*batch, a.shape[-2], b.shape[-2], a.shape[-1])
    a, b = (movement.broadcast(x, (*batch, *x.shape[-2:])) for x in (a, b))
    axes = movement.identity(len(batch) + 2)
    left, right = (
        movement.remap(a, shape, [*axes[:-1], None, axes[-1]]),
        movement.remap(b, shape, [*axes[:-2], None, *axes[-2:]]),
    )
    wide = FLOAT32 if dtype in HALVES else dtype
    return cast(Reduce("add", Apply("multiply", wide, cast(left, wide), cast(right, wide)), 1, window=True), dtype)
