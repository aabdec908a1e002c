"""Operators that rearrange or repeat all of a tensor's elements."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnx_opt.rewriter.ir import dims
from onnx_opt.rewriter.ir.dims import Dim, Shape
from onnx_opt.rewriter.ir.dtypes import Array
from onnx_opt.rewriter.ir.info import TRACKED_ELEMENTS, Info, NotKnownError, ints
from onnx_opt.rewriter.ops.registry import XP, Value, operator
from onnx_opt.rewriter.ops.shape_rules import as_sizes, carrying, normal_axes


def _viewed(x: Info, shape: Sequence[Dim]) -> Info:
    sizes = [size for size in shape if isinstance(size, int)]
    if x.value is None or len(sizes) < len(shape):
        return x.reshaped(shape)
    return carrying(x, x.value.reshape(sizes))


def _reshape_shape(x: Info, shape: Info, *, allowzero: int = 0) -> Info:
    wanted = shape.elements
    if wanted.count(-1) > 1 or any(isinstance(size, int) and size < -1 for size in wanted):
        raise ValueError(f"{wanted} is not a shape")
    total = dims.unknown() if x.shape is None else dims.volume(x.shape)
    if dims.volume(wanted) == total and 0 not in wanted and -1 not in wanted:
        return _viewed(x, wanted)
    sizes = [_reshaped_size(x, total, axis, size, bool(allowzero)) for axis, size in enumerate(wanted)]
    result = [dims.unknown() if size is None else size for size in sizes]
    if sizes.count(None) == 1:
        others = dims.volume(size for size in sizes if size is not None)
        # Beside a size that may be zero, only a literal -1 is fixed by the number of elements.
        if others != 0 and (-1 in wanted or dims.at_most(1, others)):
            result[sizes.index(None)] = total // others
    if isinstance(total, int) and dims.is_static(result) and dims.volume(result) != total:
        raise ValueError(f"cannot reshape {x.shape} to {wanted}")
    return _viewed(x, result)


def _reshaped_size(x: Info, total: Dim, axis: int, size: Dim, allowzero: bool) -> Dim | None:
    """What one entry of a Reshape's target stands for, if the entry alone tells."""
    if size == 0 and not allowzero:
        return None if x.shape is None else x.shape[axis]
    if not dims.at_most(0, size):
        return size if size in (x.shape or ()) else None
    # A computed size of zero would copy the input's. That is disregarded only where the input is then empty.
    certain = allowzero or dims.at_most(1, size) or axis >= len(x.shape or range(axis + 1))
    return size if certain or dims.vanishes_with(total, size) else None


@operator("Reshape", since=5, shape=_reshape_shape, host=["shape"])
def reshape(xp: XP, x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    wanted = shape.ravel().tolist()
    if min(wanted, default=0) < -1:
        raise ValueError(f"{wanted} is not a shape")
    sizes = [x.shape[axis] if size == 0 and not allowzero else size for axis, size in enumerate(wanted)]
    return x.reshape(tuple(sizes))


def _flattened(shape: Shape, axis: int) -> Shape:
    if not -len(shape) <= axis <= len(shape):
        raise ValueError(f"axis {axis} is out of range for rank {len(shape)}")
    return dims.volume(shape[:axis]), dims.volume(shape[axis:])


def _flatten_shape(x: Info, *, axis: int = 1) -> Info:
    return Info.of_rank(x.dtype, 2) if x.shape is None else _viewed(x, _flattened(x.shape, axis))


@operator("Flatten", shape=_flatten_shape)
def flatten(xp: XP, x: Value, *, axis: int = 1) -> Value:
    return x.reshape(_flattened(x.shape, axis))


def _squeezed(shape: Shape, axes: Sequence[int]) -> Shape:
    if not axes and not all(isinstance(size, int) or dims.at_most(2, size) for size in shape):
        raise NotKnownError
    dropped = normal_axes(axes, len(shape)) or [axis for axis, size in enumerate(shape) if size == 1]
    if any(isinstance(shape[axis], int) and shape[axis] != 1 for axis in dropped):
        raise ValueError(f"cannot squeeze axes {list(axes)} of shape {shape}")
    return tuple(size for axis, size in enumerate(shape) if axis not in dropped)


def _squeeze_shape(x: Info, axes: Info | Sequence[int] = ()) -> Info:
    if isinstance(axes, Info) and axes.shape == (0,):
        return Info(x.dtype)  # runtimes squeeze every axis, and onnx's inference none
    return _viewed(x, _squeezed(x.dims, ints(axes)))


def _squeeze_is_agreed(x: Info, axes: Info | Sequence[int] = ()) -> bool:
    return not (isinstance(axes, Info) and axes.shape == (0,))


@operator("Squeeze", shape=_squeeze_shape, host=["axes"], foldable=_squeeze_is_agreed)
def squeeze(xp: XP, x: Value, axes: Value = ()) -> Value:
    return x.reshape(_squeezed(x.shape, np.ravel(axes).tolist()))


def _unsqueezed(shape: Shape, axes: Sequence[int]) -> Shape:
    rank = len(shape) + len(axes)
    added = set(normal_axes(axes, rank))
    kept = iter(shape)
    if len(added) < len(axes):
        raise ValueError(f"the axes {list(axes)} repeat")
    return tuple(1 if axis in added else next(kept) for axis in range(rank))


def _unsqueeze_shape(x: Info, axes: Info | Sequence[int]) -> Info:
    return _viewed(x, _unsqueezed(x.dims, ints(axes)))


@operator("Unsqueeze", shape=_unsqueeze_shape, host=["axes"])
def unsqueeze(xp: XP, x: Value, axes: Value) -> Value:
    return x.reshape(_unsqueezed(x.shape, np.ravel(axes).tolist()))


def permutation(perm: Sequence[int] | None, rank: int) -> tuple[int, ...]:
    """A Transpose's order of axes, which by default is reversed."""
    order = tuple(reversed(range(rank)) if perm is None else perm)
    if sorted(order) != list(range(rank)):
        raise ValueError(f"{list(order)} is not an order of {rank} axes")
    return order


def _transpose_shape(x: Info, *, perm: Sequence[int] | None = None) -> Info:
    if x.shape is None and perm is not None:
        return Info.of_rank(x.dtype, len(perm))
    order = permutation(perm, x.rank)
    return x.reshaped([x.dims[axis] for axis in order]) if x.value is None else carrying(x, x.value.transpose(order))


@operator("Transpose", shape=_transpose_shape)
def transpose(xp: XP, x: Value, *, perm: Sequence[int] | None = None) -> Value:
    return x.transpose(permutation(perm, len(x.shape)))


def _is_tracked(shape: Shape) -> bool:
    size = dims.volume(shape)
    return dims.is_static(shape) and isinstance(size, int) and size <= TRACKED_ELEMENTS


def _expand_shape(x: Info, shape: Info) -> Info:
    result = dims.broadcast_shapes(x.dims, as_sizes(shape.elements))
    if x.value is None or not _is_tracked(result):
        return x.reshaped(result)
    return carrying(x, np.broadcast_to(x.value, np.array(result, int).tolist()))


@operator("Expand", shape=_expand_shape, host=["shape"])
def expand(xp: XP, x: Value, shape: Value) -> Value:
    return xp.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape.ravel().tolist())))


def _tile_shape(x: Info, repeats: Info) -> Info:
    result = tuple(size * count for size, count in zip(x.dims, as_sizes(repeats.elements), strict=True))
    if x.value is None or not repeats.is_constant or not _is_tracked(result):
        return x.reshaped(result)
    return carrying(x, tile(np, x.value, repeats.array))


@operator("Tile", since=6, shape=_tile_shape, host=["repeats"])
def tile(xp: XP, x: Value, repeats: Array) -> Value:
    pairs = list(zip(repeats.tolist(), x.shape, strict=True))
    spread = x.reshape(tuple(part for _, size in pairs for part in (1, size)))
    repeated = xp.broadcast_to(spread, tuple(part for pair in pairs for part in pair))
    return repeated.reshape(tuple(count * size for count, size in pairs))


def _whole(size: Dim, parts: int) -> Dim:
    if isinstance(size, int) and size % parts:
        raise ValueError(f"the size {size} is not a multiple of {parts}")
    return size // parts


def _depth_to_space_shape(x: Info, *, blocksize: int, mode: str = "DCR") -> Info:
    batch, channels, height, width = x.dims
    return x.reshaped((batch, _whole(channels, blocksize**2), height * blocksize, width * blocksize))


@operator("DepthToSpace", shape=_depth_to_space_shape)
def depth_to_space(xp: XP, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    batch, channels, height, width = x.shape
    depth = _whole(channels, blocksize**2)
    if mode == "DCR":
        blocks = x.reshape((batch, blocksize, blocksize, depth, height, width)).transpose((0, 3, 4, 1, 5, 2))
    else:
        blocks = x.reshape((batch, depth, blocksize, blocksize, height, width)).transpose((0, 1, 4, 2, 5, 3))
    return blocks.reshape((batch, depth, height * blocksize, width * blocksize))


def _space_to_depth_shape(x: Info, *, blocksize: int, mode: str = "DCR") -> Info:
    batch, channels, height, width = x.dims
    return x.reshaped((batch, channels * blocksize**2, _whole(height, blocksize), _whole(width, blocksize)))


@operator("SpaceToDepth", shape=_space_to_depth_shape)
def space_to_depth(xp: XP, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    batch, channels, height, width = x.shape
    rows = _whole(height, blocksize)
    columns = _whole(width, blocksize)
    blocks = x.reshape((batch, channels, rows, blocksize, columns, blocksize))
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return blocks.transpose(order).reshape((batch, channels * blocksize**2, rows, columns))
