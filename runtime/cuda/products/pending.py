"""A result that waits to be computed until it is known what follows it."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, field

from onnx_opt.rewriter.ir.dtypes import DType
from onnx_opt.runtime.cuda.trace import movement
from onnx_opt.runtime.cuda.trace.builder import Builder, pending_view
from onnx_opt.runtime.cuda.trace.expressions import Apply, Buffer, Expr, Load, Reduce, walk

_serial = itertools.count()


@dataclass(kw_only=True)
class Pending:
    """A matrix of `rows` x `columns`, with rows `pitch` apart."""

    rows: int
    columns: int
    pitch: int
    sum_type: DType
    """The type in which it is stored if nothing follows."""
    is_quantized: bool = False
    serial: int = field(default_factory=_serial.__next__)

    def result(self, dtype: DType) -> Load:
        buffer = Buffer(self.sum_type, self.rows * self.pitch, product=self)
        return Load(buffer, dtype, (self.rows, self.columns), (self.pitch, 1))

    def write(self, builder: Builder, expr: Expr, out: Load) -> None:
        """Compute `expr`, in which this is pending, into `out`."""
        for part in reversed(walk(expr)):
            if isinstance(part, Reduce) and part.heavy:
                builder.realize(part)
        if arranged := self._as_matrix(expr, out):
            view = pending_view(arranged[0])
            assert view is not None
            self.write_matrix(builder, view, *arranged)
        else:
            builder.realize(next(filter(pending_view, expr.operands)) if isinstance(expr, Apply) else expr)
            builder.write(expr, out)

    def write_matrix(self, builder: Builder, view: Load, expr: Expr, out: Load) -> None:
        """All three have the rows as their leading axes, and the columns as the last."""
        raise NotImplementedError

    def _as_matrix(self, expr: Expr, out: Load) -> tuple[Expr, Load] | None:
        view = pending_view(expr)
        assert view is not None
        order = movement.memory_order(view)
        row_shape = [view.shape[axis] for axis in order if view.strides[axis] >= self.pitch]
        expr, out = movement.transpose(expr, order), movement.transpose(out, order)
        for shape in ((self.rows, self.columns), (*row_shape, self.columns)):
            if math.prod(shape) == out.size:
                matrix, target = movement.reshape(expr, shape), movement.reshape(out, shape)
                if matrix is not None and target is not None:
                    return matrix, target
        return None
