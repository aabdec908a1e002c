"""Layers that several families share, spelled out as exporters write them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from models.net import Array, Example, Net, Value


def image_input(net: Net, name: str = "image", channels: int = 3) -> Value:
    return net.input(name, np.float32, ["batch", channels, "height", "width"], width=channels)


def conv(x: Value, width: int, kernel: int | tuple[int, int] = 1, *, stride: int = 1, groups: int = 1) -> Value:
    """A convolution without bias that keeps the size, apart from its stride."""
    weights, attributes = _filters(x, width, kernel, stride, groups)
    return x.op("Conv", weights, **attributes).with_width(width)


def batch_norm(x: Value) -> Value:
    gain, bias, mean, variance = (x.net.random(x.width, spread=0.1, mean=centre) for centre in (1, 0, 0, 1))
    return x.op("BatchNormalization", gain, bias, mean, variance)


def conv_bn_relu(x: Value, width: int, kernel: int | tuple[int, int] = 1, *, stride: int = 1, groups: int = 1) -> Value:
    return batch_norm(conv(x, width, kernel, stride=stride, groups=groups)).op("Relu")


def integer_conv(x: Value, width: int, kernel: int = 1, *, stride: int = 1, groups: int = 1) -> Value:
    """A convolution with bias as dynamic quantization leaves it: uint8 operands, each with a zero point."""
    weights, attributes = _filters(x, width, kernel, stride, groups)
    weight_scale = np.abs(weights).max() / 120
    weight_zero = np.array(123, np.uint8)
    stored = (np.rint(weights / weight_scale) + weight_zero).astype(np.uint8)
    levels, scale, zero = x.net.ops("DynamicQuantizeLinear", x, outputs=3)
    sums = levels.op("ConvInteger", stored, zero, weight_zero, **attributes).with_width(width)
    return sums.cast(np.float32) * (scale * float(weight_scale)) + x.net.random(1, width, 1, 1, spread=0.1)


def pool(x: Value, op: str, kernel: int, stride: int = 1) -> Value:
    return x.op(op, kernel_shape=[kernel] * 2, strides=[stride] * 2, pads=[kernel // 2] * 4)


def upsample(x: Value, mode: str = "nearest") -> Value:
    """Twice the height and width."""
    nearest = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"} if mode == "nearest" else {}
    return x.op("Resize", None, np.array([1, 1, 2, 2], np.float32), mode=mode, **nearest)


def dense(x: Value, width: int) -> Value:
    weights = x.net.random(x.width, width, spread=x.width**-0.5)
    return (x @ weights).with_width(width) + x.net.random(width, spread=0.1)


def silu(x: Value) -> Value:
    return x * x.op("Sigmoid")


def classifier(features: Value, classes: int = 10) -> Example:
    """Finish an image model with pooling and a linear head."""
    net = features.net
    pooled = features.op("GlobalAveragePool").op("Flatten")
    weights = net.random(classes, features.width, spread=features.width**-0.5)
    net.output("logits", pooled.op("Gemm", weights, net.random(classes), transB=1), np.float32, ["batch", classes])
    return net.example({"image": net.random(1, 3, 32, 32)}, {"image": net.random(3, 3, 41, 54)})


def _filters(
    x: Value, width: int, kernel: int | tuple[int, int], stride: int, groups: int
) -> tuple[Array, dict[str, Any]]:
    sides = (kernel, kernel) if isinstance(kernel, int) else kernel
    shape = (width, x.width // groups, *sides)
    attributes = {"kernel_shape": sides, "pads": [side // 2 for side in sides] * 2, "strides": [stride] * 2}
    return x.net.random(*shape, spread=math.sqrt(2 / math.prod(shape[1:]))), attributes | {"group": groups}
