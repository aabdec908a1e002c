"""Operators that compute each row by itself, so that the padding stays apart, and reductions, which mask it."""

from __future__ import annotations

from collections.abc import Sequence

from onnx_opt.rewriter.ir import dims, dtypes
from onnx_opt.rewriter.ir.dims import Dim, Shape
from onnx_opt.rewriter.ops.math.reductions import extreme
from onnx_opt.rewriter.ops.registry import Value
from onnx_opt.rewriter.ops.shape_rules import normal_axes
from onnx_opt.runtime.cuda.lowering import host
from onnx_opt.runtime.cuda.lowering.padded.counts import Padded, sizes_of
from onnx_opt.runtime.cuda.lowering.padded.rules import POINTWISE, Site, require, rule

_MOST_MULTIPLICATIONS = 1 << 34
"""A product that padding would make larger than this costs more than a wait for its true size."""
_NEUTRAL = {"ReduceSum": 0, "ReduceSumSquare": 0, "ReduceL1": 0, "ReduceL2": 0, "ReduceProd": 1}


def counted_broadcast(site: Site, shapes: Sequence[Shape]) -> list[Dim]:
    """The counted sizes of their broadcast, and 1 for the others. A count broadcasts only with itself and 1."""
    result: list[Dim] = []
    for axis in range(-max(map(len, shapes)), 0):
        sizes = {shape[axis] for shape in shapes if len(shape) >= -axis} - {1}
        is_counted = bool(site.counts.axes(sizes))
        require(not is_counted or len(sizes) == 1)
        result.append(sizes.pop() if is_counted else 1)
    return result


@rule(POINTWISE, "Identity", "CastLike")
def pointwise(site: Site) -> Sequence[Value]:
    operands = site.inputs[:1] if site.node.is_op("CastLike") else site.inputs
    sizes = counted_broadcast(site, [sizes_of(value) for value in operands if value is not None])
    return [site.carrying(result, sizes) for result in site.lowered()]


@rule("QuantizeLinear", "DequantizeLinear")
def quantization(site: Site) -> Sequence[Value]:
    is_per_tensor = dims.volume(site.sizes(1)) == 1
    require(is_per_tensor or (len(site.sizes(1)) == 1 and not site.counts.is_counted(site.sizes(0)[site.axis(1)])))
    return _before(site, len(site.sizes(0)))


@rule("Softmax", "LogSoftmax", "Hardmax", "LpNormalization", "LayerNormalization", "RMSNormalization")
def normalization(site: Site) -> Sequence[Value]:
    axis = site.axis(1 if site.keywords.get("opset", 13) < 13 else -1)
    weights = [sizes_of(value) for value in site.inputs[1:] if value is not None]
    counted_broadcast(site, [site.sizes(0), *weights])
    return _before(site, axis)


@rule("AveragePool", "MaxPool", "GlobalAveragePool", "GlobalMaxPool")
@rule("BatchNormalization", "InstanceNormalization", "GroupNormalization")
def each_image(site: Site) -> Sequence[Value]:
    require(len(site.node.outputs) == 1 and not site.keywords.get("training_mode"))
    return _before(site, 1)


@rule("Conv", "ConvTranspose")
def convolution(site: Site) -> Sequence[Value]:
    x = site.array(0).dims
    strides = dims.volume(site.keywords.get("strides", ())) if site.node.is_op("Conv") else 1
    _require_affordable(site, x[0] * dims.volume(x[2:]) * site.array(1).expr.size // strides)
    return _before(site, 1)


@rule("Gemm")
def gemm(site: Site) -> Sequence[Value]:
    require(not site.keywords.get("transA"))
    if site.operand(2) is not None:
        counted_broadcast(site, [(site.sizes(0)[0], 1), site.sizes(2)])
    _require_affordable(site, site.array(0).dims[0] * site.array(1).expr.size)
    return _before(site, 1)


@rule("MatMul")
def matmul(site: Site) -> Sequence[Value]:
    require(len(site.sizes(1)) <= 2)
    _require_affordable(site, dims.volume(site.array(0).dims[:-1]) * site.array(1).expr.size)
    return _before(site, len(site.sizes(0)) - 1)


@rule(*_NEUTRAL, "ReduceMax", "ReduceMin", "ReduceMean")
def reduction(site: Site) -> Sequence[Value]:
    sizes = site.sizes(0)
    named = site.integers(1, "axes")
    everything = () if site.keywords.get("noop_with_empty_axes") else range(len(sizes))
    axes = set(normal_axes(named, len(sizes)) if named else everything)
    x = site.array(0)
    if not any(site.counts.is_counted(sizes[axis]) for axis in axes):
        (result,) = site.lowered()
    elif site.node.is_op("ReduceMean"):
        require(dtypes.is_float(x.dtype))
        wide = x.astype(dtypes.FLOAT32) if x.dtype.itemsize < 4 else x
        masked = site.counts.filled(wide, sizes, 0, axes)
        total = site.xp.sum(masked, tuple(axes), keepdims=bool(site.keywords.get("keepdims", 1)))
        count = site.counts.value(dims.volume(sizes[axis] for axis in axes))
        result = (total / count.astype(wide.dtype)).astype(x.dtype)
    else:
        neutral = _NEUTRAL.get(site.node.op, extreme(x.dtype, highest=site.node.is_op("ReduceMin")))
        (result,) = site.lowered({0: site.counts.filled(x, sizes, neutral, axes)})
    return [site.carrying(result, _reduced(site, axes))]


@rule("CumSum")
def running_sum(site: Site) -> Sequence[Value]:
    sizes = site.sizes(0)
    axes = normal_axes(site.integers(1), len(sizes))
    return [site.carrying(site.lowered({0: site.counts.filled(site.array(0), sizes, 0, axes)})[0], sizes)]


@rule("Resize")
def resize(site: Site) -> Sequence[Value]:
    """Of a counted batch, which must keep its size."""
    sizes = site.sizes(0)
    is_plain = "axes" not in site.keywords and site.keywords.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    is_cropped = site.keywords.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    require(is_plain and not is_cropped and not site.counts.axes(sizes[1:]))
    wanted = site.numbers(3)
    if not wanted:
        require(site.numbers(2 if len(site.inputs) > 2 else 1)[:1] == [1])
        return _before(site, 1)
    require(wanted[0] == sizes[0] and not site.counts.axes(wanted[1:]))
    return [site.carrying(site.lowered({3: host.holding(site.counts.room(wanted))})[0], sizes[:1])]


@rule("ArgMax", "ArgMin")
def position_of_extreme(site: Site) -> Sequence[Value]:
    axis = site.axis(0)
    require(not site.counts.is_counted(site.sizes(0)[axis]))
    return [site.carrying(site.lowered()[0], _reduced(site, {axis}))]


def _reduced(site: Site, axes: set[int]) -> list[Dim]:
    keeps = site.keywords.get("keepdims", 1)
    return [1 if axis in axes else size for axis, size in enumerate(site.sizes(0)) if keeps or axis not in axes]


def _before(site: Site, axis: int) -> Sequence[Value]:
    """The results of an operator that leaves its first input's axes apart, up to this one."""
    sizes = site.sizes(0)
    require(not site.counts.axes(sizes[axis:]) and not any(isinstance(value, Padded) for value in site.inputs[1:]))
    return [None if result is None else site.carrying(result, sizes[:axis]) for result in site.lowered()]


def _require_affordable(site: Site, multiplications: Dim) -> None:
    require(site.xp.env.hint(multiplications) <= _MOST_MULTIPLICATIONS)
