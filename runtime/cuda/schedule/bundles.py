"""Joins pointwise kernels that follow one another, where each launch is felt."""

from __future__ import annotations

from collections.abc import Sequence

from onnx_opt.runtime.cuda.codegen.bundles import Write, bundle_kernel
from onnx_opt.runtime.cuda.ir.expressions import buffers_read
from onnx_opt.runtime.cuda.schedule.choices import Choice, Options, only

_MOST_WRITES = 8


def choice(options: Options, writes: Sequence[Write]) -> Choice:
    """Their expressions must be snapshots."""
    kernel = options.memo.kernel(bundle_kernel, tuple(writes), fast_math=options.fast_math)
    read = (expr for write in writes for expr in (write.expr, write.shift) if expr)
    return only(kernel, reads=buffers_read(*read), bundle=tuple(writes))


def can_join(earlier: Choice, later: Choice) -> bool:
    writes = (*earlier.bundle, *later.bundle)
    if not earlier.bundle or not later.bundle or len(writes) > _MOST_WRITES:
        return False
    return earlier.writes.isdisjoint(later.reads) and later.writes.isdisjoint(earlier.reads)
