"""Decides which graph stores each constant, and gives every tensor a name that is valid in its scope."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from onnx_opt.rewriter.errors import ModelError
from onnx_opt.rewriter.ir.graph import Graph
from onnx_opt.rewriter.ir.tensors import Constant, Tensor


def place_constants(root: Graph) -> dict[Graph, list[Constant]]:
    """Each constant goes to the innermost graph that encloses its declaration and all its uses."""
    homes: dict[Constant, tuple[Graph, ...]] = {}

    def visit(path: tuple[Graph, ...]) -> None:
        graph = path[-1]
        read = (tensor for node in graph.nodes for tensor in node.inputs)
        for tensor in (*graph.initializers, *graph.inputs, *read, *graph.outputs):
            if isinstance(tensor, Constant) and (home := homes.setdefault(tensor, path)) is not path:
                homes[tensor] = tuple(a for a, b in zip(home, path, strict=False) if a is b)
        for subgraph in graph.subgraphs():
            visit((*path, subgraph))

    visit((root,))
    placed = defaultdict(list)
    for constant, path in homes.items():
        placed[path[-1]].append(constant)
    return placed


class Namespace:
    """Names in one graph. Those that the tensors already have are kept wherever they do not clash."""

    def __init__(self, outer: Namespace | None = None) -> None:
        self._outer = outer
        self._names: dict[Tensor, str] = {}
        self._taken: set[str] = set()
        self._suffixes: dict[str, int] = defaultdict(int)

    def define(self, tensors: Iterable[Tensor], may_shadow: Iterable[Tensor] = ()) -> None:
        """Name the graph's own tensors, earlier ones first. Those in `may_shadow` can reuse an outer name."""
        shadowing, clashing = set(may_shadow), []
        for tensor in dict.fromkeys(tensors):
            if not tensor.name or tensor.name in self._taken or (tensor not in shadowing and self._sees(tensor.name)):
                clashing.append(tensor)
            else:
                self._names[tensor] = tensor.name
                self._taken.add(tensor.name)
        for tensor in clashing:
            self._names[tensor] = self.fresh(tensor.name or "constant")

    def fresh(self, stem: str) -> str:
        name = stem
        while self._sees(name):
            self._suffixes[stem] += 1
            name = f"{stem}_{self._suffixes[stem]}"
        self._taken.add(name)
        return name

    def defines(self, tensor: Tensor) -> bool:
        """Whether this graph or an outer one has named the tensor."""
        return tensor in self._names or (self._outer is not None and self._outer.defines(tensor))

    def __contains__(self, tensor: Tensor) -> bool:
        return tensor in self._names

    def __getitem__(self, tensor: Tensor) -> str:
        if tensor in self._names:
            return self._names[tensor]
        if not tensor.name and not isinstance(tensor, Constant):
            return ""
        if self._outer is None:
            raise ModelError(f"nothing in scope defines the tensor {tensor.name!r}; connect it to a node or an input")
        return self._outer[tensor]

    def _sees(self, name: str) -> bool:
        return name in self._taken or (self._outer is not None and self._outer._sees(name))
