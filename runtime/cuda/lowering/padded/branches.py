"""An If on a count. Both branches are computed, and the device chooses between their results."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnx_opt.rewriter.ir import dims
from onnx_opt.rewriter.ops.registry import Value
from onnx_opt.runtime.cuda.ir.expressions import DeclinedError
from onnx_opt.runtime.cuda.lowering.arrays import Traced
from onnx_opt.runtime.cuda.lowering.padded.counts import CountArray, Counts, NeededOnHostError, sizes_of
from onnx_opt.runtime.cuda.lowering.padded.rules import require


def either(counts: Counts, condition: CountArray, lower_branch: Callable[[bool], Sequence[Value]]) -> list[Value]:
    holds = counts.array(condition).reshape(())
    outer = counts.taken
    results = []
    try:
        for branch, taken in ((True, holds), (False, ~holds)):
            counts.taken = taken if outer is None else outer & taken
            results.append(lower_branch(branch))
        return [_chosen(counts, holds, *pair) for pair in zip(*results, strict=True)]
    except (DeclinedError, ValueError, IndexError, ZeroDivisionError):
        raise NeededOnHostError from None  # the branch at fault may never be taken
    finally:
        counts.taken = outer


def _chosen(counts: Counts, holds: Traced, first: Value, second: Value) -> Value:
    xp = holds.xp
    require(len(sizes_of(first)) == len(sizes_of(second)))
    sizes = []
    for a, b in zip(sizes_of(first), sizes_of(second), strict=True):
        key = ("either", holds.expr, a, b)
        if a != b and key not in counts.known:
            count = xp.where(holds, counts.value(a), counts.value(b))
            counts.known[key] = counts.new(count, dims.maximum(*counts.room((a, b))))
        sizes.append(counts.known.get(key, a))
    room = counts.room(sizes)
    arrays = [counts.array(value) for value in (first, second)]
    filled = [
        xp.pad(array, [(0, size - own) for size, own in zip(room, array.dims, strict=True)])
        for array in arrays
        if array.expr.size
    ]
    if not filled:
        return counts.padded(xp.zeros(room, arrays[0].dtype), sizes)
    return counts.padded(xp.where(holds, *filled) if len(filled) == 2 else filled[0], sizes)
