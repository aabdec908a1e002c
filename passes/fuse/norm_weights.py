"""What a normalization node takes over from its neighbours: scale, bias, casts, and the reshapes of groups."""

from __future__ import annotations

import numpy as np

from onnx_opt.passes.analysis.sensitivity import loses_epsilon
from onnx_opt.passes.simplify.forms import inverse, view
from onnx_opt.rewriter import Const, Constant, Node, OneOf, Op, Rewriter, Tensor, rule
from onnx_opt.rewriter.ir import dims, dtypes
from onnx_opt.rewriter.ir.dtypes import Array
from onnx_opt.rewriter.patterns import attribute

_PER_POSITION = ("LayerNormalization", "RMSNormalization")
_PER_CHANNEL = ("InstanceNormalization", "GroupNormalization")
_NORM = Op(_PER_POSITION + _PER_CHANNEL, ..., name="norm", single_use=True)
_MOVED_NORM = OneOf(_NORM, Op("Transpose", _NORM, name="transpose", single_use=True))


@rule(Op(("Mul", "Add"), _MOVED_NORM, "weight", name="node"), exact=False)
def absorb_weight(rw: Rewriter, node: Node, norm: Node, weight: Tensor, transpose: Node | None = None) -> Tensor | None:
    """A factor or a term that varies only where the normalization's own weights do."""
    x, scale, bias = norm.inputs[0], norm.inputs[1], norm.input(2)
    if x.shape is None or scale.shape is None or scale.dtype != weight.dtype:
        return None
    if (node.op == "Add" and norm.op == "RMSNormalization") or (norm.op == "GroupNormalization" and norm.opset < 21):
        return None
    if not isinstance(weight, Constant):
        return None if transpose else _with_variable_weight(rw, node, norm, weight)
    values = _as_weight(norm, weight, transpose)
    if values is None or not isinstance(scale, Constant) or not isinstance(bias, Constant | None):
        return rw.decline("the weight varies along other axes, or the normalization's weights are not constant")
    if node.op == "Add" and bias and loses_epsilon(rw, node.outputs[0], bias.values, values):
        return rw.decline("the bias would round an epsilon away")
    with np.errstate(all="ignore"):
        if node.op == "Add":
            weights = [scale.values, values + bias.values if bias else values]
        else:
            weights = [each.values * values for each in (scale, bias) if each]
    if not all(np.isfinite(each).all() and each.shape == values.shape for each in weights):
        return rw.decline("the weights would overflow or change their shape")
    result = rw.rebuild(norm, x, *([scale, weights[1]] if node.op == "Add" else weights))
    return rw.rebuild(transpose, result) if transpose else result


@rule(Op("Cast", Op(_PER_POSITION, Op("Cast", "x"), ..., name="norm", single_use=True), name="node"), exact=False)
def absorb_casts(rw: Rewriter, node: Node, norm: Node, x: Tensor) -> Tensor | None:
    """These operators compute in float32 by themselves."""
    if x.dtype not in (dtypes.FLOAT16, dtypes.BFLOAT16) or node.outputs[0].dtype != x.dtype:
        return None
    if norm.inputs[0].dtype != dtypes.FLOAT32 or attribute(norm, "stash_type") != dtypes.to_onnx(dtypes.FLOAT32):
        return None
    weights = []
    for weight in norm.inputs[1:]:
        with np.errstate(over="ignore"):
            if not isinstance(weight, Constant) or (weight.values.astype(x.dtype) != weight.values).any():
                return rw.decline("the weights need float32")
        weights.append(weight.values.astype(x.dtype))
    return rw.rebuild(norm, x, *weights)


_GROUPS = Op(
    ("InstanceNormalization", "LayerNormalization"), Op("Reshape", "x", ...), Const(), ..., name="norm", single_use=True
)


@rule(Op("Reshape", _GROUPS, ..., name="node"), exact=False, since=21)
def fuse_group_normalization(rw: Rewriter, node: Node, norm: Node, x: Tensor) -> Tensor | None:
    """A normalization of each [batch, group] slice, between a reshape to groups and one back to channels."""
    grouped, shape = norm.inputs[0].shape, node.outputs[0].shape
    if not grouped or not shape or len(shape) < 3 or len(grouped) < 3 or not x.shape or x.shape[:2] != shape[:2]:
        return None
    channels, groups = shape[1], grouped[1]
    if grouped[0] != shape[0] or not isinstance(channels, int) or not isinstance(groups, int) or not groups:
        return None
    if channels % groups or not all(isinstance(weight, Constant) for weight in norm.inputs[1:]):
        return rw.decline("a group is not a whole number of channels, or the weights are not constant")
    weights = [weight.values for weight in norm.inputs[1:]]
    if norm.op == "LayerNormalization":
        if attribute(norm, "axis") % len(grouped) != 2 or any((each != each.flat[0]).any() for each in weights):
            return rw.decline("it normalizes something other than whole groups")
        weights = [np.full(groups, each.flat[0]) for each in weights]
    scale, bias = (each.repeat(channels // groups) for each in [*weights, np.zeros(groups, x.dtype)][:2])
    if (image := view(rw, x, shape)) is None:
        return rw.decline("no constant Reshape gives the input the result's shape")
    return rw.op(
        "GroupNormalization", image, scale, bias, num_groups=groups, epsilon=attribute(norm, "epsilon"), opset=21
    )


def _weight_axes(norm: Node) -> range:
    rank = norm.inputs[0].info.rank
    return range(1, 2) if norm.op in _PER_CHANNEL else range(attribute(norm, "axis") % rank, rank)


def _as_weight(norm: Node, weight: Constant, transpose: Node | None) -> Array | None:
    """The constant in the shape of the normalization's weights, if it is the same along all other axes."""
    shape, axes = norm.inputs[0].info.dims, _weight_axes(norm)
    if len(weight.shape) > len(shape):
        return None
    values = weight.values.reshape((1,) * (len(shape) - len(weight.shape)) + weight.shape)
    if transpose:
        values = values.transpose(inverse(transpose.attrs.get("perm") or range(len(shape))[::-1]))
    sizes = [size for axis in axes if isinstance(size := shape[axis], int)]
    fits = all(size == 1 or (axis in axes and size == shape[axis]) for axis, size in enumerate(values.shape))
    if not fits or len(sizes) != len(axes):
        return None
    return np.broadcast_to(values.reshape(values.shape[axes.start : axes.stop]), sizes).copy()


def _with_variable_weight(rw: Rewriter, node: Node, norm: Node, weight: Tensor) -> Tensor | None:
    x, scale = norm.inputs[:2]
    shape = x.info.dims[_weight_axes(norm).start :]
    if norm.op in _PER_CHANNEL or norm.input(2) or weight.shape != shape or not dims.is_static(shape):
        return None
    if node.op == "Add":
        return rw.rebuild(norm, x, scale, weight)
    return rw.rebuild(norm, x, weight) if isinstance(scale, Constant) and (scale.values == 1).all() else None
