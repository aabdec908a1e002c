"""How values cross the borders of subgraphs."""

from __future__ import annotations

import weakref
from collections.abc import Iterator

from onnx_opt.rewriter import Graph, Node, Tensor

_OWNERS: weakref.WeakKeyDictionary[Graph, weakref.ref[Node]] = weakref.WeakKeyDictionary()


def crossings(node: Node) -> Iterator[tuple[Tensor, Tensor]]:
    """Each source and target between which an If, Loop or Scan hands elements on unchanged."""
    if node.is_op("If"):
        for branch in node.subgraphs():
            yield from zip(branch.outputs, node.outputs, strict=False)
    elif node.is_op("Loop"):
        body: Graph = node.attrs["body"]
        yield from zip(node.inputs[2:], body.inputs[2:], strict=False)
        yield from zip(node.inputs[2:], node.outputs, strict=False)
        yield from zip(body.outputs[1:], body.inputs[2:], strict=False)
        yield from zip(body.outputs[1:], node.outputs, strict=False)
    elif node.is_op("Scan"):
        body = node.attrs["body"]
        states = len(body.inputs) - node.attrs["num_scan_inputs"]
        yield from zip(node.inputs[-len(body.inputs) :], body.inputs, strict=False)
        yield from zip(body.outputs[:states], body.inputs, strict=False)
        yield from zip(body.outputs, node.outputs, strict=False)


def owner_of(subgraph: Graph, main: Graph) -> Node | None:
    """The node that holds a subgraph. Owners are remembered, so asking for each subgraph costs one walk in all."""
    known = _OWNERS.get(subgraph)
    owner = known() if known else None
    if owner is not None and owner.graph is not None:
        return owner
    _OWNERS.pop(subgraph, None)
    _OWNERS.update({inner: weakref.ref(node) for node in main.walk() for inner in node.subgraphs()})
    return _OWNERS[subgraph]() if subgraph in _OWNERS else None
