"""Which tensors a runtime may not store in 16 bits."""

from __future__ import annotations

from onnx_opt.passes.analysis.ranges import Ranges
from onnx_opt.passes.analysis.sensitivity import Sensitivity
from onnx_opt.rewriter import Constant, Graph, Options, Tensor
from onnx_opt.rewriter.inference import infer_graph
from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.dtypes import FLOAT32

_TYPES = {"fp16": dtypes.FLOAT16, "bf16": dtypes.BFLOAT16}


def float32_tensors(graph: Graph, precision: str | None) -> frozenset[Tensor]:
    """The float32 tensors of a prepared graph that must stay so at this precision, those of subgraphs included.

    They reach a sensitive use, may overflow or vanish, or hold a mask's fill. A product that reads one needs float32
    operands. A product that only writes one may keep 16-bit operands, if it sums and stores in float32.
    """
    if precision not in _TYPES:
        return frozenset()
    infer_graph(graph)
    ranges = Ranges(graph, _TYPES[precision], Options(for_runtime=True))
    sensitivity = Sensitivity(graph)
    found = set()
    for node in graph.walk():
        for tensor in (*node.inputs, *node.outputs):
            if tensor.dtype != FLOAT32:
                continue
            is_mask = ranges.is_mask(tensor, node) if isinstance(tensor, Constant) else ranges.holds_mask(tensor)
            if is_mask or ranges.is_wide(tensor, node) or sensitivity.needs_float32(tensor):
                found.add(tensor)
    return frozenset(found)
