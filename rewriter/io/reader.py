"""Protos to the graph in memory. Nothing that is built keeps a reference to the proto."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import Message
from onnx import AttributeProto

from onnx_opt.rewriter.errors import ModelError, UnsupportedError
from onnx_opt.rewriter.io import limits
from onnx_opt.rewriter.io.declarations import declared_dims, declared_info
from onnx_opt.rewriter.io.functions import check_calls, too_deep
from onnx_opt.rewriter.io.messages import copied, leftovers, prose, require_text, text_or_bytes
from onnx_opt.rewriter.io.structure import node_fault
from onnx_opt.rewriter.io.weights import WeightReader
from onnx_opt.rewriter.ir.dtypes import Array
from onnx_opt.rewriter.ir.graph import Graph
from onnx_opt.rewriter.ir.info import Info
from onnx_opt.rewriter.ir.model import ModelData
from onnx_opt.rewriter.ir.node import Node, standard_as_empty
from onnx_opt.rewriter.ir.tensors import Constant, Tensor, Variable

OVERRIDABLE_FROM_IR = 4
_OPSETS_FROM_IR = 3
_NODE_FIELDS = frozenset({"input", "output", "name", "op_type", "domain", "attribute"})
_GRAPH_FIELDS = frozenset({"node", "name", "doc_string", "input", "output", "value_info"}) | {
    "initializer",
    "sparse_initializer",
}
_MODEL_FIELDS = frozenset({"graph", "opset_import", "ir_version", "functions"})

_ATTRIBUTE_VALUES: dict[int, type | tuple[type, ...]] = {
    AttributeProto.FLOAT: (float, int),
    AttributeProto.INT: int,
    AttributeProto.STRING: (str, bytes),
    AttributeProto.TENSOR: Constant,
    **dict.fromkeys((AttributeProto.FLOATS, AttributeProto.INTS, AttributeProto.STRINGS), list),
}

Scope = ChainMap[str, Tensor]


def read_model(proto: onnx.ModelProto, path: Path | None = None, payloads: Sequence[Array | None] = ()) -> ModelData:
    """Build a model. `payloads` holds the raw data that was split off the main graph's initializers."""
    if not proto.HasField("graph"):
        raise ModelError("it holds no graph, so it is not an ONNX model; check the path")
    opsets, weights = _model_opsets(proto), WeightReader(path)
    functions = {(standard_as_empty(f.domain), f.name, f.overload): copied(f) for f in proto.functions}
    if functions:
        check_calls(proto.graph, functions)
    graph = _Reader(opsets, weights, proto.ir_version).graph(proto.graph, ChainMap(), payloads)
    for tensor in graph.inputs:
        if isinstance(tensor, Variable) and tensor.declared:
            tensor.learn(declared_info(tensor.declared.type))
    extras = leftovers(proto, drop=_MODEL_FIELDS) or onnx.ModelProto()
    for message in (extras, *functions.values()):
        weights.embed(message)
    data_files = frozenset(weights.files.opened)
    return ModelData(graph.toposort(), opsets, proto.ir_version, functions, extras, path, data_files)


def instantiate(function: onnx.FunctionProto, call: Node, opsets: Mapping[str, int]) -> tuple[list[Node], list[Tensor]]:
    """New nodes that compute `function` from the inputs and attributes of `call`, and their results."""
    reader = _Reader({**opsets, **_opsets(function.opset_import)}, WeightReader(None), onnx.IR_VERSION)
    scope: Scope = ChainMap({name: call.input(index) or Variable.empty() for index, name in enumerate(function.input)})
    reader.arguments = {default.name: reader.attribute(default, scope) for default in function.attribute_proto}
    reader.arguments |= call.attrs
    nodes = reader.nodes(function.node, scope)
    if function.domain:  # the model's own function, not an operator's definition
        for proto, node in zip(function.node, nodes, strict=True):
            if fault := _call_fault(proto, node):
                raise ModelError(f"as {call.label} calls it, {node.label} {fault}; export the model again")
    return nodes, [_find(scope, name, f"function {function.name!r}") for name in function.output]


def _call_fault(proto: onnx.NodeProto, node: Node) -> str | None:
    """How a function's node breaks its schema once it has the call's inputs and attributes."""
    bound = copied(proto)
    bound.input[:] = [name if tensor.name else "" for name, tensor in zip(proto.input, node.inputs, strict=True)]
    for attribute in bound.attribute:
        if attribute.ref_attr_name and attribute.name in node.attrs:
            kinds = _ATTRIBUTE_VALUES.get(attribute.type, object)
            if not isinstance(node.attrs[attribute.name], kinds):
                return f"gets a value of another type for its attribute {attribute.name!r}"
    return node_fault(bound, node.domain, node.opset)


class _Reader:
    def __init__(self, opsets: Mapping[str, int], weights: WeightReader, ir_version: int) -> None:
        self._opsets, self._weights, self._ir_version = opsets, weights, ir_version
        self.arguments: dict[str, Any] = {}

    def graph(self, proto: onnx.GraphProto, outer: Scope, payloads: Sequence[Array | None] = ()) -> Graph:
        if len(outer.maps) > limits.NESTED_GRAPHS + 1:
            raise too_deep()
        payloads = payloads or [None] * len(proto.initializer)
        weights = [self._weights.read(*pair) for pair in zip(proto.initializer, payloads, strict=True)]
        weights += [
            Constant(sparse.values.name, self._weights.read_sparse(sparse)) for sparse in proto.sparse_initializer
        ]
        require_text(*(weight.name for weight in weights))
        if not all(part.name for part in (*proto.input, *proto.output)):
            raise ModelError("an input or output has no name; export the model again")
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
        graph = Graph(nodes, inputs, outputs, prose(proto.name), prose(proto.doc_string), self._opsets.get("", 0))
        graph.initializers = tuple(weight for weight in weights if local[weight.name] is weight)
        graph.extras = leftovers(proto, drop=_GRAPH_FIELDS)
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
        require_text(proto.op_type, proto.domain, proto.overload, *proto.output)
        user, domain = (
            f"{proto.op_type} {proto.name or next(iter(proto.output), '')!r}",
            standard_as_empty(proto.domain),
        )
        if fault := node_fault(proto, domain, self._opsets.get(domain, 0)):
            raise ModelError(f"{user} {fault}; export the model again")
        inputs = [_find(scope, name, user) if name else Variable.empty() for name in proto.input]
        attrs, extras = {}, leftovers(proto, drop=_NODE_FIELDS)
        for attribute in proto.attribute:
            require_text(attribute.name)
            value = self.attribute(attribute, scope)
            if value is not None:
                attrs[attribute.name] = value
            if attribute.doc_string or (isinstance(value, list) and not value):
                extras = extras or onnx.NodeProto()
                extras.attribute.add(name=attribute.name, type=attribute.type, doc_string=prose(attribute.doc_string))
        node = Node(proto.op_type, prose(proto.name), attrs, inputs, outputs, domain, opset=self._opsets.get(domain, 0))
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
            return text_or_bytes(value)
        if isinstance(value, onnx.TensorProto):
            require_text(value.name)
            return self._weights.read(value)
        if isinstance(value, onnx.SparseTensorProto):
            return self._weights.read_sparse(value).proto
        if isinstance(value, onnx.GraphProto):
            return self.graph(value, scope)
        return copied(value) if isinstance(value, Message) else value


def _find(scope: Scope, name: str, user: str) -> Tensor:
    try:
        return scope[name]
    except KeyError:
        raise ModelError(f"{user} reads the tensor {name!r}, which nothing defines; export the model again") from None


def _declare(tensor: Tensor, declared: onnx.ValueInfoProto) -> Tensor:
    require_text(declared.name, *declared_dims(declared.type))
    tensor.declared = copied(declared)
    if isinstance(tensor, Variable):
        tensor.learn(Info(declared_info(declared.type).dtype))
    return tensor


def _model_opsets(proto: onnx.ModelProto) -> dict[str, int]:
    if not proto.opset_import and proto.ir_version >= _OPSETS_FROM_IR:
        # The list follows the graph in the file, so this is also what a download that ended there looks like.
        raise ModelError("it names no opset, so it may be truncated; download or export the model again")
    opsets = _opsets(proto.opset_import) or {"": 1}
    if opsets.get("", 0) > onnx.defs.onnx_opset_version():
        raise UnsupportedError(
            f"the model's opset {opsets['']} is newer than onnx {onnx.__version__} knows; run `pip install -U onnx`"
        )
    return opsets


def _opsets(entries: Sequence[onnx.OperatorSetIdProto]) -> dict[str, int]:
    for entry in entries:
        require_text(entry.domain)
        if not 0 <= entry.version < 2**31:
            raise ModelError(f"the opset {entry.version} cannot exist; export the model again")
    return {standard_as_empty(entry.domain): entry.version for entry in entries}
