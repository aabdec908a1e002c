"""Writes updates into the rows of a table."""

from __future__ import annotations

from onnx_opt.rewriter.ir import dims, dtypes
from onnx_opt.rewriter.ir.dtypes import BOOL, FLOAT32, INT32
from onnx_opt.runtime.cuda.codegen.selection import scatter_kernel
from onnx_opt.runtime.cuda.ir.expressions import DeclinedError, Reduce
from onnx_opt.runtime.cuda.lowering import operations
from onnx_opt.runtime.cuda.lowering.arrays import Traced

_COMBINERS = {"add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}
_FEW_UPDATES = 64
"""Each row looks through this many for the last that names it, which takes one kernel instead of two."""


def scattered(table: Traced, rows: Traced, updates: Traced, reduction: str) -> Traced:
    """`updates` has the axes of `rows`, then those of a row. An update whose row is negative is left out."""
    xp = table.xp
    if reduction == "none":
        last = _last_updates(table, rows)
        listed = updates.reshape((rows.expr.size, *table.dims[1:]))
        replaced = (last >= 0).reshape(table.dims[0], *[1] * (table.ndim - 1))
        result: Traced = xp.where(replaced, xp.take(listed, last, axis=0, mode="clip"), table)
        return result
    if reduction not in _COMBINERS:
        raise DeclinedError(f"no kernel scatters with the reduction {reduction!r}")
    # Atomic instructions take 32 bits or more.
    working = table.dtype if table.dtype.itemsize >= 4 else FLOAT32 if dtypes.is_float(table.dtype) else INT32
    function = "maximum" if table.dtype == BOOL and reduction == "add" else _COMBINERS[reduction]
    return _combined(table.astype(working), rows, updates.astype(working), function).astype(table.dtype)


def _last_updates(table: Traced, rows: Traced) -> Traced:
    """For each row of the table, the number of the last update that names it, or -1."""
    xp = table.xp
    count = rows.expr.size
    if not xp.env.at_most(count, dims.LARGEST_SIZE):
        raise DeclinedError("kernels scatter fewer than 2^31 updates")
    numbers = xp.arange(count, dtype=INT32)
    if not dims.at_most(count, _FEW_UPDATES):
        return _combined(xp.full(table.dims[:1], -1, INT32), rows, numbers.reshape(rows.dims), "maximum")
    named = xp.in_memory(rows.reshape(count)) == xp.arange(table.dims[0])[:, None]
    return xp.in_memory(Traced(xp, Reduce("maximum", xp.where(named, numbers, -1).expr, 1, window=True)))


def _combined(table: Traced, rows: Traced, updates: Traced, function: str) -> Traced:
    builder = table.xp.builder
    places = operations.movable(builder, rows.expr)
    values = operations.movable(builder, updates.expr)
    out = builder.copy(table.expr, table.dtype)
    builder.launch(scatter_kernel(builder.context.target, out, places, values, function))
    return Traced(table.xp, out)
