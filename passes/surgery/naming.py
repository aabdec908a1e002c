"""Edits that change what a model's tensors are called, which of them it returns, and what it says of itself."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from onnx_opt.rewriter import Model, Variable
from onnx_opt.rewriter.errors import InputError, unknown_name
from onnx_opt.rewriter.inference import infer_graph
from onnx_opt.rewriter.io.declarations import redeclare


def rename(model: Model, names: Mapping[str, str]) -> None:
    """All at once, so that two names can be swapped. A tensor inside the graph that has a new name gives way."""
    inputs = [tensor for tensor in model.graph.inputs if isinstance(tensor, Variable)]
    interface = {tensor.name: tensor for tensor in (*inputs, *model.graph.outputs)}
    for old, new in names.items():
        if old not in interface:
            raise unknown_name("input or output", old, interface)
        if not isinstance(new, str) or not new:
            raise InputError(f"{new!r} is no name for {old!r}; give some text")
    for name, count in Counter(names.get(old, old) for old in interface).items():
        if count > 1:
            raise InputError(f"two of the model's inputs and outputs would be named {name!r}; choose another name")
    for old, new in names.items():
        interface[old].name = new


def expose(model: Model, names: Sequence[str]) -> None:
    """Return these tensors of the main graph too, after the present outputs."""
    graph = model.graph
    infer_graph(graph)
    tensors = {tensor.name: tensor for node in graph.nodes for tensor in (*node.reads(), *node.outputs) if tensor.name}
    tensors |= {tensor.name: tensor for tensor in (*graph.inputs, *graph.outputs)}
    for name in names:
        if name not in tensors:
            if any(tensor.name == name for node in graph.walk() for tensor in node.outputs):
                raise InputError(f"{name!r} lies inside a branch or a loop; expose one of that node's outputs instead")
            raise unknown_name("tensor", name, tensors)
        tensor = tensors[name]
        if tensor.dtype is None and tensor.declared is None:
            raise InputError(f"the type of {name!r} cannot be inferred; expose another tensor")
        if tensor not in graph.outputs:
            graph.outputs.append(tensor)
            redeclare(tensor)
    graph.claim()


def set_metadata(model: Model, entries: Mapping[str, str | None]) -> None:
    """None removes an entry."""
    for key, value in entries.items():
        if not (isinstance(key, str) and key and isinstance(value, str | None)):
            raise InputError(f"cannot store {key!r}: {value!r} as metadata; give text for both")
    merged = {entry.key: entry.value for entry in model.extras.metadata_props} | dict(entries)
    model.extras.ClearField("metadata_props")
    for key, value in merged.items():
        if value is not None:
            model.extras.metadata_props.add(key=key, value=value)
