"""What makes equivalent models differ without a fault: random operators, and their precision."""

from __future__ import annotations

import zlib

from onnx_opt.rewriter import Model, Node
from onnx_opt.rewriter.io.attributes import attribute_types
from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.dtypes import DType

TOLERANCES = {dtypes.BFLOAT16: 5e-2, dtypes.FLOAT16: 1e-2, dtypes.FLOAT32: 1e-4}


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


def has_random_nodes(model: Model) -> bool:
    """Dropout has a seed too, but only draws while it trains."""
    return any(_takes_seed(node) and (node.op != "Dropout" or node.input(2)) for node in model.graph.walk())


def _unseeded(model: Model) -> list[Node]:
    return [node for node in model.graph.walk() if _takes_seed(node) and "seed" not in node.attrs]


def _takes_seed(node: Node) -> bool:
    return "seed" in attribute_types(node.domain, node.op, node.opset)
