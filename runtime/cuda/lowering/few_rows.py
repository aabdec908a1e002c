"""Products of a few rows with weights. They take in the normalization before them, and pair up around a gate."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from onnx_opt.rewriter.ir import dims
from onnx_opt.rewriter.ir.dtypes import FLOAT32, DType
from onnx_opt.runtime.cuda.codegen.emitter import NeedsMemoryError
from onnx_opt.runtime.cuda.codegen.few_rows import MOST_ROWS, MOST_STAGED_ROWS, FewRows
from onnx_opt.runtime.cuda.ir import movement
from onnx_opt.runtime.cuda.ir.expressions import HALVES, Expr, Load, pending_views
from onnx_opt.runtime.cuda.ir.sizes import fixed
from onnx_opt.runtime.cuda.ir.weights import is_weight
from onnx_opt.runtime.cuda.lowering import operands, operations, quantized
from onnx_opt.runtime.cuda.lowering.builder import Builder
from onnx_opt.runtime.cuda.lowering.pending import Pending
from onnx_opt.runtime.cuda.schedule import few_rows
from onnx_opt.runtime.cuda.schedule.alignment import is_aligned
from onnx_opt.runtime.cuda.schedule.choices import Choice

# Below these, the general kernel is as quick. Above, its unrolled loop would be too long.
_LEAST_INNER = 256
_LEAST_COLUMNS = 64
_MOST_INNER = 32768
_MOST_STAGED_BYTES = 32 << 10


@dataclass(kw_only=True)
class _Streamed(Pending):
    weights: Expr


def can_stage(builder: Builder, a: Expr) -> bool:
    """Whether a product would compute `a` itself, so that it need not be stored first."""
    if not _is_few_rows(builder, a) or (a.heavy and not operations.is_row_statistic(a)):
        return False
    return fixed(dims.volume(a.shape[:-1])) <= MOST_STAGED_ROWS and 2 * fixed(a.size) <= _MOST_STAGED_BYTES


def product(builder: Builder, a: Expr, b: Expr, dtype: DType) -> Load | None:
    """[..., K] by [1, N, K], as [rows, N]. None unless the rows are few and `b` is a 16-bit or quantized weight."""
    operand = operands.operand_type(builder, a)
    if not _is_few_rows(builder, a) or quantized.float8_factors(a):
        return None
    weights = quantized.packed_weight(b)
    _, columns, inner = b.shape
    if not (weights or is_weight(b)) or fixed(columns) < _LEAST_COLUMNS:
        return None
    if not weights:
        assert isinstance(b, Load)
        weights = movement.narrow(operands.weight_rows(b, operand, inner), 1, 0, columns)
    weights = movement.remap(weights, weights.shape[1:], movement.identity(len(weights.shape))[1:])
    shape = (dims.volume(a.shape[:-1]), inner)
    source = movement.resolved(a)
    rows = movement.reshape(source, shape) if can_stage(builder, source) else None
    if rows is None:
        rows = operands.aligned(builder, operands.stacked(builder, source, shape), operand)
        source = a.stored or source
    return _Streamed(
        rows=shape[0],
        columns=columns,
        pitch=columns,
        sum_type=FLOAT32 if builder.sums_may_overflow else operand,
        is_half=True,
        may_overflow_fp16=builder.sums_may_overflow,
        choice=functools.partial(_choice, builder, rows, operand),
        partners=(movement.resolved(source), weights.shape, isinstance(weights, Load)),
        weights=weights,
    ).result(dtype)


def _is_few_rows(builder: Builder, a: Expr) -> bool:
    if not a.shape or not dims.is_static(a.shape) or operands.operand_type(builder, a) not in HALVES:
        return False
    inner = fixed(a.shape[-1])
    return inner % 8 == 0 and _LEAST_INNER <= inner <= _MOST_INNER and 0 < fixed(a.size) <= MOST_ROWS * inner


def _choice(builder: Builder, a: Expr, dtype: DType, view: Load, expr: Expr, out: Load) -> Choice:
    sums = tuple(dict.fromkeys(each.buffer for each in pending_views(expr)))
    weights = tuple(buffer.product.weights for buffer in sums)
    while True:
        a = movement.resolved(a)
        try:
            return few_rows.choice(
                builder.options, FewRows(a, weights, sums, dtype, not is_aligned(a, dtype)), expr, out
            )
        except NeedsMemoryError as need:
            builder.realize(need.expr)
