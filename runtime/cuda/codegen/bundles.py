"""One launch for several pointwise results, any of which may go to a place that is known only on the device."""

from __future__ import annotations

from dataclasses import dataclass

from onnx_opt.rewriter.ir import dims
from onnx_opt.rewriter.ir.dims import Dim
from onnx_opt.runtime.cuda.codegen.emitter import Emitter, vector_width
from onnx_opt.runtime.cuda.codegen.loops import THREADS, loop_order, thread_point
from onnx_opt.runtime.cuda.codegen.source import BLOCK, Index
from onnx_opt.runtime.cuda.ir.expressions import Expr, Load
from onnx_opt.runtime.cuda.ir.launches import Kernel


@dataclass(frozen=True)
class Write:
    """`expr`, which has no reduction, is stored in `out`, each element `shift * stride` further on."""

    expr: Expr
    out: Load
    shift: Expr | None = None
    stride: Dim = 0


def bundle_kernel(writes: tuple[Write, ...], *, fast_math: bool) -> Kernel:
    """Each result gets blocks of its own. None may read what another writes."""
    code = Emitter(fast_math=fast_math)
    code.line("follow_previous_kernel();")
    first: Dim = 0
    for write in writes:
        out = write.out
        order = loop_order(out)
        code.width = vector_width(out, order[-1])
        count = out.size // code.width
        end = first + dims.ceil_div(count, THREADS)
        with code.block(f"if ({BLOCK} < {code.integer(end)}) {{"):
            thread = code.define("idx", f"({BLOCK} - {code.integer(first)}) * {THREADS} + threadIdx.x")
            code.line(f"if ({thread} >= {code.integer(count)}) return;")
            point = thread_point(code, thread, out, order, {order[-1]: code.width})
            shift = (
                Index(((code.define("idx", code.value(write.shift, point)), write.stride),)) if write.shift else Index()
            )
            code.store(out, point, code.value(write.expr, point), shift=shift)
            code.line("return;")
        first = end
    return code.finish("pointwise", first, THREADS)
