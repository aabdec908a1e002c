"""Patterns that read as expressions: `Op("Add", Op("MatMul", "x", Const("w")), "bias")`.

A string captures any tensor. A name that appears twice must be the same tensor both times.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from types import EllipsisType
from typing import Any, TypeAlias

import numpy as np

from onnx_opt.rewriter.io.attributes import default_attribute
from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.node import Node
from onnx_opt.rewriter.ir.tensors import Constant, Tensor

Captures: TypeAlias = Mapping[str, Any]
MATCHED_NODES = "matched nodes"  # not an identifier, so no rule's capture can clash with it

COMMUTATIVE = frozenset({"Add", "Mul", "And", "Or", "Xor", "Equal", "Sum", "BitwiseAnd", "BitwiseOr", "BitwiseXor"})


class Pattern:
    def match(self, tensor: Tensor | None, captures: Captures) -> Iterator[Captures]:
        """Yield `captures`, extended, for each way in which the tensor matches. None is an omitted input."""
        raise NotImplementedError


class _Any(Pattern):
    def __init__(self, name: str) -> None:
        self.name = name

    def match(self, tensor: Tensor | None, captures: Captures) -> Iterator[Captures]:
        if tensor is not None:
            yield from _bind(captures, self.name, tensor)


class Const(Pattern):
    """A constant. With `value`, it must have one element, equal to that within its type's rounding."""

    def __init__(self, name: str = "", *, value: float | None = None) -> None:
        self.name = name
        self.value = value

    def match(self, tensor: Tensor | None, captures: Captures) -> Iterator[Captures]:
        if isinstance(tensor, Constant) and (self.value is None or _holds(tensor, self.value)):
            yield from _bind(captures, self.name, tensor)


class Maybe(Pattern):
    """An input that may be omitted. The rule's parameters for its captures then need defaults."""

    def __init__(self, pattern: Pattern | str) -> None:
        self.pattern = _pattern(pattern)

    def match(self, tensor: Tensor | None, captures: Captures) -> Iterator[Captures]:
        yield from (captures,) if tensor is None else self.pattern.match(tensor, captures)


class OneOf(Pattern):
    """Any of several patterns, tried in order."""

    def __init__(self, *patterns: Pattern | str) -> None:
        self.patterns = [_pattern(pattern) for pattern in patterns]

    def match(self, tensor: Tensor | None, captures: Captures) -> Iterator[Captures]:
        for pattern in self.patterns:
            yield from pattern.match(tensor, captures)


class Op(Pattern):
    """The first output of a node.

    `op` is one operator or several. Inputs must all be listed, unless the last is `...`; the two of a
    commutative operator match in either order. `name` captures the node. `attrs` are compared with
    defaults filled in. With `single_use`, nothing else reads the node's outputs.
    """

    def __init__(
        self,
        op: str | Sequence[str],
        *inputs: Pattern | str | EllipsisType,
        name: str = "",
        domain: str = "",
        attrs: Mapping[str, Any] | None = None,
        single_use: bool = False,
    ) -> None:
        self.ops = (op,) if isinstance(op, str) else tuple(op)
        self.inputs = [_pattern(item) for item in inputs if not isinstance(item, EllipsisType)]
        self.open_ended = bool(inputs) and inputs[-1] is ...
        self.name = name
        self.domain = domain
        self.attrs = attrs or {}
        self.single_use = single_use

    def match(self, tensor: Tensor | None, captures: Captures) -> Iterator[Captures]:
        node = tensor.producer if tensor else None
        if node is None or node.op not in self.ops or node.outputs[0] is not tensor:
            return
        if not self.single_use or (_has_one_user(node.outputs[0]) and not any(t.is_used for t in node.outputs[1:])):
            yield from self.match_node(node, captures)

    def match_node(self, node: Node, captures: Captures) -> Iterator[Captures]:
        if node.op not in self.ops or node.domain != self.domain:
            return
        if not self.open_ended and any(tensor.name for tensor in node.inputs[len(self.inputs) :]):
            return
        if any(attribute(node, name) != value for name, value in self.attrs.items()):
            return
        tensors = [node.input(index) for index in range(len(self.inputs))]
        swappable = len(tensors) == 2 and node.op in COMMUTATIVE and not node.domain and tensors[0] is not tensors[1]
        seen = {**captures, MATCHED_NODES: (*captures.get(MATCHED_NODES, ()), node)}
        for named in _bind(seen, self.name, node):
            yield from _match_all(self.inputs, tensors, named)
            if swappable:
                yield from _match_all(self.inputs, tensors[::-1], named)


def attribute(node: Node, name: str) -> Any:
    """The node's attribute, or the default that its schema gives, or None."""
    return node.attrs[name] if name in node.attrs else default_attribute(node.domain, node.op, node.opset, name)


def roots(pattern: Pattern) -> list[Op]:
    """The alternatives for the node at which a rule matches."""
    if isinstance(pattern, OneOf):
        return [root for alternative in pattern.patterns for root in roots(alternative)]
    if not isinstance(pattern, Op):
        raise TypeError("a rule's pattern must be an Op, or OneOf several")
    return [pattern]


def _pattern(item: Pattern | str) -> Pattern:
    return _Any(item) if isinstance(item, str) else item


def _has_one_user(tensor: Tensor) -> bool:
    """A user in a subgraph does not count: it may run many times."""
    user = tensor.outputs[0]
    return not tensor.is_output and user.graph is tensor.inputs[0].graph and all(u is user for u in tensor.outputs)


def _bind(captures: Captures, name: str, value: object) -> Iterator[Captures]:
    if not name or captures.get(name) is value:
        yield captures
    elif name not in captures:
        yield {**captures, name: value}


def _match_all(patterns: Sequence[Pattern], tensors: Sequence[Tensor | None], captures: Captures) -> Iterator[Captures]:
    if not patterns:
        yield captures
        return
    for extended in patterns[0].match(tensors[0], captures):
        yield from _match_all(patterns[1:], tensors[1:], extended)


def _holds(constant: Constant, value: float) -> bool:
    if constant.size != 1 or constant.dtype == dtypes.STRING:
        return False
    wanted = np.array(value).astype(constant.dtype).item() if dtypes.is_float(constant.dtype) else value
    return bool(constant.values.item() == wanted)
