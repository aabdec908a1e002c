"""Matrix products."""

from __future__ import annotations

import functools
from dataclasses import replace

from onnx_opt.rewriter.ir import dims, dtypes
from onnx_opt.rewriter.ir.dims import Dim, Shape, Sym
from onnx_opt.rewriter.ir.dtypes import FLOAT32, FLOAT64, INT8, INT32, UINT8, DType
from onnx_opt.runtime.cuda.codegen.products import Operands
from onnx_opt.runtime.cuda.ir import movement
from onnx_opt.runtime.cuda.ir.expressions import FLOAT8S, HALVES, Apply, Expr, Load, Reduce, Scalar, cast
from onnx_opt.runtime.cuda.ir.launches import Activation, MatmulCall
from onnx_opt.runtime.cuda.ir.sizes import round_up, typical
from onnx_opt.runtime.cuda.ir.weights import is_normal, is_weight
from onnx_opt.runtime.cuda.lowering import few_rows, operations, quantized
from onnx_opt.runtime.cuda.lowering.builder import Builder
from onnx_opt.runtime.cuda.lowering.operands import (
    aligned,
    is_looked_up,
    looked_up,
    operand_type,
    pitch_of,
    stacked,
    uses_tf32,
    weight_rows,
)
from onnx_opt.runtime.cuda.lowering.pending import Pending
from onnx_opt.runtime.cuda.lowering.sizes import shown
from onnx_opt.runtime.cuda.schedule import products
from onnx_opt.runtime.cuda.schedule.alignment import chunk_of, copied_operand, is_aligned
from onnx_opt.runtime.cuda.schedule.products import FEW_ROWS, Product
from onnx_opt.runtime.cuda.schedule.tilings import is_worth_splitting

_SHORTEST_INNER = 8
_LEAST_SCALE = 2**-6
_ROWS_THAT_REPAY_A_COPY = 64
_MOST_LIBRARY_BATCHES = 65535
_TENSOR_CORE_TYPES = (*HALVES, INT8, UINT8, FLOAT8S[0])


def is_short(inner: Dim) -> bool:
    """Shorter sums, such as the angles of a rotary embedding, are ordinary arithmetic in full precision."""
    return not isinstance(inner, Sym) and inner < _SHORTEST_INNER


def has_own_kernel(builder: Builder, dtype: DType, rows: Dim, b: Expr) -> bool:
    """In float32, libraries are quicker unless ours splits the operands, but they serve only sizes that are known."""
    if dtype != FLOAT32:
        return dtype in _TENSOR_CORE_TYPES
    multiplications = rows * b.size
    return isinstance(multiplications, Sym) or (not uses_tf32(builder, b) and is_worth_splitting(multiplications))


def pending(builder: Builder, product: Product, dtype: DType) -> Load:
    """The product's result, which is computed once it is known what follows it."""
    is_half = product.operands.a_type.itemsize <= 2
    if builder.sums_may_overflow and product.sum_type in HALVES:
        product = replace(product, sum_type=FLOAT32, library=None)  # a library's results have its operands' type
    return Pending(
        rows=product.rows,
        columns=product.columns,
        pitch=product.pitch,
        sum_type=product.sum_type,
        choice=functools.partial(products.choice, builder.options, product),
        is_half=is_half,
        may_overflow_fp16=builder.sums_may_overflow,
    ).result(dtype)


def product(builder: Builder, a: Expr, b: Expr, dtype: DType) -> Expr:
    """`numpy.matmul`, with sums of this type."""
    env = builder.env
    if not a.shape or not b.shape or not env.equal(a.shape[-1], b.shape[-2:][0]):
        raise ValueError(f"the shapes {shown(env, a.shape)} and {shown(env, b.shape)} cannot be multiplied")
    batch = operations.broadcast_shapes(env, [a.shape[:-2], b.shape[:-2]])
    shape = (*batch, *a.shape[-2:-1], *(b.shape[-1:] if len(b.shape) > 1 else ()))
    a = a if len(a.shape) > 1 else operations.reshape(builder, a, (1, *a.shape))
    b = b if len(b.shape) > 1 else operations.reshape(builder, b, (*b.shape, 1))
    rank = len(b.shape)
    b = movement.transpose(b, [*range(rank - 2), rank - 1, rank - 2])
    inner = operations.simplest(a.shape[-1], b.shape[-1])
    a, b = (operations.relabelled(builder, x, (*x.shape[:-1], inner)) for x in (a, b))
    has_kernel = dtypes.is_float(dtype) or (dtype == INT32 and a.dtype.itemsize == 1)
    if not a.size or not b.size:
        for x in (a, b):
            operations.broadcast(builder, Scalar(0, dtype, x.shape[:-2]), batch)  # the batches must still fit
        return Scalar(0, dtype, shape)
    if not has_kernel:
        builder.note(f"products of {a.dtype} have no tiled kernel")
    if is_short(inner) or not has_kernel:
        result = _by_reduction(builder, a, b, batch, dtype)
    elif dims.volume(b.shape[:-2]) == 1:
        b = operations.reshape(builder, b, (1, *b.shape[-2:]))
        result = few_rows.product(builder, a, b, dtype) or rows_by_matrix(builder, a, b, dtype)
    else:
        result = _batched(builder, a, b, batch, dtype)
    return operations.reshape(builder, result, shape)


def _batched(builder: Builder, a: Expr, b: Expr, batch: Shape, dtype: DType) -> Expr:
    if isinstance(a, Apply) and a.function == "multiply" and operand_type(builder, a) == FLOAT32:
        plain, factor = a.operands
        is_mild = isinstance(factor, Scalar) and isinstance(factor.value, float) and _LEAST_SCALE <= factor.value < 1
        if is_mild and is_aligned(plain, FLOAT32):  # attention's scale is free in the epilogue, and here takes a copy
            sums = _batched(builder, plain, b, batch, dtype)
            return Apply("multiply", dtype, sums, movement.remap(factor, sums.shape, [None] * len(sums.shape)))
    a, b = (operations.broadcast(builder, x, (*batch, *x.shape[-2:])) for x in (a, b))
    stacks = [(x, (dims.volume(batch), *x.shape[-2:])) for x in (a, b)]
    a, b = (looked_up(builder, *each) or stacked(builder, *each) for each in stacks)
    return _planned(builder, a, b, dtype)


def rows_by_matrix(builder: Builder, a: Expr, b: Expr, dtype: DType) -> Expr:
    """[..., K] by [1, N, K], as [..., N]. The rows are taken in the order in which they lie in memory."""
    last = len(a.shape) - 1
    order = [*(axis for axis in movement.memory_order(a) if axis != last), last]
    a = movement.transpose(a, order)
    result = operations.reshape(builder, _rows_by_matrix(builder, a, b, dtype), (*a.shape[:-1], b.shape[1]))
    return movement.transpose(result, [order.index(axis) for axis in range(last + 1)])


def _rows_by_matrix(builder: Builder, a: Expr, b: Expr, dtype: DType) -> Expr:
    rows = dims.volume(a.shape[:-1])
    matrix = (1, rows, a.shape[-1])
    a_factors = quantized.float8_factors(a)
    b_factors = quantized.float8_factors(b)
    if a_factors and b_factors and not a_factors[1].axes and builder.context.target.has_float8:
        sums = _planned(builder, stacked(builder, a_factors[0], matrix), b_factors[0], FLOAT32)
        a_scale = movement.remap(a_factors[1], sums.shape, [None, None])
        scale = Apply("multiply", FLOAT32, a_scale, movement.remap(b_factors[1], sums.shape, [None, (1, 1)]))
        return cast(Apply("multiply", FLOAT32, sums, scale), dtype)
    packed = quantized.packed_weight(b)
    a_type = operand_type(builder, a)
    is_scaled_by_item = _copied_operand(a, a_type) and movement.reshape(a, matrix) is None
    if is_scaled_by_item and has_own_kernel(builder, a_type, rows, b) and is_weight(b):  # as after squeeze-and-excite
        return _planned(builder, operations.reshape(builder, a, (1, *a.shape)), b, dtype)
    a = stacked(builder, a, matrix)
    if packed and not isinstance(rows, Sym) and rows <= FEW_ROWS:
        return cast(_by_teams(operations.movable(builder, a, 1), packed), dtype)
    return _planned(builder, a, b, dtype, packed)


def _by_teams(a: Expr, packed: Expr) -> Expr:
    """With so few rows, the time goes into reading the weights, which a team of threads does for each result."""
    shape = (a.shape[1], *packed.shape[1:])
    left = movement.remap(cast(a, FLOAT32), shape, [(1, 1), None, (2, shape[3]), (2, 1)])
    right = movement.remap(packed, shape, [None, *movement.identity(4)[1:]])
    total = Reduce("add", Apply("multiply", FLOAT32, left, right), 2)
    total.may_overflow_fp16 = False
    return total


def _planned(builder: Builder, a: Expr, b: Expr, dtype: DType, packed: Expr | None = None) -> Load:
    batches = a.shape[0]
    rows = dims.volume(a.shape[1:-1])
    inner = a.shape[-1]
    columns = b.shape[1]
    a_type = operand_type(builder, a)
    b_type = operand_type(builder, b)
    tf32 = uses_tf32(builder, b)
    # A library reads a matrix by columns as it lies, which our kernel would have to copy.
    is_copy_costly = a_type in HALVES or (a_type == FLOAT32 and typical(rows) < _ROWS_THAT_REPAY_A_COPY)
    suits_library = is_copy_costly and dims.is_static((*a.shape, *b.shape)) and _is_few(batches)
    must_copy_b = not (is_weight(b) or packed or is_aligned(b, b_type))
    prefers_library = suits_library and must_copy_b and not builder.sums_may_overflow
    has_kernel = has_own_kernel(builder, a_type, rows, b) and not prefers_library
    if not has_kernel and not dims.is_static((batches, columns, inner)):
        builder.note(f"products of {a_type} in sizes that change have no tiled kernel")
    pitch = pitch_of(columns, a_type) if is_weight(b) else columns
    raw = None
    if has_kernel:
        inner = round_up(inner, chunk_of(a_type))
        raw = _copied_operand(a, a_type)
        a = a if raw or (a_type == FLOAT32 and is_looked_up(a)) else aligned(builder, a, a_type)
    else:
        a = _for_library(builder, a, a_type)
    scattered = b if has_kernel and b_type == FLOAT32 and is_looked_up(b) else None
    if isinstance(b, Load) and is_weight(b):
        padded = weight_rows(b, b_type, inner)
    elif packed or scattered:
        padded = builder.allocate(b, b_type)
    else:
        padded = aligned(builder, b, b_type) if has_kernel else _for_library(builder, b, b_type)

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
            tf32=tf32,
        )

    matrix = movement.narrow(padded, 1, 0, columns)
    has_library = a_type in (*HALVES, FLOAT32, FLOAT64) and _is_few(batches) and dims.is_static(padded.shape)
    result = Product(
        operands=Operands(
            a,
            matrix,
            len(a.shape) - 2,
            a_type,
            grouped=False,
            raw=raw,
            packed=packed,
            scattered=scattered,
            tf32=tf32,
            b_is_normal=a_type == FLOAT32 and has_kernel and not tf32 and is_normal(b),
        ),
        rows=batches * rows,
        columns=columns,
        pitch=pitch,
        sum_type=a_type if dtypes.is_float(dtype) and a_type not in FLOAT8S else dtype,
        has_own_kernel=has_kernel,
        library=library if has_library else None,
        first=a,
        library_first=not packed,
        has_gelu=True,
        by_teams=_by_teams(a, packed) if packed and isinstance(rows, Sym) else None,
    )
    return pending(builder, result, dtype)


def _is_few(batches: Dim) -> bool:
    return not isinstance(batches, Sym) and batches <= _MOST_LIBRARY_BATCHES


def _copied_operand(a: Expr, dtype: DType) -> Load | None:
    """Each tile of columns applies the function again, so it must be cheap."""
    return copied_operand(a, dtype) if a.cost <= 4 * operations.CHEAP else None


def _for_library(builder: Builder, expr: Expr, dtype: DType) -> Load:
    """Libraries read a matrix by rows or by columns."""
    if isinstance(expr, Load) and not expr.pending and expr.buffer.dtype == dtype and dims.at_most(0, expr.strides[0]):
        for along, across in ((2, 1), (1, 2)):
            is_apart = expr.shape[across] == 1 or dims.at_most(expr.shape[along], expr.strides[across])
            if expr.strides[along] == 1 and is_apart:
                return expr
    return builder.copy(expr, dtype)


def _by_reduction(builder: Builder, a: Expr, b: Expr, batch: Shape, dtype: DType) -> Expr:
    a, b = (operations.movable(builder, x, operations.CHEAP) for x in (a, b))
    shape = (*batch, a.shape[-2], b.shape[-2], a.shape[-1])
    a, b = (operations.broadcast(builder, x, (*batch, *x.shape[-2:])) for x in (a, b))
    axes = movement.identity(len(batch) + 2)
    left = movement.remap(a, shape, [*axes[:-1], None, axes[-1]])
    right = movement.remap(b, shape, [*axes[:-2], None, *axes[-2:]])
    return summed_by_each_thread(left, right, 1, dtype)


def summed_by_each_thread(left: Expr, right: Expr, count: int, dtype: DType) -> Expr:
    """The sums of their products over the last `count` axes."""
    working = FLOAT32 if dtype in HALVES else dtype
    terms = Apply("multiply", working, cast(left, working), cast(right, working))
    return cast(Reduce("add", terms, count, window=True), dtype)
