"""The changes of operators that a node must undo when its opset falls.

New attributes, inputs and element types need no adapter: the older schema refuses a node that uses them.
"""

from __future__ import annotations

import warnings

import numpy as np

from onnx_opt.passes.opset.adapter import (
    REDUCTIONS_WITH_AXES_FROM_18,
    Adapters,
    CannotConvertError,
    known_rank,
    known_values,
    require,
)
from onnx_opt.passes.opset.upgrades import HAMMING_BEFORE_29, check_mask_length, check_saturation, spell_out_axes
from onnx_opt.passes.simplify.forms import set_inputs
from onnx_opt.rewriter import Node, Rewriter, Tensor
from onnx_opt.rewriter.edits import Operand
from onnx_opt.rewriter.ir import dims, dtypes
from onnx_opt.rewriter.ir.dtypes import Array
from onnx_opt.rewriter.patterns import attribute

DOWNGRADES = Adapters(
    {
        ("Attention", 24): check_mask_length,
        ("Cast", 24): check_saturation,
        ("MeanVarianceNormalization", 29): spell_out_axes,
    }
)

_LAST = np.iinfo(np.int64).max


@DOWNGRADES.add(REDUCTIONS_WITH_AXES_FROM_18, 18)
@DOWNGRADES.add(("ReduceSum", "Squeeze", "Unsqueeze"), 13)
def _axes_as_attribute(rw: Rewriter, node: Node) -> None:
    given = node.input(1)
    axes = known_values(given, "axes").ravel().tolist() if given else []
    keeps_input = node.attrs.pop("noop_with_empty_axes", 0) or (given and not node.op.startswith("Reduce"))
    require(axes or not keeps_input, "its list of axes is empty")
    set_inputs(rw, node, node.inputs[0])
    if axes:
        node.attrs["axes"] = axes


@DOWNGRADES.add("Split", 13)
def _split_sizes_as_attribute(rw: Rewriter, node: Node) -> None:
    if sizes := node.input(1):
        node.attrs["split"] = known_values(sizes, "sizes").tolist()
        set_inputs(rw, node, node.inputs[0])


@DOWNGRADES.add("Split", 18)
def _split_count(rw: Rewriter, node: Node) -> None:
    x, count = node.inputs[0], node.attrs.pop("num_outputs", None)
    if count is None:
        return
    length = x.shape[node.attrs.get("axis", 0)] if x.shape else dims.unknown()
    if length % count == 0:
        return
    if not isinstance(length, int):
        raise CannotConvertError("its parts may be uneven, and their sizes are unknown")
    part = -(-length // count)
    set_inputs(rw, node, x, [part] * (count - 1) + [length - part * (count - 1)])


@DOWNGRADES.add(("Softmax", "LogSoftmax", "Hardmax"), 13)
def _softmax(rw: Rewriter, node: Node) -> None:
    x, axis = node.inputs[0], node.attrs.setdefault("axis", -1)
    if axis == -1 or axis == known_rank(x) - 1:
        return
    swap = list(range(known_rank(x)))
    swap[axis], swap[-1] = swap[-1], swap[axis]
    last = rw.op(node.op, rw.op("Transpose", x, perm=swap), axis=-1)
    rw.replace(node.outputs[0], rw.op("Transpose", last, perm=swap))


@DOWNGRADES.add("Reshape", 14)
def _reshape(rw: Rewriter, node: Node) -> None:
    if node.attrs.pop("allowzero", 0):
        x, target = node.inputs
        require(target.info.value is not None, "its shape may hold a literal zero")
        for axis, size in enumerate(target.info.elements):
            low, high = dims.bounds(size)
            copies_itself = x.shape is not None and x.shape[axis : axis + 1] == (size,)
            require(low > 0 or high < 0 or copies_itself, "its shape may hold a literal zero")


@DOWNGRADES.add("Shape", 15)
def _shape(rw: Rewriter, node: Node) -> None:
    if node.attrs:
        start, end = node.attrs.get("start", 0), node.attrs.get("end", _LAST)
        rw.replace(node.outputs[0], rw.op("Slice", rw.op("Shape", node.inputs[0]), [start], [end]))


@DOWNGRADES.add("CastLike", 15)
def _cast_like(rw: Rewriter, node: Node) -> None:
    x, like = node.inputs
    if like.dtype is None:
        raise CannotConvertError("the type that it casts to is unknown")
    rw.replace(node.outputs[0], rw.op("Cast", x, to=dtypes.to_onnx(like.dtype)))


@DOWNGRADES.add("Pad", 18)
def _pad_every_axis(rw: Rewriter, node: Node) -> None:
    if axes := node.input(3):
        x, pads = node.inputs[:2]
        rank = known_rank(x)
        listed = [axis % rank for axis in known_values(axes, "axes").tolist()]
        positions = [*listed, *(rank + axis for axis in listed)]
        set_inputs(rw, node, x, _spread(rw, pads, positions, np.zeros(2 * rank, np.int64)), node.input(2))


@DOWNGRADES.add("Resize", 18)
def _resize_every_axis(rw: Rewriter, node: Node) -> None:
    if "axes" not in node.attrs:
        return
    x, roi, scales, sizes = (each if each and each.shape != (0,) else None for each in map(node.input, range(4)))
    rank = known_rank(node.inputs[0])
    listed = [axis % rank for axis in node.attrs.pop("axes")]
    corners = [*listed, *(rank + axis for axis in listed)]
    set_inputs(
        rw,
        node,
        x,
        roi and _spread(rw, roi, corners, np.repeat(np.array([0, 1], roi.dtype), rank)),
        scales and _spread(rw, scales, listed, np.ones(rank, np.float32)),
        sizes and _spread(rw, sizes, listed, rw.op("Shape", x), rank),
    )


def _spread(rw: Rewriter, given: Tensor, positions: list[int], defaults: Tensor | Array, count: int = 0) -> Operand:
    """The vector `defaults`, which has `count` elements if it is computed, with those of `given` at `positions`."""
    if isinstance(defaults, np.ndarray) and given.info.is_constant:
        defaults[positions] = given.info.array
        return defaults
    picks = np.arange(count or len(defaults)) + len(positions)
    picks[positions] = range(len(positions))
    return rw.op("Gather", rw.op("Concat", given, defaults, axis=0), picks)


@DOWNGRADES.add("Bernoulli", 15)
def _bernoulli(rw: Rewriter, node: Node) -> None:
    warnings.warn(
        f"{node.label} becomes the body that ONNX defines and ONNX Runtime runs, which gives 1 with probability 1 - p "
        "although the operator's description says p; check which the model expects",
        stacklevel=2,
    )


@DOWNGRADES.add("Pad", 19)
def _pad_mode(rw: Rewriter, node: Node) -> None:
    require(node.attrs.get("mode") != "wrap", "the mode wrap does not exist yet")


@DOWNGRADES.add(("ScatterElements", "ScatterND"), 18)
def _scatter_reduction(rw: Rewriter, node: Node) -> None:
    require(node.attrs.get("reduction") not in ("max", "min"), "the reductions max and min do not exist yet")


@DOWNGRADES.add("Resize", 19)
def _resize_mode(rw: Rewriter, node: Node) -> None:
    symmetric = node.attrs.get("coordinate_transformation_mode") == "half_pixel_symmetric"
    require(not symmetric, "half_pixel_symmetric does not exist yet")


@DOWNGRADES.add("Resize", 13)
def _resize_required_inputs(rw: Rewriter, node: Node) -> None:
    empty = np.zeros(0, np.float32)
    set_inputs(rw, node, node.inputs[0], node.input(1) or empty, node.input(2) or empty, node.input(3))


@DOWNGRADES.add("GridSample", 20)
def _grid_sample(rw: Rewriter, node: Node) -> None:
    require(known_rank(node.inputs[0]) == 4, "only images of two dimensions can be sampled")
    if node.attrs.get("mode", "nearest") != "nearest":
        node.attrs["mode"] = "bi" + node.attrs["mode"]


@DOWNGRADES.add("RoiAlign", 16)
def _roi_align(rw: Rewriter, node: Node) -> None:
    mode = node.attrs.pop("coordinate_transformation_mode", "half_pixel")
    require(mode == "output_half_pixel", "half_pixel does not exist yet")


@DOWNGRADES.add("DFT", 20)
def _dft(rw: Rewriter, node: Node) -> None:
    axis = node.input(2)
    node.attrs["axis"] = known_values(axis, "axis").item() if axis else -2
    set_inputs(rw, node, node.inputs[0], node.input(1))


@DOWNGRADES.add("Dropout", 12)
def _dropout(rw: Rewriter, node: Node) -> None:
    ratio, training = node.input(1), node.input(2)
    require(not (training and known_values(training, "training mode").any()), "training mode does not exist yet")
    node.attrs.pop("seed", None)
    if ratio and ratio.info.is_constant:
        node.attrs["ratio"] = float(ratio.info.array.item())
    set_inputs(rw, node, node.inputs[0])


@DOWNGRADES.add(("QuantizeLinear", "DequantizeLinear"), 13)
def _one_scale(rw: Rewriter, node: Node) -> None:
    require(node.inputs[1].shape in ((), (1,)), "a scale for each channel does not exist yet")
    node.attrs.pop("axis", None)


@DOWNGRADES.add("GroupNormalization", 21)
def _group_normalization(rw: Rewriter, node: Node) -> None:
    raise CannotConvertError("a scale for each channel does not exist yet")


@DOWNGRADES.add("LayerNormalization", 17)
def _layer_normalization(rw: Rewriter, node: Node) -> None:
    """The schema's own body takes the variance as a difference of moments, which cancels when the mean is large."""
    x, scale, bias = node.inputs[0], node.inputs[1], node.input(2)
    if x.dtype is None or any(tensor.is_used for tensor in node.outputs[1:]):
        return
    rank, wide = known_rank(x), dtypes.FLOAT64 if x.dtype == dtypes.FLOAT64 else dtypes.FLOAT32
    axes = list(range(attribute(node, "axis") % rank, rank))
    y = x if x.dtype == wide else rw.op("Cast", x, to=dtypes.to_onnx(wide))
    y = rw.op("Sub", y, _mean(rw, y, axes))
    variance = rw.op("Add", _mean(rw, rw.op("Mul", y, y), axes), np.array(attribute(node, "epsilon"), wide))
    y = rw.op("Div", y, rw.op("Sqrt", variance))
    y = rw.op("Mul", y if x.dtype == wide else rw.op("Cast", y, to=dtypes.to_onnx(x.dtype)), scale)
    rw.replace(node.outputs[0], rw.op("Add", y, bias) if bias else y)


def _mean(rw: Rewriter, x: Tensor, axes: list[int]) -> Tensor:
    return rw.op("ReduceMean", x, axes, opset=18)


@DOWNGRADES.add(("AveragePool", "MaxPool", "LpPool"), 22)
def _last_window(rw: Rewriter, node: Node) -> None:
    """With `ceil_mode`, a window that starts in the end padding is dropped only from opset 22 on."""
    if not node.attrs.get("ceil_mode"):
        return
    kernel = node.attrs["kernel_shape"]
    strides, dilations = (node.attrs.get(name, [1] * len(kernel)) for name in ("strides", "dilations"))
    pads, shape = node.attrs.get("pads", [0] * 2 * len(kernel)), node.inputs[0].shape
    for axis, (width, stride, dilation) in enumerate(zip(kernel, strides, dilations, strict=True)):
        reach, size = (width - 1) * dilation + 1, shape[axis + 2] if shape else None
        end_pad = pads[axis + len(kernel)]
        overhang = (reach - size - pads[axis] - end_pad) % stride if isinstance(size, int) else stride - 1
        require(end_pad + overhang < reach, "its last window may start in the padding")


@DOWNGRADES.add("Identity", 14)
@DOWNGRADES.add(("If", "Loop"), 13)
def _only_tensors(rw: Rewriter, node: Node) -> None:
    require(all(result.dtype is not None for result in node.outputs), "it may pass on a sequence")


@DOWNGRADES.add(("Identity", "If", "Loop"), 16)
def _no_optionals(rw: Rewriter, node: Node) -> None:
    tensors = (*node.inputs, *node.outputs, *(tensor for graph in node.subgraphs() for tensor in graph.outputs))
    optional = any(tensor.declared and tensor.declared.type.HasField("optional_type") for tensor in tensors)
    require(not optional, "it passes on an optional value")


@DOWNGRADES.add("Mod", 28)
def _mod(rw: Rewriter, node: Node) -> None:
    require(node.attrs.get("fmod") or dtypes.is_integer(node.inputs[0].dtype), "floats need fmod=1")


@DOWNGRADES.add("Gemm", 29)
def _gemm(rw: Rewriter, node: Node) -> None:
    require(known_rank(node.inputs[0]) == 2, "its first input must be a matrix")


@DOWNGRADES.add("HammingWindow", 29)
def _hamming_window(rw: Rewriter, node: Node) -> None:
    for name, value in HAMMING_BEFORE_29.items():
        require(np.float32(attribute(node, name)) == np.float32(value), "its coefficients cannot be chosen yet")
        del node.attrs[name]
