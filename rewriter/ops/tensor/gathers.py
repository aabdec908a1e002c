"""Operators that read elements at given indices."""

import math

import numpy as np

from onnx_opt.rewriter.ir.info import TRACKED_ELEMENTS, Info, NotKnownError
from onnx_opt.rewriter.ops.registry import XP, Value, operator
from onnx_opt.rewriter.ops.shape_rules import carrying, normal_axis
from onnx_opt.rewriter.ops.tensor.indices import from_start


def _gather_shape(data: Info, indices: Info, *, axis: int = 0) -> Info:
    axis = normal_axis(axis, data.rank)
    if data.value is not None and indices.is_constant:
        others = math.prod(size for at, size in enumerate(data.value.shape) if at != axis)
        if others * indices.array.size <= TRACKED_ELEMENTS:
            return carrying(data, gather(np, data.value, indices.array, axis=axis))
    return data.reshaped((*data.dims[:axis], *indices.dims, *data.dims[axis + 1 :]))


@operator("Gather", shape=_gather_shape)
def gather(xp: XP, data: Value, indices: Value, *, axis: int = 0) -> Value:
    axis = normal_axis(axis, len(data.shape))
    if xp is np and not indices.shape:  # a view, and an array even if it has no axes
        return data[(*[slice(None)] * axis, int(indices), ...)]
    if xp is np and not data.flags.c_contiguous:  # `take` would first copy all of it, such as a transposed table
        return data[(*[slice(None)] * axis, indices)]
    return xp.take(data, indices, axis=axis)


def _gather_elements_shape(data: Info, indices: Info, *, axis: int = 0) -> Info:
    return Info(data.dtype, indices.shape)


@operator("GatherElements", shape=_gather_elements_shape)
def gather_elements(xp: XP, data: Value, indices: Value, *, axis: int = 0) -> Value:
    axis = normal_axis(axis, len(data.shape))
    sizes = list(zip(data.shape, indices.shape, strict=True))
    if any(wanted > size for at, (size, wanted) in enumerate(sizes) if at != axis):
        raise ValueError(f"indices of shape {indices.shape} reach past data of shape {data.shape}")
    corner = data[tuple(slice(None if at == axis else wanted) for at, (_, wanted) in enumerate(sizes))]
    return xp.take_along_axis(corner, indices, axis=axis)


def _gather_nd_shape(data: Info, indices: Info, *, batch_dims: int = 0) -> Info:
    depth = indices.dims[-1]
    if not isinstance(depth, int):
        raise NotKnownError
    if batch_dims + depth > data.rank:
        raise ValueError(f"indices of length {depth} do not fit data of shape {data.shape}")
    return data.reshaped((*indices.dims[:-1], *data.dims[batch_dims + depth :]))


@operator("GatherND", shape=_gather_nd_shape)
def gather_nd(xp: XP, data: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    indexed = batch_dims + indices.shape[-1]
    batch = data.shape[:batch_dims]
    if indexed > len(data.shape) or indices.shape[:batch_dims] != batch:
        raise ValueError(f"indices of shape {indices.shape} do not fit data of shape {data.shape}")
    rows = xp.arange(math.prod(batch)).reshape((*batch, *[1] * (len(indices.shape) - batch_dims)))
    for position, size in enumerate(data.shape[batch_dims:indexed]):
        index = indices[(*[slice(None)] * (len(indices.shape) - 1), slice(position, position + 1))]
        rows = rows * size + from_start(xp, index, size)
    table = data.reshape((math.prod(data.shape[:indexed]), *data.shape[indexed:]))
    rows = xp.broadcast_to(rows, (*indices.shape[:-1], 1))
    return xp.take(table, rows, axis=0).reshape((*indices.shape[:-1], *data.shape[indexed:]))
