"""The candidates for attention with one query."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence, Set
from dataclasses import replace

from onnx_opt.rewriter.ir import dims
from onnx_opt.runtime.cuda.codegen import single_query
from onnx_opt.runtime.cuda.codegen.attention import Heads
from onnx_opt.runtime.cuda.codegen.bundles import Write
from onnx_opt.runtime.cuda.codegen.single_query import KEYS_OF_A_WARP, Appends, Share
from onnx_opt.runtime.cuda.ir.expressions import Buffer, Expr, Load, buffers_read, signature
from onnx_opt.runtime.cuda.ir.sizes import Point
from onnx_opt.runtime.cuda.ir.target import Target
from onnx_opt.runtime.cuda.schedule.attention import snapshots
from onnx_opt.runtime.cuda.schedule.choices import Candidate, Choice, Options, Parts

_WARPS = (4, 8)
_SPLITS = (1, 2, 4, 8)
_CANDIDATES = 4
_RESIDENT_WARPS = 16


def choice(options: Options, heads: Heads, view: Load, expr: Expr, out: Load) -> Choice:
    """`expr` reads the attention's results through `view`."""
    return _choice(options, *snapshots(heads, expr), view.buffer, out, Appends())


def _choice(options: Options, heads: Heads, expr: Expr, results: Buffer, out: Load, appends: Appends) -> Choice:
    taken = [write for write in (appends.key, appends.value) if write]
    computed = [heads.q, heads.score, expr, *(write.expr for write in taken)]
    bounds = [each for each in (heads.lengths, *(write.shift for write in taken)) if each]

    def generate(share: Share) -> Parts:
        return [options.memo.kernel(single_query.kernel, heads, appends, results, expr, out, share)]

    def candidates(point: Point) -> Mapping[str, Candidate]:
        return {repr(share): functools.partial(generate, share) for share in _shares(heads, options.target, point)}

    def taking_over(writes: Sequence[Write], written: Set[Buffer]) -> Choice | None:
        key, value = (next((write for write in writes if _appends_to(write, x)), None) for x in (heads.k, heads.v))
        if len({key, value} - {None}) < len(writes) or (key and key is value):
            return None
        shifts = [write.shift for write in writes if write.shift]
        read = buffers_read(*computed, *bounds, *shifts, *(write.expr for write in writes))
        read |= {view.buffer for view, write in ((heads.k, key), (heads.v, value)) if not write}
        if any(write.out.buffer in read for write in writes):
            return None
        is_early = all(
            each.is_state and each not in written for each in buffers_read(heads.k, heads.v, *bounds, *shifts)
        )
        return _choice(options, heads, expr, results, out, Appends(key, value, is_early))

    operands = (heads.k, heads.v, *computed, *bounds)
    return Choice(
        problem=repr(([*map(signature, operands)], appends.is_early)),
        work=heads.flops,
        candidates=candidates,
        reads=buffers_read(*operands),
        writes={out.buffer, *(write.out.buffer for write in taken)},
        lengths=buffers_read(heads.lengths) if heads.lengths else set(),
        taking_over=taking_over,
    )


def _appends_to(write: Write, cache: Load) -> bool:
    """Whether it writes one row of each head, at a place that differs only between the items of the batch."""
    row = cache.moved((*cache.shape[:2], 1, cache.shape[3]), cache.strides, cache.offset)
    out = write.out
    if (out.buffer, out.shape, out.strides, out.offset) != (row.buffer, row.shape, row.strides, row.offset):
        return False
    return write.shift is not None and write.shift.axes <= 1 and write.stride == cache.strides[2]


def _shares(heads: Heads, target: Target, point: Point) -> list[Share]:
    """The likely best first: as many warps as the keys can occupy and the GPU can hold."""
    groups = point(dims.volume(single_query.grid_of(heads)))
    wanted = min(point(heads.k.shape[2]) / KEYS_OF_A_WARP / 2, _RESIDENT_WARPS * target.multiprocessors / groups)
    wanted = max(wanted, _WARPS[0])

    def distance(share: Share) -> tuple[float, int]:
        ratio = share.warps * share.split_k / wanted
        return max(ratio, 1 / ratio), share.split_k

    shares = [Share(warps) for warps in _WARPS]
    if target.has_warpgroups:
        shares = [replace(share, split_k=split_k) for share in shares for split_k in _SPLITS]
    fitting = [share for share in shares if share.shared_bytes(heads) <= target.shared_bytes]
    return sorted(fitting, key=distance)[:_CANDIDATES]
