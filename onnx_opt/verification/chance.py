"""What makes equivalent models differ without a fault: random operators, and rounding."""

from __future__ import annotations

import zlib
from typing import Any

import numpy as np

from onnx_opt.rewriter import Constant, Model, Node
from onnx_opt.rewriter.io.attributes import attribute_types
from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.dtypes import DType
from onnx_opt.verification.engines import Feed

TOLERANCES = {dtypes.BFLOAT16: 5e-2, dtypes.FLOAT16: 1e-2, dtypes.FLOAT32: 1e-4}
# Smaller tensors are often scales or bounds that decide shapes.
_FEWEST_ROUNDED = 16


def with_same_seeds(first: Model, second: Model) -> tuple[Model, Model]:
    """Copies in which matching random nodes draw the same numbers, and as far as names tell, no others do."""
    if not (_unseeded(first) or _unseeded(second)):
        return first, second
    first, second = first.copy(), second.copy()
    shared = {node.outputs[0].name for node in _unseeded(first)} & {node.outputs[0].name for node in _unseeded(second)}
    for node in (*_unseeded(first), *_unseeded(second)):
        name = node.outputs[0].name
        node.attrs["seed"] = 1 + (zlib.crc32(name.encode()) % 2**20 if name in shared else 0)
    return first, second


def coarsest_precision(*models: Model) -> DType:
    used: set[DType | None] = set()
    for model in models:
        for node in model.graph.walk():
            used.update(tensor.dtype for tensor in node.inputs)
            if node.is_op("Cast") and isinstance(node.attrs["to"], int):
                used.add(dtypes.from_onnx(node.attrs["to"]))
    return next((dtype for dtype in TOLERANCES if dtype in used), dtypes.FLOAT32)


def rounded_otherwise(model: Model, feed: Feed, precision: DType, seed: int) -> tuple[Model, Feed]:
    """The model and the feed with their floats moved by one step of `precision`, up or down at random."""
    rng, step = np.random.default_rng(seed), float(dtypes.limits(precision).eps)

    def moved(values: Any) -> Any:
        if not (isinstance(values, np.ndarray) and values.dtype.kind == "f" and values.size >= _FEWEST_ROUNDED):
            return values
        factors = np.array([1 - step, 1 + step], values.dtype)[rng.integers(0, 2, values.shape, np.uint8)]
        return np.where(values == np.rint(values), values, values * factors)  # masks and counts are exact

    model = model.copy()
    for tensor in dict.fromkeys(t for node in model.graph.walk() for t in (*node.inputs, *_tensor_attributes(node))):
        if isinstance(tensor, Constant) and isinstance(tensor.stored, np.ndarray):
            tensor.values = moved(tensor.values)
    return model, {name: moved(value) for name, value in feed.items()}


def _tensor_attributes(node: Node) -> list[Constant]:
    return [value for value in node.attrs.values() if isinstance(value, Constant)]


def _unseeded(model: Model) -> list[Node]:
    return [
        node
        for node in model.graph.walk()
        if "seed" in attribute_types(node.domain, node.op, node.opset) and "seed" not in node.attrs
    ]
