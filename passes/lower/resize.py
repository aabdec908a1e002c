"""Lowering of Resize and Upsample to look-ups in small tables."""

from __future__ import annotations

import numpy as np

from onnx_opt.passes.lower.terms import cast, reduce_sum
from onnx_opt.rewriter import Node, Op, Rewriter, Tensor, rule
from onnx_opt.rewriter.inference import BAD_ARGUMENTS, input_infos
from onnx_opt.rewriter.ir.info import NotKnownError
from onnx_opt.rewriter.ops.nn.resize import Resizing
from onnx_opt.rewriter.ops.nn.resize_tables import Table

# The tables of one node may take this many times the fold limit: 256 KiB by default, enough for two linear axes of 8K.
_TABLE_ALLOWANCE = 4
_INDEX_BYTES = 4


@rule(Op(("Resize", "Upsample"), "x", ..., name="node"), exact=False)
def precompute_resize(rw: Rewriter, node: Node, x: Tensor) -> Tensor | None:
    """Replace Resize and Upsample by one table of indices and weights for each resized axis."""
    try:
        resizing = Resizing.of(x.info, *input_infos(node)[1:], opset=node.opset, **node.attrs)
        if (size := _table_bytes(resizing)) > _TABLE_ALLOWANCE * rw.options.fold_limit:
            return rw.decline(f"its tables would take {size} bytes")
        if reason := resizing.dispute():
            return rw.decline(f"runtimes disagree: {reason}")
        tables = resizing.tables()
    except NotKnownError:
        return rw.decline("a resized axis, a scale or the roi is known only at run time")
    except BAD_ARGUMENTS as error:
        return rw.decline(f"it cannot be computed: {error}")
    weighted = any(table.weights is not None for table in tables)
    y = cast(rw, x, resizing.working_type) if weighted else x
    for table in tables:
        y = _look_up(rw, y, table)
    for table in tables:
        if table.outside is not None:
            y = rw.op("Where", table.outside, np.array(resizing.sampling.extrapolation_value).astype(y.dtype), y)
    return y if x.dtype is None else cast(rw, y, x.dtype)


def _look_up(rw: Rewriter, x: Tensor, table: Table) -> Tensor:
    cells = rw.op("Gather", x, table.indices, axis=table.axis)
    return cells if table.weights is None else reduce_sum(rw, rw.op("Mul", cells, table.weights), [table.axis])


def _table_bytes(resizing: Resizing) -> int:
    sampling = resizing.sampling
    entry = _INDEX_BYTES + (0 if sampling.mode == "nearest" else resizing.working_type.itemsize)
    return sum(stretch.new * sampling.taps(stretch) * entry for stretch in resizing.stretches())
