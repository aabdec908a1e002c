"""The candidates for fused attention."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from onnx_opt.runtime.cuda.codegen import attention, attention_pipeline
from onnx_opt.runtime.cuda.codegen.attention import QUERIES_OF_A_WARP, Heads, Split
from onnx_opt.runtime.cuda.codegen.attention_pipeline import Teams
from onnx_opt.runtime.cuda.ir.expressions import Expr, Load, buffers_read, signature, snapshot
from onnx_opt.runtime.cuda.ir.sizes import Point, ceil_div, fixed
from onnx_opt.runtime.cuda.ir.target import Target
from onnx_opt.runtime.cuda.schedule.choices import Candidate, Choice, Options, Parts

_FEW_WARPS = 4
_MANY_WARPS = 8
_MANY_KEYS = 1024
_TEAMS = (Teams(1, 4, 64), Teams(4, 1, 64), Teams(1, 3, 64), Teams(2, 1, 128), Teams(2, 1, 64))
_TEAMS_TO_TIME = 3


def choice(options: Options, heads: Heads, view: Load, expr: Expr, out: Load) -> Choice:
    """`expr` reads the attention's results through `view`."""
    heads, expr = snapshots(heads, expr)

    def generate(plan: Split | Teams) -> Parts:
        kernel = attention_pipeline.kernel if isinstance(plan, Teams) else attention.kernel
        return [options.memo.kernel(kernel, heads, view.buffer, expr, out, plan, options.target)]

    def candidates(point: Point) -> Mapping[str, Candidate]:
        plans: list[Split | Teams] = [*_teams(heads, options.target), *_splits(heads, options.target, point)]
        return {repr(plan): functools.partial(generate, plan) for plan in plans}

    operands = (heads.q, heads.k, heads.v, heads.score, expr, *filter(None, [heads.lengths]))
    return Choice(
        problem=repr(([*map(signature, operands)], heads.past is None)),
        work=heads.flops,
        candidates=candidates,
        reads=buffers_read(*operands),
        writes={out.buffer},
        lengths=buffers_read(heads.lengths) if heads.lengths else set(),
    )


def snapshots(heads: Heads, expr: Expr) -> tuple[Heads, Expr]:
    copies: dict[Expr, Any] = {}
    lengths = heads.lengths and snapshot(heads.lengths, copies)
    heads = replace(heads, q=snapshot(heads.q, copies), score=snapshot(heads.score, copies), lengths=lengths)
    return heads, snapshot(expr, copies)


def smallest_split(heads: Heads, target: Target) -> Split | None:
    """None if the GPU's shared memory is too small for these heads."""
    splits = [Split(_FEW_WARPS)] if target.has_warpgroups else [Split(_FEW_WARPS), Split(_FEW_WARPS, keys=32)]
    return next((split for split in splits if split.shared_bytes(heads) <= target.shared_bytes), None)


def _teams(heads: Heads, target: Target) -> list[Teams]:
    """The likely best first. Where the queries leave multiprocessors idle, the keys had better be shared out."""
    if not attention_pipeline.applies(heads, target):
        return []
    batch, count, queries, _ = map(fixed, heads.q.shape)
    if batch * count * ceil_div(queries, QUERIES_OF_A_WARP * _FEW_WARPS) < target.multiprocessors:
        return []
    return [plan for plan in _TEAMS if plan.fits(heads, target)][:_TEAMS_TO_TIME]


def _splits(heads: Heads, target: Target, point: Point) -> list[Split]:
    """The likely best first. Keys are shared out only where the queries alone leave multiprocessors idle."""
    batch, count, queries, _ = map(point, heads.q.shape)
    smallest = smallest_split(heads, target)
    assert smallest
    found = [smallest]
    larger = replace(smallest, warps=_MANY_WARPS)
    queries_of_a_block = QUERIES_OF_A_WARP * _FEW_WARPS
    if queries > queries_of_a_block and larger.shared_bytes(heads) <= target.shared_bytes:
        found.append(larger)
    if target.has_warpgroups and batch * count * ceil_div(queries, queries_of_a_block) < 3 * target.multiprocessors:
        turns = ceil_div(point(heads.k.shape[2]), smallest.keys)
        found += [replace(split, split_k=split_k) for split in found for split_k in (2, 3, 4) if split_k <= turns]
    elif target.has_warpgroups and point(heads.k.shape[2]) >= _MANY_KEYS:
        longer = replace(smallest, keys=2 * smallest.keys)
        if 3 * longer.shared_bytes(heads) <= target.shared_bytes:
            found.append(longer)
    return found + [replace(split, persistent=True) for split in found[:2] if _can_persist(heads, split, target, point)]


def _can_persist(heads: Heads, split: Split, target: Target, point: Point) -> bool:
    """It pays where blocks are many and short. Causal ones differ in length, which the hardware shares out better."""
    if heads.past is not None or heads.lengths or not isinstance(heads.q, Load) or split.split_k > 1:
        return False
    persistent = replace(split, persistent=True)
    batch, count, queries, _ = map(point, heads.q.shape)
    blocks = batch * count * ceil_div(queries, QUERIES_OF_A_WARP * split.warps)
    fits = persistent.shared_bytes(heads) <= target.shared_bytes and point(heads.k.shape[2]) < _MANY_KEYS
    return fits and blocks > attention.resident_blocks(heads, persistent, target)
