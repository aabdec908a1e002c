"""How a product of few rows is shared out.

It is not tuned: a trial finds its weights in the cache, where a real step never does.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from onnx_opt.runtime.cuda.codegen import few_rows
from onnx_opt.runtime.cuda.codegen.emitter import NeedsMemoryError
from onnx_opt.runtime.cuda.codegen.few_rows import FewRows, Share
from onnx_opt.runtime.cuda.ir.expressions import Expr, Load, buffers_read, snapshot
from onnx_opt.runtime.cuda.ir.sizes import fixed
from onnx_opt.runtime.cuda.ir.target import Target
from onnx_opt.runtime.cuda.schedule.choices import Choice, Options, only

_LEAST_TURNS = 2
_HELD_WORDS = 64
_NIBBLES = 32
"""In one load."""


def choice(options: Options, product: FewRows, expr: Expr, out: Load) -> Choice:
    """Raises NeedsMemoryError for a part of the first operand that the kernel cannot compute."""
    copies: dict[Expr, Any] = {}
    product = replace(product, a=snapshot(product.a, copies))
    expr = snapshot(expr, copies)
    try:
        kernel = options.memo.kernel(
            few_rows.kernel, product, expr, out, _share(product, options.target), options.target
        )
    except NeedsMemoryError as need:
        raise NeedsMemoryError(next(part for part, copy in copies.items() if copy is need.expr)) from None
    return only(kernel, reads=buffers_read(product.a, expr))


def _share(product: FewRows, target: Target) -> Share:
    rows, inner = map(fixed, product.a.shape)
    blocks = fixed(product.weights[0].shape[0]) * len(product.weights) // 16
    # Each block reads all the rows, which then weigh as much as 16 columns of weights.
    lines = 4 if rows > 8 and blocks >= 4 * target.multiprocessors else 2
    span = min(map(few_rows.span_of, product.weights))
    pieces = inner // span
    if span == _NIBBLES and rows <= few_rows.MOST_STAGED_ROWS:
        # So few bytes take less time than a second wave of blocks would, or a thread's second turn.
        if blocks >= 4 * target.multiprocessors:
            return Share(4 if pieces <= _NIBBLES * 4 else 8, 4, _HELD_WORDS)
        if blocks <= 2 * target.multiprocessors and pieces >= 4 * 16:
            return Share(16, 2, _HELD_WORDS)
    most = 16 if blocks <= target.multiprocessors else 8
    warps = next((warps for warps in (most, 8) if pieces >= 4 * warps * _LEAST_TURNS), 4)
    return Share(warps, lines, _HELD_WORDS if rows <= 8 else _HELD_WORDS // 2)
