"""Runs a plain GraphSurgeon function as a pass."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import onnx_graphsurgeon as gs

from onnx_opt.rewriter.edits import Rewriter
from onnx_opt.rewriter.inference import forget, infer_graph
from onnx_opt.rewriter.io.declarations import plain_dim, redeclare
from onnx_opt.rewriter.ir.adopt import adopt
from onnx_opt.rewriter.ir.graph import Graph
from onnx_opt.rewriter.ir.tensors import Variable
from onnx_opt.rewriter.passes import Pass, pass_name, summary


class ScriptPass(Pass):
    """Calls `function(graph)`, which edits the main graph in place or returns another."""

    exact = False

    def __init__(self, function: Callable[[Graph], Any]) -> None:
        self.name, self.description, self._function = pass_name(function), summary(function), function

    def run(self, rw: Rewriter) -> None:
        model = rw.model
        infer_graph(model.graph)
        shown = {id(tensor): _show_plain_shape(tensor) for tensor in _variables(model.graph)}
        result = self._function(model.graph)
        graph = model.graph = rw.graph = result if isinstance(result, gs.Graph) else model.graph
        edited = [
            t for t in (*graph.inputs, *graph.outputs) if t.shape is not None and list(t.shape) != shown.get(id(t))
        ]
        adopt(model)
        for tensor in edited:
            redeclare(tensor)
        graph.cleanup().toposort()
        forget(graph)
        rw.changes += 1


def _variables(graph: Graph) -> list[Variable]:
    tensors = (*graph.inputs, *(tensor for node in graph.walk() for tensor in node.outputs))
    return [tensor for tensor in tensors if isinstance(tensor, Variable)]


def _show_plain_shape(tensor: Any) -> list[int | str] | None:
    """GraphSurgeon scripts expect a list of ints and strings."""
    if tensor.shape is None:
        return None
    tensor.shape = ["?" if (size := plain_dim(dim)) is None else size for dim in tensor.shape]
    return list(tensor.shape)
