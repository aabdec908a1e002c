"""Tells whether a kernel only normalizes the rows that a product wrote, so that the product can do it."""

from __future__ import annotations

from collections.abc import Sequence

from onnx_opt.rewriter.ir.dtypes import FLOAT32
from onnx_opt.runtime.cuda.codegen.normalizing import statistics
from onnx_opt.runtime.cuda.codegen.scalars import register_dtype
from onnx_opt.runtime.cuda.ir import movement
from onnx_opt.runtime.cuda.ir.expressions import Apply, Expr, Gather, Iota, Load, Reduce, Scalar
from onnx_opt.runtime.cuda.ir.sizes import dense_strides, total


def normalizes_rows(results: Sequence[tuple[Expr, Load]], x: Load) -> bool:
    """Whether each result is a function of `x` at its own place, of its row's totals, and of other memory."""
    first, *others = (expr for expr, _ in results)
    found = statistics(first)
    if not found or any(expr.heavy for expr in others) or any(out.buffer is x.buffer for _, out in results):
        return False
    uses = {use for reduction, each in found.items() for use in each if _is_of_its_row(reduction, use, x)}
    roots = (first, *others, *(reduction.source for reduction in found))
    return all(_has_rows_of(root, x) and _is_pointwise(root, x, uses) for root in roots)


def _has_rows_of(expr: Expr, x: Load) -> bool:
    return expr.size == x.size and expr.shape[-1] == x.shape[-1]


def _is_of_its_row(reduction: Reduce, use: Gather, x: Load) -> bool:
    places = [place for place in use.coordinates if isinstance(place, Iota) and place.offset == 0]
    if len(places) < len(use.coordinates) or use.fill is not None or use.checked:
        return False
    steps = list(zip(dense_strides(reduction.shape), places, strict=True))
    row = Iota(use.shape, [total(step * at.strides[axis] for step, at in steps) for axis in range(len(use.shape))], 0)
    is_own_row = row.strides == Iota(use.shape, (*dense_strides(use.shape[:-1]), 0), 0).strides
    varies = reduction.source.axes >> len(reduction.shape) == 1
    return is_own_row and varies and reduction.reduced == x.shape[-1:] and register_dtype(reduction.dtype) == FLOAT32


def _is_pointwise(root: Expr, x: Load, uses: set[Gather]) -> bool:
    parts = [root]
    for part in parts:
        if isinstance(part, Apply):
            parts += [operand for operand in dict.fromkeys(part.operands) if operand not in parts]
        elif isinstance(part, Load) and part.buffer is x.buffer:
            same = movement.reshape(part, x.shape)
            if same is None or (same.strides, same.offset) != (x.strides, x.offset):
                return False
        elif not isinstance(part, Load | Scalar | Iota) and part not in uses:
            return False
    return True
