"""The ways to share out a recurrent layer, ranked by a model of the clocks that one step takes."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping

import numpy as np

from onnx_opt.runtime.cuda.codegen import recurrent
from onnx_opt.runtime.cuda.codegen.products import CHUNK_BYTES
from onnx_opt.runtime.cuda.codegen.recurrence import Recurrence, Share
from onnx_opt.runtime.cuda.codegen.recurrent import COUNTERS
from onnx_opt.runtime.cuda.ir.expressions import Buffer, Load, Scalar, buffers_read, signature
from onnx_opt.runtime.cuda.ir.sizes import Point, ceil_div
from onnx_opt.runtime.cuda.ir.target import MOST_CLUSTER_BLOCKS, Target
from onnx_opt.runtime.cuda.schedule.choices import Candidate, Choice, Options, Parts
from onnx_opt.runtime.cuda.schedule.loops import usual_kernel

_COUNT = np.dtype(np.uint64)
_MOST_WARPS = 16
_MOST_SHORT_WARPS = 32
_SHORT_TURNS = 4
"""Warps with this few need so few registers that a block can have more of them."""
_PARTS = (1, 2, 3, 4, 6, 8, 16)
_ROWS = {2: (4, 8, 16, 32), 4: (1, 2, 4, 8, 16)}
"""By the operands' bytes."""
_LONGEST_TIMED = 1024
"""Trials of more steps than this would take too long."""
_CANDIDATES_OF_A_KIND = 3
_WORTH_TIMING = 1.5
"""Times the best one's estimate."""
# Clocks, fitted to an H200. A step waits this long for the one before, and then for each of a warp's turns.
_CLUSTER_CLOCKS = 550
_CREW_CLOCKS = 2500
_TURN_CLOCKS = 7
# A multiprocessor spends these on each warp, on a warp's turn with one pass of rows, and on a chunk from another block.
_WARP_CLOCKS = 11
_PASS_CLOCKS = 5
_SENT_CLOCKS = 2
_FETCHED_CLOCKS = 1
# It reads these many bytes of weights in a clock.
_CACHE_BYTES = 40
_SHARED_BYTES = 200
_GROUP_MULTIPROCESSORS = 16
"""A cluster lies within one group. Some groups have fewer, which costs about one cluster."""


def fits(layer: Recurrence, target: Target) -> bool:
    return any(_shares(layer, target))


def choice(options: Options, layer: Recurrence) -> Choice:
    target = options.target
    counters = Load(Buffer(_COUNT, COUNTERS), _COUNT, (COUNTERS,), (1,))
    shares = list(_shares(layer, target))

    def parts(share: Share) -> Parts:
        kernel = options.memo.kernel(recurrent.kernel, layer, share, counters, target, fast_math=options.fast_math)
        if share.has_crew:
            return [usual_kernel(options, Scalar(0, _COUNT, counters.shape), counters), kernel]
        return [kernel]

    def candidates(point: Point) -> Mapping[str, Candidate]:
        clocks = functools.partial(_clocks, layer, point(layer.batch), target)
        ranked = sorted(shares, key=clocks)
        best = ranked[:1]
        if point(layer.length) <= _LONGEST_TIMED:
            close = [share for share in ranked if clocks(share) <= _WORTH_TIMING * clocks(ranked[0])]
            for has_crew in (False, True):
                best += [share for share in close if share.has_crew == has_crew][:_CANDIDATES_OF_A_KIND]
        return {repr(share): functools.partial(parts, share) for share in best}

    phases = list(itertools.chain(*layer.phases))
    results = [expr for phase in phases for expr in phase.results]
    return Choice(
        problem=repr(("recurrent", signature(layer.weights), *map(signature, results), options.fast_math)),
        work=layer.batch * layer.weights.size,
        candidates=candidates,
        reads=buffers_read(layer.weights, layer.operands, *results),
        writes={layer.operands.buffer, *(view.buffer for phase in phases for _, view in phase.writes)},
    )


def _shares(layer: Recurrence, target: Target) -> Iterator[Share]:
    largest_cluster = MOST_CLUSTER_BLOCKS if target.has_warpgroups else 1
    for fields in itertools.product(range(1, _MOST_WARPS + 1), _PARTS, _ROWS[layer.itemsize], (True, False)):
        share = Share(*fields)
        units = share.units(layer)
        has_idle_tile = units * layer.gates <= 16 * (share.tiles - 1)
        if has_idle_tile or not (share.has_crew or share.slices(layer) <= largest_cluster):
            continue
        has_thread_for_each_cell = units * share.rows <= share.threads
        is_short = share.turns(layer) <= _SHORT_TURNS and layer.itemsize == 2
        has_registers = share.tiles * share.parts <= (_MOST_SHORT_WARPS if is_short else _MOST_WARPS)
        if has_registers and has_thread_for_each_cell and share.shared_bytes(layer) <= target.shared_bytes:
            yield share


def _clocks(layer: Recurrence, batch: int, target: Target, share: Share) -> float:
    slices = share.slices(layer)
    chains = len(layer.backwards) * ceil_div(batch, share.rows)
    turns = share.turns(layer)
    passes = ceil_div(share.rows, 8) if layer.itemsize == 2 else share.rows
    work = share.tiles * share.parts * (_WARP_CLOCKS + _PASS_CLOCKS * turns * passes)
    work += share.stored_bytes(layer) // _SHARED_BYTES
    chunks = min(batch, share.rows) * layer.chunks
    if share.has_crew:
        tasks = ceil_div(chains * slices, target.multiprocessors)
        if tasks > 1:  # the weights are read again in each step
            work += 2 * turns * share.threads * CHUNK_BYTES // _CACHE_BYTES
        return _CREW_CLOCKS + tasks * (work + _TURN_CLOCKS * turns + _FETCHED_CLOCKS * chunks)
    if slices > 1:
        work += _SENT_CLOCKS * chunks
    blocks = ceil_div(chains, _clusters(target, slices))
    resident = target.resident_blocks(share.threads, share.registers(layer), share.shared_bytes(layer))
    return ceil_div(blocks, max(resident, 1)) * (_CLUSTER_CLOCKS + _TURN_CLOCKS * turns) + blocks * work


def _clusters(target: Target, blocks: int) -> int:
    """How many run at once, with a multiprocessor for each block."""
    if blocks <= 2:
        return max(target.multiprocessors // blocks, 1)
    groups = target.multiprocessors // _GROUP_MULTIPROCESSORS
    return max(groups * (_GROUP_MULTIPROCESSORS // blocks) - 1, 1)
