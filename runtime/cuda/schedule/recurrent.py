"""The ways to share out a recurrent layer, ranked by a model of the clocks that one step takes."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping

import numpy as np

from onnx_opt.runtime.cuda.codegen import recurrent
from onnx_opt.runtime.cuda.codegen.products import CHUNK_BYTES
from onnx_opt.runtime.cuda.codegen.recurrent import COUNTERS, Recurrence, Share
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
_ROWS = {2: (8, 16, 32), 4: (1, 2, 4, 8, 16)}
"""By the operands' bytes."""
_LONGEST_TIMED = 1024
"""Trials of more steps than this would take too long."""
_CANDIDATES_OF_A_KIND = 2
_WORTH_TIMING = 2
"""Times the best one's estimate."""
# Estimates. A block's meeting with the others takes these many clocks, and it reads these many bytes in a clock.
_BLOCK_CLOCKS = 600
_CLUSTER_CLOCKS = 1200
_CREW_CLOCKS = 3000
_CACHE_BYTES = 32
_SHARED_BYTES = 128
_CLUSTERED_SHARE = 0.82
"""Clusters do not fill every group of multiprocessors."""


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
    results = [*(phase.operand for phase in phases), *(expr for phase in phases for expr, _ in phase.writes)]
    return Choice(
        problem=repr(("recurrent", signature(layer.weights), *map(signature, results), options.fast_math)),
        work=layer.batch * layer.weights.size,
        candidates=candidates,
        reads=buffers_read(layer.weights, layer.operands, *results),
        writes={layer.operands.buffer, *(view.buffer for phase in phases for _, view in phase.writes)},
    )


def _shares(layer: Recurrence, target: Target) -> Iterator[Share]:
    largest_cluster = MOST_CLUSTER_BLOCKS if target.has_warpgroups else 1
    for tiles, parts, rows in itertools.product(range(1, _MOST_WARPS + 1), _PARTS, _ROWS[layer.itemsize]):
        share = Share(tiles, parts, rows, has_crew=True)
        has_thread_for_each_cell = share.units(layer) * rows <= share.threads
        is_short = share.turns(layer) <= _SHORT_TURNS and layer.itemsize == 2
        has_registers = tiles * parts <= (_MOST_SHORT_WARPS if is_short else _MOST_WARPS)
        if has_registers and has_thread_for_each_cell and share.shared_bytes(layer) <= target.shared_bytes:
            yield share
            if share.slices(layer) <= largest_cluster:
                yield Share(tiles, parts, rows, has_crew=False)


def _clocks(layer: Recurrence, batch: int, target: Target, share: Share) -> float:
    slices = share.slices(layer)
    chains = len(layer.backwards) * ceil_div(batch, share.rows)
    turns = share.turns(layer)
    passes = share.rows // 8 if layer.itemsize == 2 else share.rows
    # A warp's turn with one pass of rows takes about 4 clocks of the multiprocessor, and its turns follow one another.
    clocks = turns * (4 * passes * share.tiles * share.parts + 40) + 4 * share.parts * layer.gates
    clocks += share.rows * layer.chunks * CHUNK_BYTES // _CACHE_BYTES + share.stored_bytes(layer) // _SHARED_BYTES
    if share.has_crew:
        if chains * slices > target.multiprocessors:  # the weights are read again in each step
            clocks += 2 * turns * share.threads * CHUNK_BYTES // _CACHE_BYTES
        return _CREW_CLOCKS + ceil_div(chains * slices, target.multiprocessors) * (clocks + _BLOCK_CLOCKS)
    if slices == 1:
        return ceil_div(chains, target.multiprocessors) * (clocks + _BLOCK_CLOCKS)
    resident = max(int(_CLUSTERED_SHARE * target.multiprocessors) // slices, 1)
    return ceil_div(chains, resident) * (clocks + _CLUSTER_CLOCKS)
