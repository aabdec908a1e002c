"""Copies of a model that make ONNX Runtime compute what the specification says, on any CPU."""

from __future__ import annotations

import numpy as np

from onnx_opt.passes.simplify.inlining import inline_functions
from onnx_opt.rewriter import Model, Node, Op, PassManager, Rewriter, Tensor, Variable, rule
from onnx_opt.rewriter.inference import infer_graph
from onnx_opt.rewriter.ir import dtypes
from onnx_opt.verification.chance import coarsest_precision

_INTEGER_PRODUCTS = ("MatMulInteger", "ConvInteger")
_OFFSET = 128


def with_real_halves(model: Model) -> Model:
    """A copy in which ONNX Runtime rounds every float16 result.

    Its CPU provider computes most float16 nodes in float32, and drops the casts between them. It also widens a lone
    node that it could run in float16, but not two in a row. So each result passes through two Identity nodes.
    """
    if coarsest_precision(model) != dtypes.FLOAT16:
        return model
    model = _typed_copy(model)
    opset = model.opsets.setdefault("", 13)
    for graph in (model.graph, *model.graph.subgraphs(recursive=True)):
        nodes = []
        for node in graph.nodes:
            nodes.append(node)
            for index, result in enumerate(node.outputs):
                if result.dtype == dtypes.FLOAT16 and result.name and not node.is_op("Constant"):
                    raw, held = (Variable(f"{result.name}_{stage}") for stage in ("raw", "held"))
                    node.outputs[index] = raw
                    nodes.append(Node("Identity", "", {}, [raw], [held], opset=opset))
                    nodes.append(Node("Identity", "", {}, [held], [result], opset=opset))
        graph.nodes = nodes
        graph.claim()
    return model


def with_exact_integers(model: Model) -> Model:
    """A copy whose integer products are unsigned. On x86 without VNNI, signed ones add in 16 bits and saturate."""
    if not any(node.is_op(*_INTEGER_PRODUCTS) for node in model.graph.walk()):
        return model
    model = _typed_copy(model)
    PassManager([_multiply_unsigned]).run(model)
    return model


@rule(Op(_INTEGER_PRODUCTS, ..., name="node"))
def _multiply_unsigned(rw: Rewriter, node: Node) -> Tensor | None:
    """Move each signed operand up, with its zero point."""
    if all(operand.dtype != dtypes.INT8 for operand in node.inputs[:2]):
        return None

    def moved(signed: Tensor) -> Tensor:
        wide = rw.op("Cast", signed, to=dtypes.to_onnx(dtypes.INT32))
        return rw.op("Cast", rw.op("Add", wide, np.int32(_OFFSET)), to=dtypes.to_onnx(dtypes.UINT8))

    pairs = []
    for index, operand in enumerate(node.inputs[:2]):
        zero = node.input(index + 2)
        if operand.dtype == dtypes.INT8:
            pairs.append((moved(operand), moved(zero) if zero else np.uint8(_OFFSET)))
        else:
            pairs.append((operand, zero or np.uint8(0)))
    (a, a_zero), (b, b_zero) = pairs
    return rw.rebuild(node, a, b, a_zero, b_zero)


def _typed_copy(model: Model) -> Model:
    model = model.copy()
    if model.functions:
        PassManager([inline_functions]).run(model)
    infer_graph(model.graph)
    return model
