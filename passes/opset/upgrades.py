"""The changes of operators that a node must follow when its opset rises. All other changes only add to them."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto

from onnx_opt.passes.opset.adapter import (
    REDUCTIONS_WITH_AXES_FROM_18,
    Adapters,
    CannotConvertError,
    attention_mask_is_whole,
    known_rank,
    known_values,
    require,
)
from onnx_opt.passes.simplify.forms import set_inputs
from onnx_opt.rewriter import Node, Rewriter
from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.dtypes import Array

UPGRADES = Adapters()

HAMMING_BEFORE_29 = {"alpha": 25 / 46, "beta": 21 / 46}


@UPGRADES.add(REDUCTIONS_WITH_AXES_FROM_18, 18)
@UPGRADES.add(("ReduceSum", "Squeeze", "Unsqueeze"), 13)
def _axes_as_input(rw: Rewriter, node: Node) -> None:
    set_inputs(rw, node, node.inputs[0], node.attrs.pop("axes", None) or None)


@UPGRADES.add("Split", 13)
def _split_sizes_as_input(rw: Rewriter, node: Node) -> None:
    set_inputs(rw, node, node.inputs[0], node.attrs.pop("split", None) or None)


@UPGRADES.add("Split", 18)
def _split_count(rw: Rewriter, node: Node) -> None:
    if node.input(1) is None:
        node.attrs["num_outputs"] = len(node.outputs)


@UPGRADES.add("Slice", 10)
def _slice(rw: Rewriter, node: Node) -> None:
    set_inputs(rw, node, node.inputs[0], *(node.attrs.pop(name, None) for name in ("starts", "ends", "axes")))


@UPGRADES.add("TopK", 10)
def _top_k(rw: Rewriter, node: Node) -> None:
    set_inputs(rw, node, node.inputs[0], [node.attrs.pop("k")])


@UPGRADES.add("Clip", 11)
def _clip(rw: Rewriter, node: Node) -> None:
    set_inputs(rw, node, node.inputs[0], _take_scalar(node, "min"), _take_scalar(node, "max"))


@UPGRADES.add("Pad", 11)
def _pad(rw: Rewriter, node: Node) -> None:
    set_inputs(rw, node, node.inputs[0], node.attrs.pop("pads"), _take_scalar(node, "value"))


@UPGRADES.add("DFT", 20)
def _dft(rw: Rewriter, node: Node) -> None:
    set_inputs(rw, node, node.inputs[0], node.input(1), np.int64(node.attrs.pop("axis", 1)))


@UPGRADES.add("Dropout", 10)
def _dropout_mask(rw: Rewriter, node: Node) -> None:
    require(not any(mask.is_used for mask in node.outputs[1:]), "its mask output becomes boolean")
    if len(node.outputs) > 1:
        node.outputs.pop()


@UPGRADES.add("Dropout", 12)
def _dropout_ratio(rw: Rewriter, node: Node) -> None:
    if "ratio" in node.attrs:
        set_inputs(rw, node, node.inputs[0], np.float32(node.attrs.pop("ratio")))


@UPGRADES.add("BatchNormalization", 9)
def _batch_normalization_spatial(rw: Rewriter, node: Node) -> None:
    require(node.attrs.pop("spatial", 1), "spatial=0 no longer exists")


@UPGRADES.add("BatchNormalization", 14)
def _batch_normalization_training(rw: Rewriter, node: Node) -> None:
    require(not any(tensor.name for tensor in node.outputs[1:]), "the outputs of training mode changed")
    while len(node.outputs) > 1:
        node.outputs.pop()


@UPGRADES.add("GroupNormalization", 21)
def _group_normalization(rw: Rewriter, node: Node) -> None:
    """Scale and bias had one element for each group, and now have one for each channel."""
    x, groups = node.inputs[0], node.attrs["num_groups"]
    channels = x.shape[1] if x.shape else None
    if not isinstance(channels, int):
        raise CannotConvertError("its number of channels is unknown")
    group_of_channel = np.arange(groups).repeat(channels // groups)
    set_inputs(rw, node, x, *(rw.op("Gather", weight, group_of_channel) for weight in node.inputs[1:]))


@UPGRADES.add(("Softmax", "LogSoftmax", "Hardmax"), 13)
def _softmax(rw: Rewriter, node: Node) -> None:
    """These worked on all axes from `axis` on, and now work on that axis alone."""
    x, axis = node.inputs[0], node.attrs.setdefault("axis", 1)
    if axis == -1 or (x.shape and all(size == 1 for size in x.shape[axis:][1:])):
        return
    rows = rw.op("Flatten", x, axis=axis)
    rw.replace(node.outputs[0], rw.op("Reshape", rw.op(node.op, rows, axis=-1, opset=13), rw.op("Shape", x)))


@UPGRADES.add("Upsample", 9)
def _upsample_scales(rw: Rewriter, node: Node) -> None:
    set_inputs(rw, node, node.inputs[0], np.array(node.attrs.pop("scales"), np.float32))


@UPGRADES.add("Upsample", 10)
def _upsample(rw: Rewriter, node: Node) -> None:
    """Upsample never shrinks, so its rounding is known whatever the scales are."""
    node.op, node.opset = "Resize", 11
    _resize_with_rounding(rw, node, "floor")


@UPGRADES.add("Resize", 11)
def _resize(rw: Rewriter, node: Node) -> None:
    """Opset 10 rounds to the nearest source pixel downwards when it enlarges, and upwards when it shrinks."""
    rounding = "floor"
    if node.attrs.get("mode", "nearest") == "nearest" and (known_values(node.inputs[1], "scales") < 1).any():
        require((node.inputs[1].info.array <= 1).all(), "it enlarges one axis and shrinks another")
        rounding = "ceil"
    _resize_with_rounding(rw, node, rounding)


@UPGRADES.add("Resize", 13)
def _resize_optional_inputs(rw: Rewriter, node: Node) -> None:
    mode = node.attrs.get("coordinate_transformation_mode")
    require(mode != "tf_half_pixel_for_nn", "tf_half_pixel_for_nn no longer exists")
    x, roi, scales, sizes = (node.input(index) for index in range(4))
    sizes = None if sizes and sizes.shape == (0,) else sizes
    set_inputs(rw, node, x, roi if mode == "tf_crop_and_resize" else None, None if sizes else scales, sizes)


@UPGRADES.add("GridSample", 20)
def _grid_sample(rw: Rewriter, node: Node) -> None:
    if "mode" in node.attrs:
        node.attrs["mode"] = node.attrs["mode"].removeprefix("bi")


@UPGRADES.add("RoiAlign", 16)
def _roi_align(rw: Rewriter, node: Node) -> None:
    node.attrs["coordinate_transformation_mode"] = "output_half_pixel"


@UPGRADES.add("Scatter", 11)
def _scatter(rw: Rewriter, node: Node) -> None:
    node.op = "ScatterElements"


@UPGRADES.add("OneHot", 11)
def _one_hot(rw: Rewriter, node: Node) -> None:
    indices = node.inputs[0]
    counted = indices.producer is not None and indices.producer.is_op("ArgMax", "ArgMin")
    never_negative = counted or (indices.info.is_constant and (indices.info.array >= 0).all())
    require(never_negative, "negative indices selected nothing, and now count from the end")


@UPGRADES.add("Scan", 9)
def _scan(rw: Rewriter, node: Node) -> None:
    raise CannotConvertError("its batch axis and sequence lengths no longer exist")


@UPGRADES.add("Cast", 24)
def check_saturation(rw: Rewriter, node: Node) -> None:
    unsigned_zero = node.attrs["to"] in (TensorProto.FLOAT8E4M3FNUZ, TensorProto.FLOAT8E5M2FNUZ)
    require(not (unsigned_zero and node.attrs.get("saturate", 1)), "infinity saturates differently from opset 24 on")


@UPGRADES.add("Attention", 24)
def check_mask_length(rw: Rewriter, node: Node) -> None:
    require(attention_mask_is_whole(node), "a mask that is shorter than the keys changes its meaning in opset 24")


@UPGRADES.add("Attention", 25)
def _attention_head_counts(rw: Rewriter, node: Node) -> None:
    if {"q_num_heads", "kv_num_heads"} & node.attrs.keys() and known_rank(node.inputs[0]) == 4:
        node.attrs.pop("q_num_heads", None)
        node.attrs.pop("kv_num_heads", None)


@UPGRADES.add("MeanVarianceNormalization", 13)
def spell_out_axes(rw: Rewriter, node: Node) -> None:
    """From opset 13 to 28, onnx's checker fails on a node that relies on the default."""
    node.attrs.setdefault("axes", [0, 2, 3])


@UPGRADES.add("HammingWindow", 29)
def _hamming_window(rw: Rewriter, node: Node) -> None:
    node.attrs.update(HAMMING_BEFORE_29)


def _resize_with_rounding(rw: Rewriter, node: Node, rounding: str) -> None:
    node.attrs["coordinate_transformation_mode"] = "asymmetric"
    if node.attrs.get("mode", "nearest") == "nearest":
        node.attrs["nearest_mode"] = rounding
    set_inputs(rw, node, node.inputs[0], np.zeros(0, np.float32), node.inputs[1])


def _take_scalar(node: Node, attribute: str) -> Array | None:
    """Remove a float attribute, and return it in the type of the node's data."""
    if attribute not in node.attrs:
        return None
    dtype = node.inputs[0].dtype
    require(dtypes.is_float(dtype), "the type of its input is unknown")
    with np.errstate(over="ignore"):
        return np.array(node.attrs.pop(attribute), dtype)
