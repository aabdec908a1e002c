"""Nodes: GraphSurgeon's, typed and compared by identity."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import onnx
import onnx_graphsurgeon as gs
from onnx_graphsurgeon.util.misc import SynchronizedList

from onnx_opt.rewriter.ir.tensors import Tensor

if TYPE_CHECKING:
    from onnx_opt.rewriter.ir.graph import Graph


class Node(gs.Node):  # type: ignore[misc]
    """One operator call. Attributes are numbers, strings, lists, `Constant`s and `Graph`s."""

    op: str
    name: str
    domain: str
    """Empty for the standard operators."""
    opset: int
    """The version of `domain` that gives this node its meaning; 0 until a model adopts the node."""
    attrs: dict[str, Any]
    inputs: list[Tensor]
    outputs: list[Tensor]
    graph: Graph | None = None
    """The graph or subgraph that lists this node; None once it is removed."""
    extras: onnx.NodeProto | None = None
    """The fields of the stored node that are not modelled here."""
    stale: bool = True
    """Whether its outputs' shapes must be inferred again."""

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __init__(
        self,
        op: str,
        name: str | None = None,
        attrs: dict[str, Any] | None = None,
        inputs: Iterable[Tensor] | None = None,
        outputs: Iterable[Tensor] | None = None,
        domain: str | None = None,
        *,
        opset: int = 0,
    ) -> None:
        self.__dict__.update(
            op=op,
            name=name or "",
            attrs=attrs or {},
            domain=standard_as_empty(domain),
            opset=opset,
            inputs=SynchronizedList(self, "outputs", ()),
            outputs=SynchronizedList(self, "inputs", list(outputs or ())),
        )
        for tensor in inputs or ():
            list.append(self.inputs, tensor)
            tensor.add_user(self)

    @property
    def overload(self) -> str:
        return self.extras.overload if self.extras else ""

    @property
    def label(self) -> str:
        """How messages refer to this node."""
        name = self.name or next((tensor.name for tensor in self.outputs if tensor.name), "")
        return f"{self.domain + '.' if self.domain else ''}{self.op} {name!r}"

    def is_op(self, *ops: str) -> bool:
        """Whether this is one of these standard operators."""
        return self.op in ops and not self.domain

    def is_among(self, names: frozenset[str]) -> bool:
        """Whether this node, or one in its subgraphs, has one of these names."""
        if not names:
            return False
        return self.name in names or any(node.name in names for graph in self.subgraphs() for node in graph.walk())

    def input(self, index: int) -> Tensor | None:
        """An optional input, or None where it is omitted."""
        return self.inputs[index] if index < len(self.inputs) and self.inputs[index].name else None

    def subgraphs(self, recursive: bool = False) -> Iterator[Graph]:
        for value in self.attrs.values():
            for item in value if isinstance(value, list) and value and isinstance(value[0], gs.Graph) else (value,):
                if isinstance(item, gs.Graph):
                    yield item
                    if recursive:
                        yield from item.subgraphs(recursive=True)

    def reads(self) -> list[Tensor]:
        """Its inputs, then the outer tensors that its subgraphs capture."""
        tensors = [tensor for tensor in self.inputs if tensor.name]
        for graph in self.subgraphs():
            tensors += graph.captures()
        return tensors

    def set_input(self, index: int, tensor: Tensor) -> None:
        self.inputs[index].drop_user(self)
        list.__setitem__(self.inputs, index, tensor)
        tensor.add_user(self)
        self.stale = True

    def detach(self) -> None:
        """Cut every link to this node and to the nodes of its subgraphs."""
        for graph in self.subgraphs():
            for node in graph.nodes:
                node.detach()
        for tensor in self.inputs:
            tensor.drop_user(self)
        list.clear(self.inputs)
        self.outputs.clear()
        self.graph = None


def standard_as_empty(domain: str | None) -> str:
    return "" if domain in (None, "ai.onnx") else str(domain)
