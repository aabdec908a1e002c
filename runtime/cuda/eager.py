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
from onnx_opt.rewriter.ops.registry import Value
from onnx_opt.runtime.cuda.device import Device
from onnx_opt.runtime.cuda.trace.expressions import DEVICE_TYPES, FLOAT8S
from onnx_opt.runtime.interpreter import failure_of

ARRAY_TYPES = DEVICE_TYPES - set(FLOAT8S)
"""The types that CuPy's arrays can have."""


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
                try:
                    return operator.run(device.xp, moved, keywords)
                except (AttributeError, NotImplementedError, TypeError):
                    if controls:
                        raise
            # CuPy lacks the type, or a function that the definition uses.
            return operator.run(np, [to_host(device, value) for value in inputs], keywords)
    except OnnxOptError:
        raise
    except BAD_ARGUMENTS as error:
        raise failure_of(node, error) from error
