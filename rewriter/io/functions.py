"""Checks that a model's local functions can be inlined within the limits."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import onnx

from onnx_opt.rewriter.errors import ModelError
from onnx_opt.rewriter.io import limits
from onnx_opt.rewriter.ir.node import standard_as_empty

FunctionKey = tuple[str, str, str]


class _Extent(NamedTuple):
    """What a list of nodes becomes when every call in it is inlined."""

    nodes: int = 0
    calls: int = 0
    graphs: int = 0

    def beside(self, other: _Extent) -> _Extent:
        return _Extent(self.nodes + other.nodes, max(self.calls, other.calls), max(self.graphs, other.graphs))


def check_calls(graph: onnx.GraphProto, functions: Mapping[FunctionKey, onnx.FunctionProto]) -> None:
    """Refuse recursion, and calls that nest too deep or expand too far."""
    extents: dict[FunctionKey, _Extent] = {}

    def of_call(key: FunctionKey, callers: tuple[FunctionKey, ...], depth: int) -> _Extent:
        if key in callers:
            raise ModelError(f"the function {key[1]!r} is recursive, which ONNX forbids; export the model again")
        if key not in extents:
            extents[key] = of_nodes(functions[key].node, (*callers, key), depth)
        return extents[key]._replace(calls=extents[key].calls + 1)

    def of_nodes(nodes: Iterable[onnx.NodeProto], callers: tuple[FunctionKey, ...], depth: int) -> _Extent:
        _require_within_limits(_Extent(0, len(callers), depth))
        total = _Extent()
        for node in nodes:
            key = standard_as_empty(node.domain), node.op_type, node.overload
            total = total.beside(of_call(key, callers, depth) if key in functions else _Extent(bool(callers)))
            for attribute in node.attribute:
                for subgraph in (attribute.g,) if attribute.HasField("g") else attribute.graphs:
                    inner = of_nodes(subgraph.node, callers, depth + 1)
                    total = total.beside(inner._replace(graphs=inner.graphs + 1))
        return total

    _require_within_limits(of_nodes(graph.node, (), 0))


def too_deep() -> ModelError:
    return ModelError(f"subgraphs or types nest deeper than the limit of {limits.NESTED_GRAPHS}; flatten the model")


def _require_within_limits(extent: _Extent) -> None:
    if extent.graphs > limits.NESTED_GRAPHS:
        raise too_deep()
    if extent.calls > limits.NESTED_CALLS:
        raise ModelError(f"function calls nest deeper than the limit of {limits.NESTED_CALLS}; flatten the model")
    if extent.nodes > limits.INLINED_NODES:
        raise ModelError(f"function calls expand past the limit of {limits.INLINED_NODES:,} nodes; use a Loop instead")
