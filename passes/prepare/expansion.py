"""Runs the operators that ONNX defines as functions, and that have no definition here, through their bodies."""

from __future__ import annotations

from typing import Any

import onnx

from onnx_opt.passes.simplify.inlining import splice
from onnx_opt.rewriter import Constant, Graph, Model, Node, Pass, Rewriter, Tensor
from onnx_opt.rewriter.io.attributes import attribute_types, schema_of, to_attribute
from onnx_opt.rewriter.io.declarations import plain_dim
from onnx_opt.rewriter.io.reader import instantiate
from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ops import definition


class ExpandFunctionOperators(Pass):
    """For a Session's private copy only: a body may be written for another opset than the model."""

    name = "expand-function-operators"
    description = "Replace an operator that has no definition by the body that its schema gives."

    def run(self, rw: Rewriter) -> None:
        for node in rw.nodes():
            operator = definition(node)
            if operator is None or operator.unknown_attributes(node):
                expand(rw, node)


def expand(rw: Rewriter, node: Node) -> bool:
    """Replace the node by its schema's body, if there is one."""
    schema = schema_of(node.domain, node.op, node.opset)
    if schema is None or not node.attrs.keys() <= schema.attributes.keys():
        return False
    if function := _body(schema, node, rw.model):
        _complete(function, schema)
        splice(rw, node, *instantiate(function, node, rw.model.opsets))
    return function is not None


def _body(schema: Any, node: Node, model: Model) -> onnx.FunctionProto | None:
    if schema.has_function:
        encoded = schema.get_function_with_opset_version(_closest(schema.function_opset_versions, node.opset))
    elif schema.has_context_dependent_function and (call := _call(node, model)):
        version = _closest(schema.context_dependent_function_opset_versions, node.opset)
        types = [_type(tensor).SerializeToString() for tensor in node.inputs]
        try:
            encoded = schema.get_context_dependent_function_with_opset_version(version, call.SerializeToString(), types)
        except (RuntimeError, ValueError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
            return None
    else:
        return None
    function = onnx.FunctionProto.FromString(encoded)
    return function if function.node else None


def _complete(function: onnx.FunctionProto, schema: onnx.defs.OpSchema) -> None:
    """A body leaves its attributes' defaults to the schema, and lists outputs that the call did not ask for."""
    for name, attribute in schema.attributes.items():
        if attribute.default_value.type:
            function.attribute_proto.append(attribute.default_value)
            function.attribute_proto[-1].name = name
    types: dict[str, Any] = attribute_types(schema.domain, schema.name, schema.since_version)
    for reference in (each for node in function.node for each in node.attribute):
        if reference.ref_attr_name in schema.attributes:  # some bodies leave out the type
            reference.type = types[reference.ref_attr_name]
    defined = {name for node in function.node for name in node.output}
    function.output[:] = [name if name in defined else function.output[0] for name in function.output]


def _closest(versions: list[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))


def _call(node: Node, model: Model) -> onnx.NodeProto | None:
    """The node as a body's builder reads it. None if a subgraph captures a value, which a body cannot see."""
    call = onnx.NodeProto(op_type=node.op, domain=node.domain)
    call.input.extend(tensor.name for tensor in node.inputs)
    call.output.extend(tensor.name for tensor in node.outputs)
    for name, value in node.attrs.items():
        if isinstance(value, Graph):
            if not all(isinstance(tensor, Constant) for tensor in value.captures()):
                return None
            value = Model(value.copy(), dict(model.opsets), onnx.IR_VERSION).to_proto().graph
        call.attribute.append(to_attribute(node, name, value))
    return call


def _type(tensor: Tensor) -> onnx.TypeProto:
    if tensor.dtype is None:
        return onnx.TypeProto()
    shape = None if tensor.shape is None else [plain_dim(dim) for dim in tensor.shape]
    return onnx.helper.make_tensor_type_proto(dtypes.to_onnx(tensor.dtype), shape)


expand_function_operators = ExpandFunctionOperators()
