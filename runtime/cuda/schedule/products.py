"""The candidates for a matrix product or a convolution, together with what follows it."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from onnx_opt.rewriter.ir import dims, dtypes
from onnx_opt.rewriter.ir.dims import Dim
from onnx_opt.rewriter.ir.dtypes import FLOAT32, DType
from onnx_opt.runtime.cuda.codegen import pipeline, products
from onnx_opt.runtime.cuda.codegen.emitter import NeedsMemoryError
from onnx_opt.runtime.cuda.codegen.normalizing import Normalization
from onnx_opt.runtime.cuda.codegen.pipeline import Pipelining
from onnx_opt.runtime.cuda.codegen.products import Operands, Tiling
from onnx_opt.runtime.cuda.ir import movement
from onnx_opt.runtime.cuda.ir.expressions import (
    Apply,
    Buffer,
    Expr,
    Load,
    Reduce,
    buffers_read,
    cast,
    signature,
    snapshot,
)
from onnx_opt.runtime.cuda.ir.launches import Activation, Kernel, LibraryCall, MatmulCall
from onnx_opt.runtime.cuda.ir.sizes import Point, dense_strides, typical
from onnx_opt.runtime.cuda.ir.weights import repacked
from onnx_opt.runtime.cuda.schedule.choices import Candidate, Choice, Options, Parts
from onnx_opt.runtime.cuda.schedule.epilogues import Epilogue, largest_epilogue, replaced
from onnx_opt.runtime.cuda.schedule.loops import usual_kernel
from onnx_opt.runtime.cuda.schedule.pipelinings import pipelinings
from onnx_opt.runtime.cuda.schedule.tilings import tilings

FEW_ROWS = 4
"""Up to this many, the time goes into reading the weights."""
_SURELY_PIPELINED = 2**32
_LONG_STAGES = 8
_TALL = 2048

MakeCall = Callable[[Load, Load, Load | None, Load | None, Activation], LibraryCall | None]
"""Takes the first operand, the result, the bias, the residual and the activation."""


@dataclass(frozen=True, kw_only=True)
class Product:
    """A matrix of `rows` x `columns`, with rows `pitch` apart."""

    operands: Operands
    rows: Dim
    columns: Dim
    pitch: Dim
    sum_type: DType
    has_own_kernel: bool
    library: MakeCall | None
    first: Expr
    """The first operand as the library takes it, once it is in memory."""
    library_first: bool = True
    """Whether the library is the better guess when there is no time to try."""
    has_gelu: bool = False
    by_teams: Expr | None = None
    """The sums as a reduction for each result, which suits few rows."""


@dataclass(frozen=True)
class Site:
    """A product with what follows it. `expr` reads the sums through `view`."""

    options: Options
    product: Product
    view: Load
    expr: Expr
    out: Load

    def plans(self, point: Point) -> list[Tiling | Pipelining]:
        """Each is a kernel to compile. The pipeline wins once there is much to multiply for each result."""
        operands = self.product.operands
        tiled = tilings(operands, self.options.target, point)
        pipelined = pipelinings(operands, self.expr, self.options.target, point)
        work = point(operands.rows * operands.b.size)
        if not pipelined or work < _SURELY_PIPELINED // 4:
            return [plan for pair in itertools.zip_longest(tiled, pipelined[:2]) for plan in pair if plan]
        is_long = point(operands.tiles) >= _LONG_STAGES and work >= _SURELY_PIPELINED
        is_tall = point(operands.rows) >= _TALL
        return [*pipelined[:2], tiled[0], *pipelined[2:], *tiled[1 : 1 if is_long and is_tall else 2]]

    def kernel(self, operands: Operands, plan: Tiling | Pipelining, **sequels: Load | Normalization) -> Kernel:
        """`sequels` are the `moments` or the `normalization` that the kernel also writes."""
        options = self.options
        arguments = (operands, self.view.buffer, self.expr, self.out, plan, options.target)
        generate = pipeline.kernel if isinstance(plan, Pipelining) else products.kernel
        return options.memo.kernel(generate, *arguments, fast_math=options.fast_math, **sequels)


@dataclass(eq=False, kw_only=True)
class ProductChoice(Choice):
    site: Site


def choice(options: Options, product: Product, view: Load, expr: Expr, out: Load) -> Choice:
    """`expr` reads the sums through `view`. All three have the rows as their leading axes, and the columns last."""
    copies: dict[Expr, Any] = {}
    scattered = product.operands.scattered and snapshot(product.operands.scattered, copies)
    operands = replace(product.operands, a=snapshot(product.operands.a, copies), scattered=scattered)
    by_teams = product.by_teams and snapshot(product.by_teams, copies)
    product = replace(product, operands=operands, first=snapshot(product.first, copies), by_teams=by_teams)
    expr = snapshot(expr, copies)
    site = Site(options, product, snapshot(view, copies), expr, out)
    writer = _Writer(site)
    if operands.raw:  # layers that differ a little in depth, as in a dense block, share their tuning
        depth = round(2 * math.log2(typical(operands.b.shape[2])))
        inputs = repr((operands.a_type, operands.b.shape[:2], depth, operands.a.cost))
    else:
        inputs = signature(operands.a) + signature(operands.packed or scattered or operands.b)
    return ProductChoice(
        site=site,
        problem=repr((inputs, signature(expr), signature(out), operands.tf32, options.fast_math)),
        work=2 * operands.rows * operands.b.size,
        candidates=writer.candidates,
        last_resort=writer.by_loops,
        reads=buffers_read(operands.a, scattered or operands.b, product.first, expr),
        writes={out.buffer},
    )


class _Writer:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._options = site.options
        self._product = site.product
        self._view = site.view
        self._expr = site.expr
        self._out = site.out

    def candidates(self, point: Point) -> Mapping[str, Candidate]:
        product = self._product
        own: dict[str, Candidate] = {}
        if product.by_teams and point(product.rows) <= FEW_ROWS:
            own["teams"] = self._by_teams
        if product.has_own_kernel:
            best = self._site.plans(point)
            own |= {repr(tiling): functools.partial(self._by_own_kernel, tiling) for tiling in best}
            if product.operands.packed:
                unpacked = replace(product, operands=replace(product.operands, packed=None))
                best = replace(self._site, product=unpacked).plans(point)
            if product.operands.raw or product.operands.packed:
                for plan in best[: 1 if product.operands.raw else 2]:
                    own[f"staged {plan}"] = functools.partial(self._by_own_kernel, plan, staged=True)
        if product.library is None:
            return own
        library: dict[str, Candidate] = {"library": self._by_library}
        if not own or (product.operands.a_type == FLOAT32 and dims.is_static((product.rows,))):
            library["bare library"] = functools.partial(self._by_library, bare=True)
        return library | own if product.library_first else own | library

    def by_loops(self) -> Parts:
        """Slow, but right for any type and shape."""
        product = self._product
        operands = product.operands
        parts = self._unpacking()
        a = self._in_memory(operands.a, parts) if operands.raw else operands.a
        batches, columns, _ = operands.b.shape
        rank = operands.row_rank
        row_shape = a.shape[1 : 1 + rank]
        inner_shape = a.shape[1 + rank :]
        shape = (batches, *row_shape, columns, *inner_shape)
        axes = movement.identity(len(a.shape))
        left = movement.remap(a, shape, [*axes[: 1 + rank], None, *axes[1 + rank :]])
        inner: list[movement.Source] = [(2, step) for step in dense_strides(inner_shape)]
        right = movement.remap(operands.b, shape, [(0, 1), *[None] * rank, (1, 1), *inner])
        is_narrow = dtypes.is_float(product.sum_type) and product.sum_type.itemsize < 4
        working = FLOAT32 if is_narrow else product.sum_type
        terms = Apply("multiply", working, cast(left, working), cast(right, working))
        total = Reduce("add", terms, len(inner), window=True)
        sums = self._temporary(self._view)
        batch_stride = columns if operands.grouped else operands.rows * product.pitch
        strides = [batch_stride, *(step * product.pitch for step in dense_strides(row_shape)), 1]
        parts.append(usual_kernel(self._options, total, sums.moved(total.shape, strides, 0)))
        return [*parts, self._finishing(self._view, sums)]

    def _by_teams(self) -> Parts:
        total = self._product.by_teams
        assert total is not None
        sums = movement.reshape(cast(total, self._view.dtype), self._view.shape)
        assert sums is not None
        try:
            return [self._finishing(self._view, sums)]
        except NeedsMemoryError:
            return []

    def _by_own_kernel(self, tiling: Tiling | Pipelining, *, staged: bool = False) -> Parts:
        operands = self._product.operands
        parts = self._unpacking() if staged else []
        if staged:
            a = self._in_memory(operands.a, parts) if operands.raw else operands.a
            operands = replace(operands, a=a, raw=None, packed=None)
        try:
            return [*parts, self._site.kernel(operands, tiling)]
        except NeedsMemoryError:
            return []

    def _by_library(self, *, bare: bool = False) -> Parts:
        product = self._product
        out = self._out
        parts = self._unpacking()
        epilogue = Epilogue(self._view) if bare else largest_epilogue(self._expr, self._activations())
        direct = epilogue.root is self._expr and out.buffer.dtype == product.sum_type and len(out.shape) == 2
        first = self._in_memory(product.first, parts)
        if direct and out.strides[1] == int(out.shape[1] != 1) and (call := self._call(first, epilogue, out)):
            return [*parts, call]
        sums = self._temporary(epilogue.root)
        if (call := self._call(first, epilogue, sums)) is None:
            return []
        return [*parts, call, self._finishing(epilogue.root, sums)]

    def _finishing(self, part: Expr, computed: Expr) -> Kernel:
        """Writes the result, given a part of it."""
        return usual_kernel(self._options, replaced(self._expr, part, computed), self._out)

    def _unpacking(self) -> list[Kernel]:
        """Fills `b` with what is stored in another form."""
        packed = self._product.operands.packed or self._product.operands.scattered
        if not packed:
            return []
        unpacked = self._product.operands.b.moved(packed.shape, dense_strides(packed.shape), 0)
        return [usual_kernel(self._options, packed, unpacked)]

    def _activations(self) -> dict[str, Activation]:
        activations: dict[str, Activation] = {"maximum": "relu"}
        if self._product.has_gelu and self._options.fast_math:  # cuBLASLt's GELU is the tanh form
            activations |= {"gelu": "gelu", "gelu_tanh": "gelu"}
        return activations

    def _temporary(self, like: Expr) -> Load:
        buffer = Buffer(self._product.sum_type, self._view.buffer.size, owns_gaps=True)
        return Load(buffer, like.dtype, self._view.shape, self._view.strides)

    def _call(self, first: Load, epilogue: Epilogue, out: Load) -> LibraryCall | None:
        product = self._product
        assert product.library
        padded = out.buffer.owns_gaps and not epilogue.residual
        shape = (product.rows, product.pitch if padded else product.columns)
        bias = None
        if epilogue.bias:
            row = epilogue.bias.moved((product.columns,), epilogue.bias.strides[-1:], epilogue.bias.offset)
            bias = repacked(row, "bias", product.sum_type, (product.pitch,), lambda values: values)
        residual = epilogue.residual and epilogue.residual.moved(shape, (product.pitch, 1), epilogue.residual.offset)
        pitch = out.strides[0] if len(out.shape) == 2 else product.pitch
        call = product.library(first, out.moved(shape, (pitch, 1), out.offset), bias, residual, epilogue.activation)
        if call is None or call.is_static or (isinstance(call, MatmulCall) and call.can_pad_rows):
            return call
        return None

    def _in_memory(self, expr: Expr, parts: list[Kernel]) -> Load:
        if isinstance(expr, Load):
            return expr
        buffer = Buffer(self._product.operands.a_type, expr.size, may_overflow_fp16=expr.may_overflow_fp16)
        staged = Load(buffer, expr.dtype, expr.shape, dense_strides(expr.shape))
        parts.append(usual_kernel(self._options, expr, staged))
        return staged
