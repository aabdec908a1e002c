"""The steps from an image as it is decoded to the tensor that a model takes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnx_opt.passes.surgery.interface import declare_outputs, required_inputs
from onnx_opt.passes.surgery.joining import joined
from onnx_opt.rewriter import Constant, Graph, Model, Node, PassManager, Tensor, Variable
from onnx_opt.rewriter.errors import InputError, UnsupportedError, unknown_name
from onnx_opt.rewriter.io.declarations import declaration, plain_shape
from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.dtypes import Array
from onnx_opt.rewriter.passes import OLDEST_OPSET

_MOST_CHANNELS = 4
# A mean further from zero than this many deviations would cancel away the digits of the convolution's sums.
_FARTHEST_FOLDED_MEAN = 16


@dataclass(frozen=True)
class Steps:
    """`(pixels - shift) * factor`, after the pixels' channels have been moved and reversed."""

    target: Variable
    """The model's input."""
    axis: int
    """The axis of its channels."""
    is_uint8: bool
    moves_channels: bool
    """The pixels have their channels last, and the model does not."""
    reverses_channels: bool
    shift: Array
    factor: Array
    """These two have one element for each of the model's channels, or one for all."""


def plan_steps(
    model: Model,
    name: str | None,
    *,
    uint8: bool,
    channels_last: bool,
    bgr: bool,
    scale: float,
    mean: Sequence[float],
    std: Sequence[float],
) -> Steps:
    """The steps that give the model `(pixels * scale - mean) / std`."""
    target = _image_input(model, name)
    if model.opset < OLDEST_OPSET:
        raise UnsupportedError(f"opset {model.opset} is older than {OLDEST_OPSET}; export the model with a newer one")
    if not all(map(math.isfinite, (scale, *mean, *std))) or scale <= 0 or min(std) <= 0:
        raise InputError("the mean must be finite, and the scale and the deviation positive; correct them")
    if len({len(mean), len(std)} - {1}) > 1:
        raise InputError(f"there are {len(mean)} means and {len(std)} deviations; give one of each for each channel")
    shape = plain_shape(target) or []
    count = max(len(mean), len(std))
    axis = _channel_axis(target, count)
    channels = shape[axis]
    if isinstance(channels, int) and count not in (1, channels):
        raise InputError(f"input {target.name!r} has {channels} channels, but {count} values are given for them")
    if bgr and (channels if isinstance(channels, int) else count) != 3:
        raise InputError(f"input {target.name!r} is not known to have 3 channels, so BGR has no meaning; leave it out")
    with np.errstate(all="ignore"):
        shift = np.array(mean, np.float64) / scale
        factor = scale / np.array(std, np.float64)
    limits = np.finfo(np.float32)
    if max(np.abs(shift).max(), factor.max()) > limits.max or factor.min() < limits.tiny:
        raise InputError("the scale, mean and deviation lead beyond the range of float32; correct them")
    return Steps(target, axis, uint8, channels_last and axis != len(shape) - 1, bgr, shift, factor)


def as_model(model: Model, steps: Steps) -> Model:
    """The steps by themselves. Their input has the name of the model's."""
    target = steps.target
    shape = list(target.info.dims)
    if steps.moves_channels:
        shape.append(shape.pop(steps.axis))
    pixels = Variable(target.name, dtypes.UINT8 if steps.is_uint8 else target.dtype, shape)
    pixels.declared = declaration(pixels)
    # Sixteen bits would lose digits of the mean.
    working = dtypes.FLOAT64 if target.dtype == dtypes.FLOAT64 else dtypes.FLOAT32
    nodes: list[Node] = []

    def add(op: str, operand: Array | None = None, **attrs: object) -> None:
        name = f"{target.name}_{op.lower()}_{len(nodes)}"
        inputs: list[Tensor] = [nodes[-1].outputs[0] if nodes else pixels]
        if operand is not None:
            inputs.append(Constant(f"{name}_operand", operand))
        nodes.append(Node(op, name, attrs, inputs, [Variable(name)], opset=model.opset))

    def by_channel(values: Array) -> Array:
        return values.astype(working).reshape(-1, *[1] * (len(shape) - 1 - steps.axis))

    if pixels.dtype != working:
        add("Cast", to=dtypes.to_onnx(working))
    if steps.moves_channels:
        order = list(range(len(shape) - 1))
        order.insert(steps.axis, len(shape) - 1)
        add("Transpose", perm=order)
    if steps.reverses_channels:
        add("Gather", np.array([2, 1, 0], dtypes.INT64), axis=steps.axis)
    if steps.shift.any():
        add("Sub", by_channel(steps.shift))
    if (steps.factor != 1).any():
        add("Mul", by_channel(steps.factor))
    if target.dtype is not None and target.dtype != working:
        add("Cast", to=dtypes.to_onnx(target.dtype))
    graph = Graph(nodes, [pixels], nodes[-1].outputs if nodes else [pixels], "preprocessing", opset=model.opset)
    piece = Model(graph, {"": model.opset}, model.ir_version)
    declare_outputs(piece)
    return piece


def prepended(model: Model, steps: Steps) -> Model:
    """The model with these steps before it, as nodes."""
    piece = as_model(model, steps)
    if not piece.graph.nodes:
        return model.copy()
    order = {tensor.name: position for position, tensor in enumerate(model.graph.inputs)}
    result = joined(piece, model, {steps.target.name: piece.graph.outputs[0].name}, extends_second=True)
    result.graph.inputs.sort(key=lambda tensor: order[tensor.name])
    return result


def folded(model: Model, steps: Steps) -> tuple[Model, Steps]:
    """A copy whose first convolutions have taken in the steps that they can, and the steps that are left.

    Scaling and reordering channels leave zero padding zero, so they always fold. A shift would move the padding
    too, so it folds only into convolutions that see no zero padding.
    """
    model = model.copy()
    PassManager([]).run(model)  # turns Constant nodes into constants
    target = next(tensor for tensor in model.graph.inputs if tensor.name == steps.target.name)
    readers = _convolutions(target, steps.axis, is_padded=False)
    if not readers or not all(_has_plain_weights(conv) for conv in readers):
        return model, steps
    offset = steps.shift * steps.factor
    takes_shift = not any(readers.values()) and np.abs(offset).max() <= _FARTHEST_FOLDED_MEAN
    for conv in readers:
        weight = conv.inputs[1]
        assert isinstance(weight, Constant)
        values = weight.values.astype(np.float64)
        by_channel = (-1, *[1] * (values.ndim - 2))
        scaled = values * steps.factor.reshape(by_channel)
        scaled = scaled[:, ::-1] if steps.reverses_channels else scaled
        conv.set_input(1, Constant(weight.name, scaled.astype(weight.dtype, order="C")))
        if takes_shift and offset.any():
            _add_to_bias(conv, -(values * offset.reshape(by_channel)).reshape(len(values), -1).sum(axis=1))
    model.graph.cleanup()
    shift = np.zeros(1) if takes_shift else steps.shift[:: -1 if steps.reverses_channels else 1]
    return model, replace(steps, reverses_channels=False, shift=shift, factor=np.ones(1))


def _image_input(model: Model, name: str | None) -> Variable:
    inputs = {tensor.name: tensor for tensor in required_inputs(model)}
    if name is not None and name not in inputs:
        raise unknown_name("input", name, inputs)
    images = [each for each, tensor in inputs.items() if dtypes.is_float(tensor.dtype) and _rank(tensor) in (3, 4)]
    if name is None and len(images) == 1:
        return inputs[images[0]]
    if name is None and images:
        raise InputError(f"each of the inputs {images} could be the image; name one")
    if name is None or name not in images:
        subject = "no input is" if name is None else f"input {name!r} is not"
        raise InputError(f"{subject} a float tensor of rank 3 or 4; preprocessing needs a model that takes one")
    return inputs[name]


def _rank(tensor: Tensor) -> int:
    return len(tensor.shape or ())


def _channel_axis(target: Variable, count: int) -> int:
    """Before the height and the width, or after them. `count` is how many values were given for the channels."""
    shape = plain_shape(target) or []
    axes = len(shape) - 3, len(shape) - 1
    convolved = [axis for axis in axes if _convolutions(target, axis, is_padded=False)]
    sizes = range(1, _MOST_CHANNELS + 1) if count == 1 else [count]
    found = convolved or [axis for axis in axes if shape[axis] in sizes]
    found = found or [axis for axis in axes if shape[axis] in range(1, _MOST_CHANNELS + 1)]
    if len(found) != 1:
        raise InputError(
            f"it is not clear which axis of input {target.name!r} {shape} holds the channels; fix its size"
        )
    return found[0]


def _convolutions(tensor: Tensor, axis: int, *, is_padded: bool) -> dict[Node, bool]:
    """The convolutions over these channels, and whether each sees zero padding. Empty if any other node reads them."""
    found: dict[Node, bool] = {}
    for user in tensor.outputs:
        if user.is_op("Shape"):
            continue
        if tensor in user.inputs[1:]:
            return {}
        if user.is_op("Conv") and axis == 1:
            pads_itself = any(user.attrs.get("pads", ())) or user.attrs.get("auto_pad", "").startswith("SAME")
            more = {user: is_padded or pads_itself}
        elif user.is_op("Transpose") and axis in user.attrs.get("perm", ()):
            more = _convolutions(user.outputs[0], user.attrs["perm"].index(axis), is_padded=is_padded)
        elif user.is_op("Pad") and _pads_only_space(user, axis):
            adds_zeros = user.attrs.get("mode", "constant") == "constant"
            more = _convolutions(user.outputs[0], axis, is_padded=is_padded or adds_zeros)
        else:
            return {}
        if not more:
            return {}
        found |= more
    return {} if tensor.is_output else found


def _pads_only_space(pad: Node, axis: int) -> bool:
    """With zeros or with copies of the image, and not along the channels."""
    operands = [tensor for tensor in pad.inputs[1:] if tensor.name]
    if pad.input(3) or not all(isinstance(tensor, Constant) for tensor in operands):
        return False
    widths, *fill = [tensor.values for tensor in operands] or [pad.attrs["pads"], pad.attrs.get("value", 0)]
    return not np.any(fill) and not np.reshape(widths, (2, -1))[:, axis].any()


def _has_plain_weights(conv: Node) -> bool:
    """Weights of 16 bits would lose their smallest values to the scale."""
    weights = [tensor for tensor in conv.inputs[1:] if tensor.name]
    is_wide = conv.inputs[1].dtype in (dtypes.FLOAT32, dtypes.FLOAT64)
    return is_wide and conv.attrs.get("group", 1) == 1 and all(isinstance(tensor, Constant) for tensor in weights)


def _add_to_bias(conv: Node, addend: Array) -> None:
    bias = conv.input(2)
    total = addend + bias.values if isinstance(bias, Constant) else addend
    name = bias.name if bias else f"{conv.inputs[1].name}_bias"
    constant = Constant(name, total.astype(conv.inputs[1].dtype))
    if len(conv.inputs) > 2:
        conv.set_input(2, constant)
    else:
        conv.inputs.append(constant)
