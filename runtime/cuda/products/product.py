"""A matrix product or a convolution, and the ways to compute it together with what follows."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.dtypes import FLOAT32
from onnx_opt.runtime.cuda.codegen import tensor_cores
from onnx_opt.runtime.cuda.codegen.emitter import NeedsMemoryError
from onnx_opt.runtime.cuda.codegen.tensor_cores import Operands, Tiling
from onnx_opt.runtime.cuda.launches import Activation, Kernel, LibraryCall
from onnx_opt.runtime.cuda.products.epilogues import Epilogue, largest_epilogue, replaced
from onnx_opt.runtime.cuda.products.pending import Pending
from onnx_opt.runtime.cuda.trace import movement
from onnx_opt.runtime.cuda.trace.builder import Builder
from onnx_opt.runtime.cuda.trace.expressions import Apply, Buffer, Expr, Load, Reduce, cast, signature
from onnx_opt.runtime.cuda.trace.sizes import dense_strides
from onnx_opt.runtime.cuda.trace.weights import repacked
from onnx_opt.runtime.cuda.tuning import Way

Parts = list[Kernel | LibraryCall]


@dataclass(kw_only=True)
class Product(Pending):
    operands: Operands
    on_tensor_cores: bool
    """Whether our own kernel can compute it."""
    library: Callable[[Load, Load, Load | None, Load | None, Activation], LibraryCall | None] | None
    """Makes the call from the first operand, the result, the bias, the residual and the activation."""
    first: Expr
    """The first operand as the library takes it, once it is in memory."""
    library_first: bool = True
    """Whether the library is the better guess when there is no time to try."""
    has_gelu: bool = False

    def write_matrix(self, builder: Builder, view: Load, expr: Expr, out: Load) -> None:
        operands, writer = self.operands, _Writer(self, builder, view, expr, out)
        if operands.raw:  # layers that differ a little in depth, as in a dense block, share their tuning
            depth = round(2 * math.log2(operands.b.shape[2]))
            inputs = repr((operands.a_type, operands.b.shape[:2], depth, operands.a.cost))
        else:
            inputs = signature(operands.a) + signature(operands.packed or operands.b)
        problem = (inputs, signature(expr), signature(out), builder.context.tf32, builder.quick)
        builder.choose(repr(problem), writer.ways(), writer.by_loops)


class _Writer:
    """The ways to compute one product with its epilogue."""

    def __init__(self, product: Product, builder: Builder, view: Load, expr: Expr, out: Load) -> None:
        self._product, self._builder, self._view, self._expr, self._out = product, builder, view, expr, out

    def ways(self) -> dict[str, Way]:
        product, context = self._product, self._builder.context
        own: dict[str, Way] = {}
        if product.on_tensor_cores:
            tilings = tensor_cores.tilings(product.operands, context.target)
            own = {repr(tiling): functools.partial(self._by_own_kernel, tiling) for tiling in tilings}
            if product.operands.raw or product.operands.packed:
                own |= {f"staged {t}": functools.partial(self._by_own_kernel, t, staged=True) for t in tilings[:1]}
        if product.library is None:
            return own
        library: dict[str, Way] = {"library": self._by_library}
        if product.library_first or not own:
            return library | own | ({} if own else {"bare library": functools.partial(self._by_library, bare=True)})
        return own | library

    def _by_own_kernel(self, tiling: Tiling, *, staged: bool = False) -> Parts:
        operands, builder = self._product.operands, self._builder
        parts = self._unpacking() if staged else []
        if staged:
            a = self._in_memory(operands.a, parts) if operands.raw else operands.a
            operands = replace(operands, a=a, raw=None, packed=None)
        try:
            own = builder.twins.kernel(
                tensor_cores.kernel,
                operands,
                self._view.buffer,
                self._expr,
                self._out,
                tiling,
                builder.context.target,
                quick=builder.quick,
            )
        except NeedsMemoryError:
            return []
        return [*parts, own]

    def _by_library(self, *, bare: bool = False) -> Parts:
        product, parts = self._product, self._unpacking()
        assert product.library
        epilogue = Epilogue(self._view) if bare else largest_epilogue(self._expr, self._activations())
        out = self._out
        direct = epilogue.root is self._expr and out.buffer.dtype == product.sum_type and len(out.shape) == 2
        first = self._in_memory(product.first, parts)
        if direct and out.strides[1] == int(out.shape[1] > 1) and (call := self._call(first, epilogue, out)):
            return [*parts, call]
        sums = self._temporary(epilogue.root)
        if (call := self._call(first, epilogue, sums)) is None:
            return []
        return [*parts, call, self._builder.loop_kernel(replaced(self._expr, epilogue.root, sums), out)]

    def by_loops(self) -> Parts:
        """Slow, but right for any type and shape."""
        product, operands, parts = self._product, self._product.operands, self._unpacking()
        a = self._in_memory(operands.a, parts) if operands.raw else operands.a
        (batches, columns, _), rank = operands.b.shape, operands.row_rank
        row_shape, inner_shape = a.shape[1 : 1 + rank], a.shape[1 + rank :]
        shape, axes = (batches, *row_shape, columns, *inner_shape), movement.identity(len(a.shape))
        left = movement.remap(a, shape, [*axes[: 1 + rank], None, *axes[1 + rank :]])
        inner: list[movement.Source] = [(2, step) for step in dense_strides(inner_shape)]
        right = movement.remap(operands.b, shape, [(0, 1), *[None] * rank, (1, 1), *inner])
        wide = FLOAT32 if dtypes.is_float(product.sum_type) and product.sum_type.itemsize < 4 else product.sum_type
        total = Reduce("add", Apply("multiply", wide, cast(left, wide), cast(right, wide)), len(inner), window=True)
        sums = self._temporary(self._view)
        batch_stride = columns if operands.grouped else operands.rows * product.pitch
        strides = [batch_stride, *(step * product.pitch for step in dense_strides(row_shape)), 1]
        parts.append(self._builder.loop_kernel(total, sums.moved(total.shape, strides, 0)))
        return [*parts, self._builder.loop_kernel(replaced(self._expr, self._view, sums), self._out)]

    def _unpacking(self) -> Parts:
        """Fills `b` with a weight that is stored packed."""
        packed, b = self._product.operands.packed, self._product.operands.b
        return (
            [self._builder.loop_kernel(packed, b.moved(packed.shape, dense_strides(packed.shape), 0))] if packed else []
        )

    def _activations(self) -> dict[str, Activation]:
        activations: dict[str, Activation] = {"maximum": "relu"}
        if self._product.has_gelu and self._builder.quick:  # cuBLASLt's GELU is the tanh form
            activations |= {"gelu": "gelu", "gelu_tanh": "gelu"}
        return activations

    def _temporary(self, like: Expr) -> Load:
        buffer = Buffer(self._product.sum_type, self._view.buffer.size, owns_gaps=True)
        return Load(buffer, like.dtype, self._view.shape, self._view.strides)

    def _call(self, first: Load, epilogue: Epilogue, out: Load) -> LibraryCall | None:
        product, bias = self._product, None
        assert product.library
        padded = out.buffer.owns_gaps and not epilogue.residual
        shape = (product.rows, product.pitch if padded else product.columns)
        if epilogue.bias:
            row = epilogue.bias.moved((product.columns,), epilogue.bias.strides[-1:], epilogue.bias.offset)
            bias = repacked(row, "bias", product.sum_type, (product.pitch,), lambda values: values)
        residual = epilogue.residual and epilogue.residual.moved(shape, (product.pitch, 1), epilogue.residual.offset)
        pitch = out.strides[0] if len(out.shape) == 2 else product.pitch
        return product.library(first, out.moved(shape, (pitch, 1), out.offset), bias, residual, epilogue.activation)

    def _in_memory(self, expr: Expr, parts: Parts) -> Load:
        if isinstance(expr, Load):
            return expr
        staged = self._builder.allocate(expr, self._product.operands.a_type)
        parts.append(self._builder.loop_kernel(expr, staged))
        return staged
