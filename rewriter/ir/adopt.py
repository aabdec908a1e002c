"""Takes in what a GraphSurgeon script made, and restores the links that the rewriter relies on."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from onnx_opt.rewriter.errors import ModelError
from onnx_opt.rewriter.ir import dims, dtypes
from onnx_opt.rewriter.ir.graph import Graph
from onnx_opt.rewriter.ir.model import ModelData
from onnx_opt.rewriter.ir.node import Node, standard_as_empty
from onnx_opt.rewriter.ir.tensors import Constant, Tensor, Variable

_PLACEHOLDER_NAMES = frozenset({"", "?", "*", "-1", "None", "none", "null", "unk", "unknown", "dynamic"})


def as_dim(dim: object) -> dims.Dim:
    """A declared size. Exporters write -1 or a placeholder for sizes that need not be equal."""
    if isinstance(dim, dims.Sym):
        return dim
    if isinstance(dim, numbers.Integral) and int(dim) >= 0:
        return int(dim)
    return dims.named(dim) if isinstance(dim, str) and dim not in _PLACEHOLDER_NAMES else dims.unknown()


def adopt(model: ModelData) -> None:
    """Convert stock objects in place, and rebuild every producer and user link from the node lists."""
    for entry in model.graph.import_domains or ():
        model.opsets.setdefault(standard_as_empty(entry.domain), entry.version)
    _adopt_graph(model.graph, model, set())


def _adopt_graph(graph: Any, model: ModelData, seen: set[int]) -> None:
    graph.__class__ = Graph
    for tensor in (*graph.inputs, *graph.initializers, *graph.outputs):
        _adopt_tensor(tensor, seen)
    for node in graph.nodes:
        node.__class__ = Node
        node.domain = standard_as_empty(node.domain)
        node.stale = True
        if not node.__dict__.get("opset") or node.domain not in model.opsets:
            node.opset = model.opsets.setdefault(node.domain, 1)
        for tensor in node.inputs:
            _adopt_tensor(tensor, seen)
            tensor.add_user(node)
        for tensor in node.outputs:
            _adopt_tensor(tensor, seen)
            if tensor.inputs and tensor.name:
                raise ModelError(f"two nodes write {tensor.name!r}; clear the old node's outputs when you replace it")
            list.append(tensor.inputs, node)
        for name, value in node.attrs.items():
            if isinstance(value, gs.Constant):
                _adopt_tensor(value, seen)
            elif not isinstance(value, int | float | str | list):
                node.attrs[name] = _plain_attribute(name, value)
        for subgraph in node.subgraphs():
            _adopt_graph(subgraph, model, seen)
    graph.claim()


def _plain_attribute(name: str, value: Any) -> Any:
    """An attribute in the one form that rules and operators expect."""
    if isinstance(value, onnx.TensorProto):
        return Constant(value.name, onnx.numpy_helper.to_array(value))
    if isinstance(value, np.ndarray) and (name == "value" or value.ndim > 1):
        return Constant("", value)
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, type | np.dtype):
        return dtypes.to_onnx(np.dtype(value))
    return list(value) if isinstance(value, tuple) else value


def _adopt_tensor(tensor: Any, seen: set[int]) -> None:
    if id(tensor) in seen:
        return
    seen.add(id(tensor))
    if not isinstance(tensor, Tensor):
        if isinstance(tensor, gs.Constant):
            Tensor.to_constant(tensor, tensor.values)
        else:
            tensor.__class__ = Variable
    if isinstance(tensor, Variable):
        declared: Any = tensor.dtype
        if declared is not None:
            tensor.dtype = dtypes.from_onnx(declared) if isinstance(declared, int) else np.dtype(declared)
        tensor.shape = None if tensor.shape is None else tuple(map(as_dim, tensor.shape))
    list.clear(tensor.inputs)
    tensor.take_users()
    tensor.is_output = False
