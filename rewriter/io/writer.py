"""The graph in memory to protos."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import onnx

from onnx_opt.rewriter.errors import ModelError
from onnx_opt.rewriter.io.attributes import same_meaning, to_attribute
from onnx_opt.rewriter.io.declarations import declaration
from onnx_opt.rewriter.io.naming import Namespace, place_constants
from onnx_opt.rewriter.io.reader import OVERRIDABLE_FROM_IR
from onnx_opt.rewriter.io.structure import node_fault
from onnx_opt.rewriter.io.weights import Sparse, describe
from onnx_opt.rewriter.ir.adopt import adopt
from onnx_opt.rewriter.ir.dtypes import Array
from onnx_opt.rewriter.ir.graph import Graph
from onnx_opt.rewriter.ir.model import ModelData
from onnx_opt.rewriter.ir.node import Node
from onnx_opt.rewriter.ir.tensors import Constant, Tensor, Variable


@dataclass
class Skeleton:
    """A model's proto, with the bytes of its initializers held apart."""

    proto: onnx.ModelProto
    payloads: list[Array | None] = field(default_factory=list)
    """One entry for each initializer of the main graph."""
    nested: list[tuple[onnx.TensorProto, Array]] = field(default_factory=list)
    """The initializers of subgraphs, and tensor attributes."""

    def weights(self) -> list[tuple[onnx.TensorProto, Array]]:
        main = zip(self.proto.graph.initializer, self.payloads, strict=True)
        return [(tensor, payload) for tensor, payload in main if payload is not None] + self.nested

    def take_weights(self, smallest: int) -> list[tuple[onnx.TensorProto, Array]]:
        """Give up the weights of at least this many bytes."""
        taken = [(tensor, data) for tensor, data in self.weights() if data.nbytes >= smallest]
        self.payloads = [None if data is None or data.nbytes >= smallest else data for data in self.payloads]
        self.nested = [(tensor, data) for tensor, data in self.nested if data.nbytes < smallest]
        return taken

    def join_nested(self) -> None:
        """Put back all weights but the main graph's initializers."""
        for tensor, payload in self.nested:
            tensor.raw_data = payload.tobytes()
        self.nested = []

    def join(self) -> onnx.ModelProto:
        for tensor, payload in self.take_weights(0):
            tensor.raw_data = payload.tobytes()
        return self.proto


def to_proto(model: ModelData) -> onnx.ModelProto:
    return to_skeleton(model).join()


def to_skeleton(model: ModelData) -> Skeleton:
    adopt(model)
    return _Writer(model).skeleton


class _Writer:
    def __init__(self, model: ModelData) -> None:
        self._model = model
        self._placed = place_constants(model.graph.toposort())
        proto = onnx.ModelProto()
        proto.CopyFrom(model.extras)
        self.skeleton = Skeleton(proto)
        # Before IR version 4, every weight is also listed as an input.
        listed = all(set(constants) <= set(graph.inputs) for graph, constants in self._placed.items())
        proto.ir_version = model.ir_version if listed else max(model.ir_version, OVERRIDABLE_FROM_IR)
        proto.opset_import.extend(onnx.helper.make_opsetid(*entry) for entry in model.opsets.items())
        proto.functions.extend(model.functions.values())
        self._graph(model.graph, proto.graph, None)

    def _graph(self, graph: Graph, proto: onnx.GraphProto, outer: Namespace | None) -> None:
        if graph.extras:
            proto.MergeFrom(graph.extras)
        proto.name = graph.name
        if graph.doc_string:
            proto.doc_string = graph.doc_string
        constants = self._placed.get(graph, [])
        names = self._name_tensors(graph, constants, outer)
        for tensor in graph.inputs:
            if isinstance(tensor, Variable) or self.skeleton.proto.ir_version < OVERRIDABLE_FROM_IR:
                _declare(proto.input, tensor, names[tensor])
            if isinstance(tensor, Variable) and tensor.default:
                self._weight(tensor.default, names[tensor], proto, outer is None)
        for constant in constants:
            self._weight(constant, names[constant], proto, outer is None)
        node_names = Namespace()
        for node in graph.nodes:
            self._node(node, proto.node.add(), names, node_names)
            for tensor in node.outputs:
                if tensor.declared and not tensor.is_output:
                    _declare(proto.value_info, tensor, names[tensor])
        for tensor in graph.outputs:
            name = names[tensor]
            if tensor not in names:  # a subgraph cannot return an outer tensor as it is
                name = names.fresh(name)
                proto.node.add(op_type="Identity", input=[names[tensor]], output=[name])
            _declare(proto.output, tensor, name)

    @staticmethod
    def _name_tensors(graph: Graph, constants: list[Constant], outer: Namespace | None) -> Namespace:
        produced = [tensor for node in graph.nodes for tensor in node.outputs if tensor.name]
        returned = [tensor for tensor in (*produced, *constants) if tensor.is_output]
        names, shadowing = Namespace(outer), []
        if outer is not None:
            captured = {outer[tensor] for tensor in graph.captures() if outer.defines(tensor)}
            shadowing = [tensor for tensor in (*graph.inputs, *graph.initializers) if tensor.name not in captured]
        names.define([*graph.inputs, *returned, *constants, *produced], shadowing)
        if outer is None and (twice := [t.name for t in (*graph.inputs, *returned) if names[t] != t.name]):
            raise ModelError(f"two of the model's inputs and outputs are named {twice[0]!r}; rename one")
        return names

    def _weight(self, constant: Constant, name: str, graph: onnx.GraphProto, is_main: bool) -> None:
        if isinstance(constant.stored, Sparse):
            graph.sparse_initializer.append(constant.stored.proto)
            graph.sparse_initializer[-1].values.name = name
            return
        proto = graph.initializer.add(name=name)
        payload = describe(constant, proto)
        if is_main:
            self.skeleton.payloads.append(payload)
        elif payload is not None:
            self.skeleton.nested.append((proto, payload))

    def _node(self, node: Node, proto: onnx.NodeProto, names: Namespace, node_names: Namespace) -> None:
        opset = self._model.opsets[node.domain]
        if node.opset != opset and not same_meaning(node.domain, node.op, node.opset, opset):
            raise ModelError(f"{node.label} is written for opset {node.opset}, not {opset}; convert the model first")
        if node.extras:
            proto.MergeFrom(node.extras)
            proto.ClearField("attribute")
        proto.op_type = node.op
        if node.name:
            proto.name = node_names.fresh(node.name)
        if node.domain:
            proto.domain = node.domain
        proto.input.extend(names[tensor] for tensor in node.inputs)
        proto.output.extend(names[tensor] for tensor in node.outputs)
        for name, value in node.attrs.items():
            if isinstance(value, Graph):
                self._graph(value, self._filled_later(node, name, onnx.GraphProto(), proto).g, names)
            elif isinstance(value, list) and value and isinstance(value[0], Graph):
                attribute = self._filled_later(node, name, [onnx.GraphProto() for _ in value], proto)
                for graph, target in zip(value, attribute.graphs, strict=True):
                    self._graph(graph, target, names)
            elif isinstance(value, Constant):
                tensor = self._filled_later(node, name, onnx.TensorProto(name=value.name or None), proto).t
                if (payload := describe(value, tensor)) is not None:
                    self.skeleton.nested.append((tensor, payload))
            else:
                proto.attribute.append(to_attribute(node, name, value))
        if fault := node_fault(proto, node.domain, opset):
            raise ModelError(f"{node.label} {fault}; correct the pass that made it")

    @staticmethod
    def _filled_later(node: Node, name: str, empty: Any, proto: onnx.NodeProto) -> onnx.AttributeProto:
        """Added empty and filled in place, so that the skeleton's references to weights stay live."""
        proto.attribute.append(to_attribute(node, name, empty))
        return proto.attribute[-1]


def _declare(entries: Any, tensor: Tensor, name: str) -> None:
    entries.append(declaration(tensor))
    entries[-1].name = name
