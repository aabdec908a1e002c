"""Decides where expressions are stored, and collects the launches that write them."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from onnx_opt.rewriter.ir.dtypes import FLOAT32, INT8, DType
from onnx_opt.runtime.cuda.codegen import loops
from onnx_opt.runtime.cuda.codegen.emitter import NeedsMemoryError
from onnx_opt.runtime.cuda.launches import Kernel, Launch, LibraryCall, Target
from onnx_opt.runtime.cuda.trace import movement
from onnx_opt.runtime.cuda.trace.expressions import HALVES, NIBBLES, Apply, Buffer, Expr, Load, Scalar, signature, walk
from onnx_opt.runtime.cuda.trace.sizes import Sizes, dense_strides
from onnx_opt.runtime.cuda.trace.weights import Weights
from onnx_opt.runtime.cuda.tuning import Tuner, Way
from onnx_opt.runtime.cuda.twins import Twins


@dataclass(frozen=True)
class Context:
    """What all plans of a Session share."""

    target: Target
    tuner: Tuner
    weights: Weights
    narrow: DType | None
    """The 16-bit type in which float32 activations and weights are stored, if any."""
    tf32: bool


@dataclass(frozen=True)
class Step:
    launch: Launch
    nodes: tuple[str, ...]


class Builder:
    def __init__(self, context: Context) -> None:
        self.context, self.quick = context, context.narrow is not None
        self.steps: list[Step] = []
        self.nodes: tuple[str, ...] = ()
        """The nodes that the next launches are put down to."""
        self.twins = Twins()
        self._last_reduction: tuple[Launch, Expr, Load] | None = None

    def add(self, launches: Sequence[Launch]) -> None:
        self.steps += [Step(launch, self.nodes) for launch in launches]

    def choose(self, problem: str, ways: Mapping[str, Way], last_resort: Way | None = None) -> None:
        self.add(self.context.tuner.choose(problem, ways, last_resort))

    def storage_type(self, expr: Expr) -> DType:
        widens = isinstance(expr, Apply) and expr.function == "cast" and expr.dtype == FLOAT32
        if widens and (source := expr.children()[0].dtype) in HALVES:
            return source
        if expr.dtype == FLOAT32 and expr.half and not expr.wide:
            return self.context.narrow or FLOAT32
        return INT8 if expr.dtype in NIBBLES else expr.dtype

    def allocate(self, like: Expr, storage: DType | None = None, order: Sequence[int] | None = None) -> Load:
        """A new dense buffer for such an expression, row-major unless `order` says otherwise."""
        buffer = Buffer(self.storage_type(like) if storage is None else storage, like.size, wide=like.wide)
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
            buffer = Buffer(self.storage_type(found), product.buffer.size, wide=found.wide, owns_gaps=True)
            expr.stored = self._written(found, Load(buffer, found.dtype, found.shape, product.strides))
            return expr.stored
        expr.stored = self.compact_copy(found)
        return expr.stored

    def compact_copy(self, expr: Expr, *, row_major: bool = False) -> Load:
        """A copy that stores nothing along the axes that `expr` is broadcast over."""
        compact: Sizes = tuple(size if expr.axes >> axis & 1 else min(size, 1) for axis, size in enumerate(expr.shape))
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

    def loop_kernel(self, expr: Expr, out: Load) -> Kernel:
        """The default kernel for an expression without products and long reductions."""
        expr, out = loops.coalesced(expr, out)
        return self.twins.kernel(
            loops.map_kernel, expr, out, loops.tiles(expr, out, self.context.target)[0], quick=self.quick
        )

    def _written(self, expr: Expr, out: Load) -> Load:
        self.write(expr, out)
        return out

    def _joins_last_reduction(self, expr: Expr, out: Load) -> bool:
        """A pointwise function of what a normalization just wrote, such as its quantization, joins that kernel."""
        if not self._last_reduction or not isinstance(expr, Apply) or not self.steps:
            return False
        kernel, first, first_out = self._last_reduction
        if self.steps[-1].launch is not kernel or out.size != first_out.size or out.buffer is first_out.buffer:
            return False
        sequel, target = movement.reshape(expr, first_out.shape), movement.reshape(out, first_out.shape)
        if sequel is None or target is None or target.strides != first_out.strides:
            return False
        parts, place = walk(sequel), (first_out.buffer, first_out.strides, first_out.offset)
        read = {(p.buffer, p.strides, p.offset) for p in parts if isinstance(p, Load) and not p.buffer.contents}
        if read != {place} or not all(isinstance(part, Apply | Load | Scalar) for part in parts):
            return False
        stored, first.stored = first.stored, None  # it is computed again, not read
        joined = loops.long_reductions(first) and self.twins.kernel(
            loops.team_kernel, first, first_out, self.context.target, quick=self.quick, sequel=(sequel, target)
        )
        first.stored = stored
        if not isinstance(joined, Kernel):
            return False
        self.steps[-1] = Step(joined, tuple(dict.fromkeys(self.steps[-1].nodes + self.nodes)))
        return True

    def _write_loops(self, expr: Expr, out: Load) -> None:
        if loops.long_reductions(expr):
            kernel = self.twins.kernel(loops.team_kernel, expr, out, self.context.target, quick=self.quick)
            self._last_reduction = kernel, expr, out
            self.add([kernel])
            return
        tiles = loops.tiles(expr, out, self.context.target)

        def way(tile: loops.Tile) -> list[Kernel | LibraryCall]:
            return [self.twins.kernel(loops.map_kernel, expr, out, tile, quick=self.quick)]

        if len(tiles) == 1:
            self.add([self.twins.kernel(loops.map_kernel, expr, out, tiles[0], quick=self.quick)])
        else:
            self.choose(signature(expr) + signature(out), {repr(t): functools.partial(way, t) for t in tiles})


def pending_view(expr: Expr) -> Load | None:
    """How `expr` reads the product that is still to be computed, if it does."""
    if not expr.pending:
        return None
    if isinstance(expr, Load):
        return None if expr.stored else expr
    return next((part for part in walk(expr) if isinstance(part, Load) and part.pending), None)
