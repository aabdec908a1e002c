"""Decides where expressions are stored, and collects the kernels that write them."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

from onnx_opt.rewriter import Tensor
from onnx_opt.rewriter.ir.dtypes import FLOAT32, INT8, DType
from onnx_opt.runtime.cuda.codegen.bundles import Write
from onnx_opt.runtime.cuda.codegen.emitter import NeedsMemoryError
from onnx_opt.runtime.cuda.codegen.loops import long_reductions
from onnx_opt.runtime.cuda.ir import movement
from onnx_opt.runtime.cuda.ir.expressions import (
    HALVES,
    NIBBLES,
    Apply,
    Buffer,
    E,
    Expr,
    Load,
    Scalar,
    buffers_read,
    pending_view,
    snapshot,
    walk,
)
from onnx_opt.runtime.cuda.ir.guards import ShapeEnv
from onnx_opt.runtime.cuda.ir.launches import Kernel
from onnx_opt.runtime.cuda.ir.sizes import dense_strides
from onnx_opt.runtime.cuda.ir.target import Target
from onnx_opt.runtime.cuda.ir.weights import Weights
from onnx_opt.runtime.cuda.schedule import loops
from onnx_opt.runtime.cuda.schedule.choices import Choice, Options, only
from onnx_opt.runtime.cuda.schedule.statistics import Statistics


@dataclass(frozen=True)
class Context:
    """What all programs of a Session share."""

    target: Target
    weights: Weights
    narrow: DType | None
    """The 16-bit type in which float32 activations and weights are stored, if any."""
    tf32: bool
    float32_tensors: frozenset[Tensor] = frozenset()
    """Those that 16 bits would spoil."""


@dataclass(frozen=True)
class Task:
    choice: Choice
    nodes: tuple[str, ...]
    routine: Kernel | None = None
    """Its one kernel, if that can share a launch with others of the same source."""


class Builder:
    def __init__(self, context: Context, env: ShapeEnv) -> None:
        self.context = context
        self.env = env
        self.options = Options(context.target, fast_math=context.narrow is not None)
        self.tasks: list[Task] = []
        self.nodes: tuple[str, ...] = ()
        """The nodes that the next kernels are put down to. The last is the one being lowered."""
        self.narrow = context.narrow
        """The type in which that node's products take float32 operands, if it is another."""
        self.sums_may_overflow = False
        """Whether their results must stay float32."""
        self.writable: set[Buffer] = set()
        """State that its one reader may update in place."""
        self.statistics: list[Statistics] = []
        """Those that the product before a normalization may take over."""
        self.notes: dict[tuple[str, str], None] = {}
        self._writes: dict[Buffer, Write | None] = {}
        self._last_reduction: tuple[Task, Expr, Load] | None = None

    def add(self, choice: Choice) -> None:
        self.tasks.append(Task(choice, self.nodes))

    def launch(self, *routines: Kernel) -> None:
        """Kernels that a `Routine` has made."""
        self.tasks += [Task(only(kernel, reads=set(kernel.reads)), self.nodes, kernel) for kernel in routines]

    def note(self, reason: str) -> None:
        """The node gets a slower lowering than others of its kind."""
        self.notes[self.nodes[-1], reason] = None

    def storage_type(self, expr: Expr) -> DType:
        widens = isinstance(expr, Apply) and expr.function == "cast" and expr.dtype == FLOAT32
        if widens and (source := expr.children()[0].dtype) in HALVES:
            return source
        if expr.dtype == FLOAT32 and expr.half and not expr.may_overflow_fp16:
            return self.context.narrow or FLOAT32
        return INT8 if expr.dtype in NIBBLES else expr.dtype

    def allocate(self, like: Expr, storage: DType | None = None, order: Sequence[int] | None = None) -> Load:
        """A new dense buffer for such an expression, row-major unless `order` says otherwise."""
        dtype = self.storage_type(like) if storage is None else storage
        buffer = Buffer(dtype, like.size, may_overflow_fp16=like.may_overflow_fp16)
        return Load(buffer, like.dtype, like.shape, dense_strides(like.shape, order))

    def copy(self, expr: Expr, storage: DType | None = None, order: Sequence[int] | None = None) -> Load:
        out = self.allocate(expr, storage, order)
        self.write(expr, out)
        return out

    def realize(self, expr: Expr) -> Load:
        """`expr` as a view of memory, laid out like its operands. It is computed at most once."""
        found = movement.resolved(expr)
        if isinstance(found, Load) and not found.pending:
            return found
        if product := pending_view(found):
            dtype = self.storage_type(found)
            buffer = Buffer(dtype, product.buffer.size, may_overflow_fp16=found.may_overflow_fp16, owns_gaps=True)
            out = Load(buffer, found.dtype, found.shape, product.strides)
            self.write(found, out)
        else:
            out = self.compact_copy(found)
        expr.stored = out
        return out

    def compact_copy(self, expr: Expr, *, row_major: bool = False) -> Load:
        """A copy that stores nothing along the axes that `expr` is broadcast over."""
        compact = tuple(size if expr.axes >> axis & 1 or size == 0 else 1 for axis, size in enumerate(expr.shape))
        part = expr if compact == expr.shape else movement.remap(expr, compact, movement.identity(len(compact)))
        out = self.copy(part, self.storage_type(expr), None if row_major else movement.memory_order(part))
        return out.moved(expr.shape, out.strides, 0)

    def write(self, expr: Expr, out: Load) -> None:
        if not out.size:
            return
        expr = movement.resolved(expr)
        if product := pending_view(expr):
            product.buffer.product.write(self, expr, out)
            return
        if self._joins_last_reduction(expr, out):
            return
        while True:
            try:
                self._write_loops(*loops.coalesced(expr, out))
                return
            except NeedsMemoryError as need:
                self.realize(need.expr)

    def write_both(self, first: tuple[Expr, Load], second: tuple[Expr, Load]) -> None:
        """Two results of one layout, in one kernel if its teams can share their reductions."""
        with contextlib.suppress(NeedsMemoryError):
            if long_reductions(first[0]):
                self.add(loops.choice(self.options, *first, second))
                return
        self.write(*first)
        self.write(*second)

    def recomputed(self, view: Load) -> Expr:
        """What was written to this very view, if a kernel without a product did that, and else the view."""
        write = self._writes.get(view.buffer)
        if not write or any(buffer.is_state for buffer in buffers_read(write.expr)):
            return view
        expr, out = (movement.transpose(each, movement.memory_order(write.out)) for each in (write.expr, write.out))
        same = _arranged_as(out, view) if out.size == view.size else None
        if not isinstance(same, Load) or (same.strides, same.offset) != (view.strides, view.offset):
            return view
        return _arranged_as(expr, view) or view

    def _write_loops(self, expr: Expr, out: Load) -> None:
        self.add(loops.choice(self.options, expr, out))
        self._writes[out.buffer] = self.tasks[-1].choice.write
        if long_reductions(expr):
            self._last_reduction = self.tasks[-1], snapshot(expr, {}), out

    def _joins_last_reduction(self, expr: Expr, out: Load) -> bool:
        """A pointwise function of what a normalization just wrote, such as its quantization, joins that kernel."""
        if not self._last_reduction or not isinstance(expr, Apply):
            return False
        task, first, first_out = self._last_reduction
        if self.tasks[-1] is not task or out.size != first_out.size or out.buffer is first_out.buffer:
            return False
        order = movement.memory_order(out)
        sequel = _arranged_as(movement.transpose(expr, order), first_out)
        target = _arranged_as(movement.transpose(out, order), first_out)
        if sequel is None or target is None or target.strides != first_out.strides:
            return False
        parts = walk(sequel)
        read = {(p.buffer, p.strides, p.offset) for p in parts if isinstance(p, Load) and not p.buffer.contents}
        is_pointwise = all(isinstance(part, Apply | Load | Scalar) for part in parts)
        if not is_pointwise or read != {(first_out.buffer, first_out.strides, first_out.offset)}:
            return False
        joined = loops.choice(self.options, first, first_out, (sequel, target))
        self.tasks[-1] = Task(joined, tuple(dict.fromkeys(task.nodes + self.nodes)))
        return True


def _arranged_as(expr: E, view: Load) -> E | None:
    """`expr`, whose axes are in the order of memory, with those of `view`."""
    order = movement.memory_order(view)
    same = movement.reshape(expr, tuple(view.shape[axis] for axis in order))
    return same and movement.transpose(same, [order.index(axis) for axis in range(len(order))])
