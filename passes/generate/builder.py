"""Adds nodes to a graph whose inputs and outputs are changing, which is more than a Rewriter may do."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onnx_opt.passes.lower.microsoft_attention import CACHE_OPSET
from onnx_opt.rewriter import Constant, Graph, Node, Tensor, Variable
from onnx_opt.rewriter.edits import Operand
from onnx_opt.rewriter.inference import infer_node
from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.dims import Dim
from onnx_opt.rewriter.ir.dtypes import DType

_serial = itertools.count()


class Builder:
    """Nodes go to the end of the graph, so it must be sorted afterwards. Operands are as for `Rewriter.op`."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def input(self, name: str, dtype: DType, shape: Sequence[Dim]) -> Tensor:
        self.graph.inputs.append(Variable(name, dtype, shape))
        return self.graph.inputs[-1]

    def output(self, name: str, value: Tensor) -> None:
        result = self.op("Identity", value)
        result.name = name
        result.is_output = True
        self.graph.outputs.append(result)

    def op(self, op: str, /, *inputs: Operand, opset: int = CACHE_OPSET, domain: str = "", **attrs: Any) -> Tensor:
        result = Variable(f"generate_{op}_{next(_serial)}")
        given = {name: value for name, value in attrs.items() if value is not None}
        node = Node(op, "", given, list(map(_tensor, inputs)), [result], domain, opset=opset)
        node.graph = self.graph
        self.graph.nodes.append(node)
        infer_node(node)
        return result

    def cast(self, x: Tensor, dtype: DType) -> Tensor:
        return x if x.dtype is not None and x.dtype == dtype else self.op("Cast", x, to=dtypes.to_onnx(dtype))

    def size(self, x: Tensor, axis: int) -> Tensor:
        """The length of an axis, as a scalar."""
        return self.op("Gather", self.op("Shape", x), np.int64(axis))

    def count_to(self, end: Operand) -> Tensor:
        return self.op("Range", np.int64(0), end, np.int64(1))

    def choose(
        self, condition: Tensor, then: Callable[[Builder], Tensor], otherwise: Callable[[Builder], Tensor]
    ) -> Tensor:
        """An If with one result. Each function builds a branch, and may read this graph's tensors."""
        branches = {}
        for name, build in (("then_branch", then), ("else_branch", otherwise)):
            inner = Builder(Graph(name=name))
            inner.output(f"generate_{name}_{next(_serial)}", build(inner))
            branches[name] = inner.graph
        return self.op("If", condition, opset=CACHE_OPSET, domain="", **branches)


def substitute(old: Tensor, new: Tensor) -> None:
    """Make the nodes that read `old` read `new`."""
    for user in dict.fromkeys(old.outputs):
        for index, tensor in enumerate(user.inputs):
            if tensor is old:
                user.set_input(index, new)


def _tensor(operand: Operand) -> Tensor:
    if operand is None:
        return Variable.empty()
    if isinstance(operand, Tensor):
        return operand
    dtype = None if isinstance(operand, np.ndarray | np.generic) else dtypes.INT64
    return Constant(f"generate_const_{next(_serial)}", np.asarray(operand, dtype))
