"""What every node must satisfy, checked when a model is loaded and saved.

Shapes are left out, and operators or attributes without a schema pass: runtimes accept more than onnx's checker does.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import NamedTuple

import onnx
from onnx import AttributeProto

from onnx_opt.rewriter.errors import ModelError
from onnx_opt.rewriter.io.attributes import attribute_types, schema_of


class _Signature(NamedTuple):
    inputs: range
    outputs: range
    required_inputs: tuple[int, ...]
    variadic: bool
    """Whether it takes any number of like inputs, none of which may be omitted."""
    required_attributes: frozenset[str]
    attribute_types: Mapping[str, int]


def node_fault(node: onnx.NodeProto, domain: str, opset: int) -> str | None:
    """How the node breaks its operator's schema, if it does."""
    if not node.op_type:
        return "has no operator"
    given = {attribute.name for attribute in node.attribute}
    if len(given) < len(node.attribute):
        return "has an attribute twice"
    if (signature := _signature(domain, node.op_type, opset)) is None:
        return None
    inputs = node.input
    for side, count, allowed in (("in", len(inputs), signature.inputs), ("out", len(node.output), signature.outputs)):
        if count not in allowed:
            bound = f"at least {allowed.start}" if count < allowed.start else f"at most {allowed[-1]}"
            return f"has {count} {side}puts, but takes {bound} in opset {opset}"
    for index in signature.required_inputs:
        if not inputs[index]:
            return f"lacks its input {index}"
    for attribute in node.attribute:
        if (wanted := signature.attribute_types.get(attribute.name, attribute.type)) != attribute.type:
            return (
                f"has an attribute {attribute.name!r} that is not of type {AttributeProto.AttributeType.Name(wanted)}"
            )
    if node.op_type == "Constant" and (len(given) != 1 or not given <= signature.attribute_types.keys()):
        return "does not have exactly one value"
    if signature.variadic and not all(inputs):
        return "has an empty input"
    if missing := signature.required_attributes - given:
        return f"lacks the attribute {min(missing)!r}"
    return None


def check_interface(graph: onnx.GraphProto) -> None:
    """No runtime loads a model that has an input without a type."""
    for declared in graph.input:
        if declared.type.WhichOneof("value") is None:
            raise ModelError(f"the input {declared.name!r} has no type; set its dtype")


@functools.cache
def _signature(domain: str, op: str, opset: int) -> _Signature | None:
    if (schema := schema_of(domain, op, opset)) is None or schema.deprecated:
        return None
    options = onnx.defs.OpSchema.FormalParameterOption
    return _Signature(
        range(schema.min_input, schema.max_input + 1),
        range(schema.min_output, schema.max_output + 1),
        tuple(index for index, formal in enumerate(schema.inputs) if formal.option == options.Single),
        [formal.option for formal in schema.inputs] == [options.Variadic],
        frozenset(name for name, attribute in schema.attributes.items() if attribute.required),
        attribute_types(domain, op, opset),
    )
