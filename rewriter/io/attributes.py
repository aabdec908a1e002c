"""Attributes: what schemas say of them, and their encoding."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto

from onnx_opt.rewriter.io.weights import describe
from onnx_opt.rewriter.ir.node import Node
from onnx_opt.rewriter.ir.tensors import Constant


@functools.cache
def schema_of(domain: str, op: str, opset: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op, opset, domain)
    except onnx.defs.SchemaError:
        return None


def same_meaning(domain: str, op: str, opset: int, other: int) -> bool:
    """Whether an operator has one definition in both opsets."""
    first, second = schema_of(domain, op, opset), schema_of(domain, op, other)
    return (first and first.since_version) == (second and second.since_version)


@functools.cache
def attribute_types(domain: str, op: str, opset: int) -> dict[str, int]:
    schema: Any = schema_of(domain, op, opset)
    return {name: attribute.type.value for name, attribute in schema.attributes.items()} if schema else {}


@functools.cache
def default_attribute(domain: str, op: str, opset: int, name: str) -> Any:
    schema = schema_of(domain, op, opset)
    if schema is None or name not in schema.attributes or not schema.attributes[name].default_value.type:
        return None
    value = onnx.helper.get_attribute_value(schema.attributes[name].default_value)
    return value.decode() if isinstance(value, bytes) else value


def to_attribute(node: Node, name: str, value: Any) -> AttributeProto:
    """Encode a value whose graphs are already protos. The type comes from the file, the schema or the value."""
    stored = next((stub for stub in node.extras.attribute if stub.name == name), None) if node.extras else None
    kind: Any = stored.type if stored else attribute_types(node.domain, node.op, node.opset).get(name)
    value = [_plain(item) for item in value] if isinstance(value, list | tuple) else _plain(value)
    if kind == AttributeProto.FLOAT and isinstance(value, int):
        value = float(value)
    elif not (isinstance(value, list) and (not value or kind == AttributeProto.FLOATS)):
        kind = None
    return onnx.helper.make_attribute(name, value, stored.doc_string if stored else None, kind)


def to_tensor(constant: Constant) -> onnx.TensorProto:
    proto = onnx.TensorProto(name=constant.name or None)
    if (payload := describe(constant, proto)) is not None:
        proto.raw_data = payload.tobytes()
    return proto


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    return to_tensor(value) if isinstance(value, Constant) else value
