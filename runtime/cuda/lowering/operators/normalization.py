"""Normalizations. Those of large images take their statistics in one pass, piece by piece."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from onnx_opt.rewriter.ir import dims
from onnx_opt.rewriter.ops.nn import normalization
from onnx_opt.rewriter.ops.registry import Value
from onnx_opt.runtime.cuda.ir import movement
from onnx_opt.runtime.cuda.ir.expressions import Apply, Expr, Load, Reduce, walk, without_float_casts
from onnx_opt.runtime.cuda.ir.weights import is_weight
from onnx_opt.runtime.cuda.lowering import operations, reductions
from onnx_opt.runtime.cuda.lowering.arrays import Traced
from onnx_opt.runtime.cuda.lowering.builder import Task
from onnx_opt.runtime.cuda.lowering.namespace import Tracer
from onnx_opt.runtime.cuda.lowering.registry import lowering
from onnx_opt.runtime.cuda.lowering.windows import channels_last
from onnx_opt.runtime.cuda.schedule.statistics import Statistics

# With channels last, a group's elements lie apart, which one team for the group reads badly.
_LEAST_STRIDED = 8192
_LEAST_POSITIONS = 256
# Past this many elements, a team finds none of its group in a cache when it comes back to it.
_LONGEST_GROUP = 1 << 17


def _normalizing(definition: Callable[..., Value]) -> Callable[..., Value]:
    """However large its input may be, the result is of the size of its weights, and so can be stored in 16 bits."""

    def normalize(xp: Tracer, x: Value, *weights: Value, **attributes: Any) -> Value:
        results = definition(xp, x, *weights, **attributes)
        y = results[0] if isinstance(results, tuple) else results
        if isinstance(y, Traced) and isinstance(y.expr, Apply):
            y.expr.may_overflow_fp16 = any(xp.lift(each).may_overflow_fp16 for each in weights if each is not None)
        return results

    return normalize


lowering("LayerNormalization")(_normalizing(normalization.layer_normalization))
lowering("RMSNormalization")(_normalizing(normalization.rms_normalization))


@lowering("InstanceNormalization")
@_normalizing
def instance_normalization(xp: Tracer, x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    x = xp.traced(x)
    if x.ndim > 2 and _is_large(xp, x, 1):
        return _by_pieces(xp, x, scale, bias, x.shape[1], epsilon)
    return normalization.instance_normalization(xp, x, scale, bias, epsilon=epsilon)


@lowering("GroupNormalization")
@_normalizing
def group_normalization(
    xp: Tracer, x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    x = xp.traced(x)
    if x.ndim > 2 and _is_large(xp, x, xp.env.hint(x.dims[1]) // num_groups):
        return _by_pieces(xp, x, scale, bias, num_groups, epsilon)
    return normalization.group_normalization(xp, x, scale, bias, num_groups=num_groups, epsilon=epsilon)


def _is_large(xp: Tracer, x: Traced, group_channels: int) -> bool:
    """Either way is right for all sizes, so the request at hand decides, without a guard."""
    batch, channels, *image = map(xp.env.hint, x.dims)
    positions = math.prod(image)
    if not batch * channels or positions < _LEAST_POSITIONS:
        return False
    group = positions * group_channels
    if reductions.fastest_axis(x.expr) == 1:
        return group_channels == 1 or group >= _LEAST_STRIDED
    return group > _LONGEST_GROUP or reductions.leaves_idle(batch * channels // group_channels, 3 * group)


def _by_pieces(xp: Tracer, x: Traced, scale: Value, bias: Value, groups: Any, epsilon: float) -> Value:
    batch, channels = x.shape[:2]
    positions = math.prod(x.shape[2:])
    x = Traced(xp, operations.movable(xp.builder, x.expr, operations.CHEAP))
    earlier = len(xp.builder.tasks)
    counts, *of_pieces = _moments_of_pieces(xp, x.reshape(batch, channels, positions))
    grouped = (batch, groups, channels // groups)
    means, squares = (each.reshape(*grouped, each.shape[2]) for each in of_pieces)
    total = positions * grouped[2]
    mean = xp.sum(means * counts, (2, 3), keepdims=True) / total
    apart = means - mean
    variance = xp.sum(squares + apart * apart * counts, (2, 3), keepdims=True) / total
    scale = scale.reshape(groups, scale.shape[0] // groups, 1)
    # Spread over the channels, they are read as the image is.
    spread = [xp.broadcast_to(each, (*grouped, 1)) for each in (mean, scale / xp.sqrt(variance + epsilon))]
    mean, factor = _stored_together(xp, spread[0].expr, spread[1].expr, range(4))
    _offer_to_producer(xp, x.expr, xp.lift(scale), epsilon, (mean.expr, factor.expr), xp.builder.tasks[earlier:])
    if bias.shape[0] != channels:
        bias = xp.broadcast_to(bias[:, None], grouped[1:])
    per_channel = (channels, *[1] * (x.ndim - 2))
    mean, factor = (each.reshape(batch, *per_channel) for each in (mean, factor))
    return (x - mean) * factor + bias.reshape(per_channel)


def _offer_to_producer(
    xp: Tracer, x: Expr, scale: Expr, epsilon: float, results: tuple[Expr, Expr], tasks: Sequence[Task]
) -> None:
    """A product that wrote `x` could sum it on the way, in place of these tasks."""
    mean, factor = results
    if not dims.is_static(x.shape) or any(isinstance(part, Load) and not is_weight(part) for part in walk(scale)):
        return
    rows = movement.reshape(channels_last(without_float_casts(x)), (x.size // x.shape[1], x.shape[1]))
    if isinstance(rows, Load) and isinstance(mean, Load) and isinstance(factor, Load):
        scale = movement.broadcast(scale, mean.shape)
        choices = tuple(task.choice for task in tasks)
        xp.builder.statistics.append(
            Statistics(x=rows, scale=scale, epsilon=epsilon, mean=mean, factor=factor, choices=choices)
        )


def _moments_of_pieces(xp: Tracer, lines: Traced) -> tuple[Value, Traced, Traced]:
    """For each piece of the last axis: its count, its mean, and the sum of its squared distances from that.

    Distances are taken from the piece's first element, so that a large mean cancels nothing.
    """
    size = lines.shape[2]
    length = reductions.piece_length(xp.builder, lines.expr)
    pieces = Traced(xp, reductions.in_pieces(lines.expr, length))
    first = pieces[..., 0]
    distances = pieces - first[..., None]
    counts: Value = length
    if pieces.dims[2] * length != lines.dims[2]:
        starts = xp.arange(pieces.shape[2]) * length
        counts = xp.minimum(size - starts, length).astype(lines.dtype)
        distances = xp.where(starts[:, None] + xp.arange(length) < size, distances, 0)
    sums, squares = (Traced(xp, Reduce("add", terms.expr, 1)) for terms in (distances, distances * distances))
    shift = sums / counts
    moments = (first + shift).expr, xp.maximum(squares - sums * shift, 0).expr
    return counts, *_stored_together(xp, *moments, movement.memory_order(sums.expr))


def _stored_together(xp: Tracer, first: Expr, second: Expr, order: Sequence[int]) -> tuple[Traced, Traced]:
    """In their full precision."""
    views = [xp.builder.allocate(each, each.dtype, order) for each in (first, second)]
    xp.builder.write_both((first, views[0]), (second, views[1]))
    return Traced(xp, views[0]), Traced(xp, views[1])
