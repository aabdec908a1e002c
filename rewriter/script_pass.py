"""Runs a plain GraphSurgeon function as a pass, with objects that behave as such a function expects."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx_graphsurgeon.exporters.onnx_exporter import OnnxExporter

from onnx_opt.rewriter.edits import Rewriter
from onnx_opt.rewriter.inference import forget, infer_graph
from onnx_opt.rewriter.io.attributes import schema_of
from onnx_opt.rewriter.io.declarations import plain_shape, redeclare
from onnx_opt.rewriter.io.model import Model
from onnx_opt.rewriter.ir.adopt import adopt
from onnx_opt.rewriter.ir.dtypes import Array
from onnx_opt.rewriter.ir.graph import Graph
from onnx_opt.rewriter.ir.info import Info
from onnx_opt.rewriter.ir.node import Node, standard_as_empty
from onnx_opt.rewriter.ir.tensors import Constant, Encoded, Tensor, Variable
from onnx_opt.rewriter.passes import Pass, pass_name, summary


class ScriptPass(Pass):
    """Calls `function(graph)`, which edits the main graph in place or returns another."""

    exact = False

    def __init__(self, function: Callable[[Graph], Any]) -> None:
        self.name = pass_name(function)
        self.description = summary(function)
        self._function = function

    def run(self, rw: Rewriter) -> None:
        model = rw.model
        shapes = _lend(model)
        result = self._function(model.graph)
        if isinstance(result, onnx.ModelProto):
            result = gs.import_onnx(result)
        model.graph = rw.graph = result if isinstance(result, gs.Graph) else model.graph
        _take_back(model, shapes)
        rw.changes += 1


class _LentGraph(Graph):
    """May hold stock objects, which cannot be hashed and do not keep the rewriter's indexes."""

    copy = gs.Graph.copy

    @staticmethod
    def _disconnect(node: Node) -> None:
        node.inputs.clear()
        node.outputs.clear()


class _LentConstant(Constant):
    """Scripts edit weights in place, so each that they read becomes a copy of their own."""

    @property
    def values(self) -> Array:
        if isinstance(self._values, Encoded) or not self._values.flags.writeable:
            self._values = np.array(super().values)
        return self._values

    @values.setter
    def values(self, values: Array | Encoded) -> None:
        self._values = values


def _lend(model: Model) -> dict[Tensor, list[int | str] | None]:
    """Make the graph look like one that GraphSurgeon imported. Returns the shapes of its inputs and outputs."""
    graph = model.graph
    infer_graph(graph)
    graph.inputs = [tensor for tensor in graph.inputs if isinstance(tensor, Variable)]
    graph.ir_version = model.ir_version
    graph.import_domains = [onnx.helper.make_opsetid(*entry) for entry in model.opsets.items()]
    shapes = {tensor: plain_shape(tensor) for tensor in (*graph.inputs, *graph.outputs)}
    for tensor in set(_tensors(graph)):
        if isinstance(tensor, Constant):
            tensor.__class__ = _LentConstant
        else:
            tensor.__dict__["shape"] = plain_shape(tensor)
    for each in (graph, *graph.subgraphs(recursive=True)):
        each.__class__ = _LentGraph
    return shapes


def _take_back(model: Model, shapes: dict[Tensor, list[int | str] | None]) -> None:
    graph = model.graph
    model.opsets |= {standard_as_empty(entry.domain): entry.version for entry in graph.import_domains or ()}
    if "" in model.opsets:
        model.opsets[""] = graph.opset
    for function in map(OnnxExporter.export_function, graph.functions):
        model.functions[standard_as_empty(function.domain), function.name, ""] = function
    graph.import_domains = None
    graph.functions = []
    adopt(model)
    for tensor in _tensors(graph):
        if isinstance(tensor, _LentConstant):
            tensor.to_constant(tensor.stored)
    for node in graph.walk():
        node.opset = model.opsets[node.domain]
        if schema_of(node.domain, node.op, node.opset) is None:  # only the script knows what a plugin returns
            for tensor in node.outputs:
                if tensor.dtype is not None and not tensor.declared:
                    redeclare(tensor)
    edited = [t for t in (*graph.inputs, *graph.outputs) if t not in shapes or plain_shape(t) != shapes[t]]
    for tensor in edited:
        if isinstance(tensor, Variable):
            tensor.learn(Info(tensor.dtype, tensor.shape))
        redeclare(tensor)
    graph.cleanup().toposort()
    unknown = [tensor for tensor in edited if tensor.shape is None]
    forget(graph)
    infer_graph(graph)
    for tensor in unknown:
        redeclare(tensor)


def _tensors(graph: Graph) -> Iterator[Tensor]:
    for each in (graph, *graph.subgraphs(recursive=True)):
        yield from (*each.inputs, *each.outputs, *each.initializers)
        for node in each.nodes:
            yield from (*node.inputs, *node.outputs)
            yield from (value for value in node.attrs.values() if isinstance(value, Constant))
