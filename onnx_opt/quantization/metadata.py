"""The stack traces and module paths that exporters leave on nodes and tensors. The model's own metadata stays."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from onnx_opt.rewriter import Model

_FIELDS = ("doc_string", "metadata_props")


def metadata_bytes(model: Model) -> int:
    messages = [getattr(owner, name) for owner, name in _holders(model)]
    return sum(len(each.doc_string) + sum(entry.ByteSize() for entry in each.metadata_props) for each in messages)


def strip_metadata(model: Model) -> None:
    for owner, name in _holders(model):
        shared = getattr(owner, name)  # with the model's copies
        own = type(shared)()
        own.CopyFrom(shared)
        for field in _FIELDS:
            own.ClearField(field)
        setattr(owner, name, own)


def _holders(model: Model) -> Iterator[tuple[Any, str]]:
    """Each object and attribute that holds a message with such fields. Inputs and outputs keep their descriptions."""
    graph = model.graph
    tensors = {tensor for node in graph.walk() for tensor in (*node.inputs, *node.outputs)}
    for owner in (graph, *graph.subgraphs(recursive=True), *graph.walk(), *(tensors - {*graph.inputs, *graph.outputs})):
        for name in ("extras", "declared"):
            if vars(owner).get(name) is not None:
                yield owner, name
