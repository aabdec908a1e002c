"""A result that waits to be computed until it is known what follows it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from onnx_opt.rewriter.ir import dims
from onnx_opt.rewriter.ir.dims import Dim
from onnx_opt.rewriter.ir.dtypes import DType
from onnx_opt.runtime.cuda.ir import movement
from onnx_opt.runtime.cuda.ir.expressions import Apply, Buffer, Expr, Load, Reduce, pending_view, pending_views, walk
from onnx_opt.runtime.cuda.ir.sizes import dense_strides, magnitude
from onnx_opt.runtime.cuda.lowering.builder import Builder
from onnx_opt.runtime.cuda.schedule.choices import Choice

_serial = itertools.count()


@dataclass(kw_only=True)
class Pending:
    """A matrix of `rows` x `columns`, with rows `pitch` apart."""

    rows: Dim
    columns: Dim
    pitch: Dim
    sum_type: DType
    """The type in which it is stored if nothing follows."""
    choice: Callable[[Load, Expr, Load], Choice]
    """Takes its view, an expression of that, and where to write it. All have the rows as leading axes, then columns."""
    is_half: bool = False
    """Whether its operands have 16 bits or fewer."""
    may_overflow_fp16: bool = False
    partners: Hashable = None
    """Two products that agree in this, if it is set, can be computed by one kernel."""
    serial: int = field(default_factory=_serial.__next__)

    def result(self, dtype: DType) -> Load:
        buffer = Buffer(self.sum_type, self.rows * self.pitch, product=self, may_overflow_fp16=self.may_overflow_fp16)
        return Load(buffer, dtype, (self.rows, self.columns), (self.pitch, 1))

    def write(self, builder: Builder, expr: Expr, out: Load) -> None:
        """Compute `expr`, in which this is pending, into `out`."""
        for part in reversed(walk(expr)):
            if isinstance(part, Reduce) and part.heavy:
                builder.realize(part)
        if arranged := self._as_matrix(expr, out):
            view = pending_view(arranged[0])
            assert view is not None
            builder.add(self.choice(view, *arranged))
        else:
            builder.realize(next(filter(pending_view, expr.operands)) if isinstance(expr, Apply) else expr)
            builder.write(expr, out)

    def _as_matrix(self, expr: Expr, out: Load) -> tuple[Expr, Load] | None:
        view = pending_view(expr)
        assert view is not None
        order = movement.memory_order(view)
        row_shape = [view.shape[axis] for axis in order if magnitude(view.strides[axis]) >= magnitude(self.pitch)]
        expr = movement.transpose(expr, order)
        out = movement.transpose(out, order)
        for shape in ((self.rows, self.columns), (*row_shape, self.columns)):
            if dims.volume(shape) == out.size:
                matrix = movement.reshape(expr, shape)
                target = movement.reshape(out, shape)
                if matrix is not None and target is not None:
                    for each in pending_views(matrix):
                        self._require_whole(each)
                    return matrix, target
        return None

    def _require_whole(self, view: Load) -> None:
        """The kernel puts its sums in the view's place without looking at it."""
        whole = view.moved(view.shape, dense_strides((*view.shape[:-1], self.pitch)), 0)
        assert (view.strides, view.offset) == (whole.strides, 0), "a product is read in another order than its own"
