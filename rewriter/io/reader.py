"""Protos to the graph in memory. Nothing that is built keeps a reference to the proto."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import onnx
from google.protobuf.message import Message
from onnx import AttributeProto

from onnx_opt.rewriter.errors import ModelError
from onnx_opt.rewriter.io.declarations import declared_info
from onnx_opt.rewriter.io.weights import Sparse, WeightReader
from onnx_opt.rewriter.ir.dtypes import Array
from onnx_opt.rewriter.ir.graph import Graph
from onnx_opt.rewriter.ir.info import Info
from onnx_opt.rewriter.ir.model import Model
from onnx_opt.rewriter.ir.node import Node, standard_as_empty
from onnx_opt.rewriter.ir.tensors import Constant, Tensor, Variable

OVERRIDABLE_FROM_IR = 4
_NODE_FIELDS = frozenset({"input", "output", "name", "op_type", "domain", "attribute"})
_GRAPH_FIELDS = frozenset({"node", "name", "doc_string", "input", "output", "value_info"}) | {
    "initializer",
    "sparse_initializer",
}
_MODEL_FIELDS = frozenset({"graph", "opset_import", "ir_version", "functions"})

M = TypeVar("M", bound=Message)
Scope = ChainMap[str, Tensor]


def from_proto(proto: onnx.ModelProto, path: Path | None = None, payloads: Sequence[Array | None] = ()) -> Model:
    """Build a model. `payloads` holds the raw data that was split off the main graph's initializers."""
    if not proto.HasField("graph"):
        raise ModelError("it holds no graph, so it is not an ONNX model; check the path")
    opsets = _opsets(proto.opset_import) or {"": 1}
    weights = WeightReader(path)
    graph = _Reader(opsets, weights, proto.ir_version).graph(proto.graph, ChainMap(), payloads)
    for tensor in graph.inputs:
        if isinstance(tensor, Variable) and tensor.declared:
            tensor.learn(declared_info(tensor.declared.type))
    functions = {(standard_as_empty(f.domain), f.name, f.overload): _copy(f) for f in proto.functions}
    extras = _leftovers(proto, _MODEL_FIELDS) or onnx.ModelProto()
    return Model(graph.toposort(), opsets, proto.ir_version, functions, extras, path, frozenset(weights.data_files))


def instantiate(function: onnx.FunctionProto, call: Node, opsets: Mapping[str, int]) -> tuple[list[Node], list[Tensor]]:
    """New nodes that compute `function` from the inputs and attributes of `call`, and their results."""
    reader = _Reader({**opsets, **_opsets(function.opset_import)}, WeightReader(None), onnx.IR_VERSION)
    scope: Scope = ChainMap({name: call.input(index) or Variable.empty() for index, name in enumerate(function.input)})
    reader.arguments = {default.name: reader.attribute(default, scope) for default in function.attribute_proto}
    reader.arguments |= call.attrs
    nodes = reader.nodes(function.node, scope)
    return nodes, [_find(scope, name, f"function {function.name!r}") for name in function.output]


class _Reader:
    def __init__(self, opsets: Mapping[str, int], weights: WeightReader, ir_version: int) -> None:
        self._opsets, self._weights, self._ir_version = opsets, weights, ir_version
        self.arguments: dict[str, Any] = {}

    def graph(self, proto: onnx.GraphProto, outer: Scope, payloads: Sequence[Array | None] = ()) -> Graph:
        payloads = payloads or [None] * len(proto.initializer)
        weights = [self._weights.read(*pair) for pair in zip(proto.initializer, payloads, strict=True)]
        weights += [Constant(sparse.values.name, Sparse(sparse)) for sparse in proto.sparse_initializer]
        scope = outer.new_child({weight.name: weight for weight in weights})
        local = scope.maps[0]
        inputs = []
        for declared in proto.input:
            tensor = local.get(declared.name)
            if isinstance(tensor, Variable):
                raise ModelError(f"the input {declared.name!r} is listed twice; export the model again")
            if tensor is None or self._ir_version >= OVERRIDABLE_FROM_IR:
                variable = Variable(declared.name)
                variable.default = tensor if isinstance(tensor, Constant) else None
                tensor = local[declared.name] = variable
            inputs.append(_declare(tensor, declared))
        nodes = self.nodes(proto.node, scope)
        outputs = []
        for declared in proto.output:
            tensor = _find(scope, declared.name, "the graph's output list")
            outputs.append(tensor if tensor.declared else _declare(tensor, declared))
        for declared in proto.value_info:
            if (tensor := local.get(declared.name)) and not tensor.declared:
                _declare(tensor, declared)
        graph = Graph(nodes, inputs, outputs, proto.name, proto.doc_string, self._opsets.get("", 0))
        graph.initializers = tuple(weight for weight in weights if local[weight.name] is weight)
        graph.extras = _leftovers(proto, _GRAPH_FIELDS)
        return graph

    def nodes(self, protos: Sequence[onnx.NodeProto], scope: Scope) -> list[Node]:
        # Outputs are defined first, because some exporters list nodes out of order.
        # A name that an outer graph also defines keeps that meaning until its node is reached.
        local, produced = scope.maps[0], [[Variable(name) for name in proto.output] for proto in protos]
        defined = set(local)
        for tensor in (tensor for outputs in produced for tensor in outputs if tensor.name):
            if tensor.name in defined:
                raise ModelError(f"the tensor {tensor.name!r} is defined twice; export the model again")
            defined.add(tensor.name)
            if len(scope.maps) <= 2 or tensor.name not in scope:
                local[tensor.name] = tensor
        nodes = []
        for proto, outputs in zip(protos, produced, strict=True):
            nodes.append(self._node(proto, outputs, scope))
            local.update((tensor.name, tensor) for tensor in outputs if tensor.name)
        return nodes

    def _node(self, proto: onnx.NodeProto, outputs: list[Variable], scope: Scope) -> Node:
        user = f"{proto.op_type} {proto.name!r}"
        inputs = [_find(scope, name, user) if name else Variable.empty() for name in proto.input]
        attrs, extras = {}, _leftovers(proto, _NODE_FIELDS)
        for attribute in proto.attribute:
            value = self.attribute(attribute, scope)
            if value is not None:
                attrs[attribute.name] = value
            if attribute.doc_string or (isinstance(value, list) and not value):
                extras = extras or onnx.NodeProto()
                extras.attribute.add(name=attribute.name, type=attribute.type, doc_string=attribute.doc_string)
        domain = standard_as_empty(proto.domain)
        node = Node(proto.op_type, proto.name, attrs, inputs, outputs, domain, opset=self._opsets.get(domain, 0))
        if extras is not None:
            node.extras = extras
        return node

    def attribute(self, proto: AttributeProto, scope: Scope) -> Any:
        if proto.ref_attr_name:
            return self.arguments.get(proto.ref_attr_name)
        if proto.type == AttributeProto.UNDEFINED:
            raise ModelError(f"the attribute {proto.name!r} has no type; export the model again")
        value = onnx.helper.get_attribute_value(proto)
        return [self._item(item, scope) for item in value] if isinstance(value, list) else self._item(value, scope)

    def _item(self, value: Any, scope: Scope) -> Any:
        if isinstance(value, bytes):
            try:
                return value.decode()
            except UnicodeDecodeError:
                return value
        if isinstance(value, onnx.TensorProto):
            return self._weights.read(value)
        if isinstance(value, onnx.GraphProto):
            return self.graph(value, scope)
        return _copy(value) if isinstance(value, Message) else value


def _find(scope: Scope, name: str, user: str) -> Tensor:
    try:
        return scope[name]
    except KeyError:
        raise ModelError(f"{user} reads the tensor {name!r}, which nothing defines; export the model again") from None


def _declare(tensor: Tensor, declared: onnx.ValueInfoProto) -> Tensor:
    tensor.declared = _copy(declared)
    if isinstance(tensor, Variable):
        tensor.learn(Info(declared_info(declared.type).dtype))
    return tensor


def _opsets(entries: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {standard_as_empty(entry.domain): entry.version for entry in entries}


def _copy(message: M) -> M:
    twin = type(message)()
    twin.CopyFrom(message)
    return twin


def _leftovers(message: M, modelled: frozenset[str]) -> M | None:
    fields = {field.name: value for field, value in message.ListFields() if field.name not in modelled}
    return type(message)(**fields) if fields else None
