"""Runs one node by itself, between stages: on CuPy where it can, and else on the host."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnx_opt.rewriter import Node
from onnx_opt.rewriter.errors import OnnxOptError
from onnx_opt.rewriter.inference import BAD_ARGUMENTS
from onnx_opt.rewriter.ir.dtypes import BFLOAT16
from onnx_opt.rewriter.ops import Operator
from onnx_opt.rewriter.ops.registry import XP, Value
from onnx_opt.rewriter.ops.tensor.indices import from_start
from onnx_opt.runtime.cpu.interpreter import failure_of
from onnx_opt.runtime.cuda.driver.device import ARRAY_TYPES, Device

# Checking waits for the GPU, so it is spared the operators that compute their own indices.
_COMPUTING_INDICES = ("Compress", "DeformConv", "GridSample", "Pad", "Resize", "RoiAlign", "STFT", "TopK")


class _Checked:
    """The device's array library, in which an index out of range would wrap around."""

    def __init__(self, xp: XP) -> None:
        self._xp = xp

    def __getattr__(self, name: str) -> Any:
        return getattr(self._xp, name)

    def take(self, x: Value, indices: Value, axis: int) -> Value:
        return self._xp.take(x, from_start(self._xp, indices, x.shape[axis]), axis=axis)

    def take_along_axis(self, x: Value, indices: Value, axis: int) -> Value:
        return self._xp.take_along_axis(x, from_start(self._xp, indices, x.shape[axis]), axis=axis)


def fits_device(value: Value) -> bool:
    return getattr(value, "dtype", None) in ARRAY_TYPES


def to_host(device: Device, value: Value) -> Value:
    if isinstance(value, list):
        return [to_host(device, item) for item in value]
    return device.read([value])[0] if device.holds(value) else value


def to_device(device: Device, value: Value) -> Value:
    if isinstance(value, list):
        return [to_device(device, item) for item in value]
    if device.holds(value) or not isinstance(value, np.ndarray) or value.dtype not in ARRAY_TYPES:
        return value
    array = device.xp.empty(value.shape, value.dtype)
    device.write(array, value)
    return array


def run_node(
    device: Device, node: Node, operator: Operator, inputs: Sequence[Value], keywords: Mapping[str, Any]
) -> tuple[Value, ...]:
    controls = any(node.subgraphs())
    types = {getattr(value, "dtype", None) for value in (*inputs, *node.outputs)} - {None}
    fits = not operator.numpy_only and (controls or (types <= ARRAY_TYPES and BFLOAT16 not in types))
    try:
        with np.errstate(all="ignore"):
            if fits:
                moved = [(to_host if at in operator.host else to_device)(device, x) for at, x in enumerate(inputs)]
                xp = device.xp if node.is_op(*_COMPUTING_INDICES) else _Checked(device.xp)
                try:
                    return operator.run(xp, moved, keywords)
                except (AttributeError, NotImplementedError, TypeError):
                    if controls:
                        raise
            # CuPy lacks the type, or a function that the definition uses.
            return operator.run(np, [to_host(device, value) for value in inputs], keywords)
    except OnnxOptError:
        raise
    except (*BAD_ARGUMENTS, KeyError, AttributeError) as error:  # a malformed node raises the last two
        raise failure_of(node, error) from error
