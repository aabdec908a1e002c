"""What a comparison did not show."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from onnx_opt.passes.surgery.interface import required_inputs
from onnx_opt.rewriter import Graph, Model
from onnx_opt.rewriter.io.declarations import plain_shape
from onnx_opt.verification.feeds import Case, feed_shapes

_SUBGRAPH_NAMES = {"then_branch": "the then branch", "else_branch": "the else branch"}


def with_traced_subgraphs(model: Model) -> Model:
    """A copy in which the nodes of subgraphs have names of their own, by which an engine tells that they ran."""
    if not any(model.graph.subgraphs()):
        return model
    model = model.copy()
    for index, node in enumerate(model.graph.walk()):
        # ONNX Runtime's profile does not escape names, so none of the model's own may reach it.
        node.name = f"n{index}"
    return model


def idle_subgraphs(graph: Graph, traced: Graph, visited: set[str]) -> Iterator[str]:
    """The branches and bodies that never ran. `traced` is the graph's copy, whose nodes `visited` names."""
    for node, twin in zip(graph.nodes, traced.nodes, strict=True):
        for name, inner in node.attrs.items():
            if not isinstance(inner, Graph):
                continue
            steps = [each for each in twin.attrs[name].nodes if not each.is_op("Constant")]
            if not steps or any(each.name in visited for each in steps):
                yield from idle_subgraphs(inner, twin.attrs[name], visited)
            else:
                yield f"{_SUBGRAPH_NAMES.get(name, 'the body')} of {node.label} never ran"


def idle_outputs(names: Sequence[str], cases: Sequence[Case]) -> Iterator[str]:
    """The outputs that held nothing to compare."""
    for name in names:
        values = [case.expected[name] for case in cases]
        arrays = [value for value in values if isinstance(value, np.ndarray) and value.size]
        if all(map(_is_empty, values)):
            yield f"output {name!r} was always empty"
        elif sum(array.size for array in arrays) > 1 and all((each == arrays[0].flat[0]).all() for each in arrays):
            yield f"output {name!r} was always {arrays[0].flat[0]!s}"


def narrow_dimensions(model: Model, cases: Sequence[Case]) -> Iterator[str]:
    """The free dimensions that had one size only."""
    sizes: dict[str, set[int]] = defaultdict(set)
    for case in cases:
        shapes = feed_shapes(case.feed)
        for tensor in required_inputs(model):
            pairs = zip(plain_shape(tensor) or (), shapes.get(tensor.name, ()), strict=False)
            for axis, (declared, size) in enumerate(pairs):
                if not isinstance(declared, int):
                    label = f"axis {axis} of {tensor.name!r}" if declared == "?" else f"dimension {declared!r}"
                    sizes[label].add(size)
    for label, seen in sizes.items():
        if len(seen) == 1:
            yield f"{label} was only ever {min(seen)}"


def _is_empty(value: object) -> bool:
    return value.size == 0 if isinstance(value, np.ndarray) else not value
