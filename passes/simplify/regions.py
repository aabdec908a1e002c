"""Changes the layout in which a connected group of nodes computes, where that saves nodes at its edges."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from onnx_opt.rewriter import Constant, Node, Pass, Rewriter, Tensor


@dataclass(frozen=True)
class Region:
    nodes: frozenset[Node]
    entries: list[Tensor]
    """The tensors from outside that change layout."""
    exits: dict[Tensor, list[Node]]
    """The tensors that are read outside or returned, with their readers there."""

    def uses_up(self, entry: Tensor) -> bool:
        return not entry.is_output and all(user in self.nodes for user in entry.outputs)

    def edges(self) -> list[Node]:
        """The nodes that write an entry, and then those that read an exit."""
        return [
            *(node for x in self.entries for node in x.inputs),
            *(n for users in self.exits.values() for n in users),
        ]


class Layout(Protocol):
    def enter(self, rw: Rewriter, x: Tensor) -> Tensor: ...

    def compute(self, rw: Rewriter, node: Node, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The node's results in this layout. Its constants are still in the old one."""

    def leave(self, rw: Rewriter, x: Tensor) -> Tensor: ...


class RegionPass(Pass):
    """Finds the regions in one sweep and converts them in another. Other passes then merge the edges away."""

    saved_ops: tuple[str, ...] = ()
    """The operators at the edges that `choose` counts as saved. One between two regions is saved only once."""

    def carried(self, rw: Rewriter, node: Node) -> list[Tensor] | None:
        """The variables among its inputs that share the layout of the node's outputs. None if it cannot change."""
        raise NotImplementedError

    def choose(self, rw: Rewriter, region: Region) -> Layout | None:
        """A layout that saves nodes."""
        raise NotImplementedError

    def run(self, rw: Rewriter) -> None:
        carried = {node: inputs for node in rw.nodes() if (inputs := self.carried(rw, node))}
        plans: dict[Node, tuple[Layout, dict[Tensor, Tensor]]] = {}
        claimed: set[Node] = set()
        for region in _regions(carried):
            edges = [node for node in region.edges() if node.op in self.saved_ops]
            if len(set(edges) - claimed) == len(edges) and (layout := self.choose(rw, region)) is not None:
                claimed.update(edges)
                plans |= dict.fromkeys(region.nodes, (layout, {}))
        positions = {node: [x in carried[node] for x in node.inputs] for node in plans}
        for node in rw.nodes() if plans else ():
            if node in plans:
                _convert(rw, node, positions[node], *plans[node])


def _convert(rw: Rewriter, node: Node, carried: list[bool], layout: Layout, converted: dict[Tensor, Tensor]) -> None:
    for x, changes in zip(node.inputs, carried, strict=True):
        if changes and (x not in converted or not _is_live(converted[x])):
            converted[x] = layout.enter(rw, x)
    inputs = [converted[x] if changes else x for x, changes in zip(node.inputs, carried, strict=True)]
    for old, result in zip(list(node.outputs), layout.compute(rw, node, inputs), strict=False):
        if old.is_used:
            restored = layout.leave(rw, result)
            converted[restored] = converted[old] = result
            rw.replace(old, restored)


def _is_live(tensor: Tensor) -> bool:
    return tensor.producer is not None and tensor.producer.graph is not None


def _regions(carried: dict[Node, list[Tensor]]) -> Iterable[Region]:
    neighbours: dict[Node, list[Node]] = defaultdict(list)
    for node, inputs in carried.items():
        for source in (x.producer for x in inputs if x.info.rank == node.outputs[0].info.rank):
            if source is not None and source in carried and source.graph is node.graph:
                neighbours[node].append(source)
                neighbours[source].append(node)
    seen: set[Node] = set()
    for start in carried:
        if start not in seen:
            seen.add(start)
            nodes = [start]
            for node in nodes:
                fresh = [other for other in dict.fromkeys(neighbours[node]) if other not in seen]
                seen.update(fresh)
                nodes += fresh
            yield _region(nodes, carried)


def _region(nodes: list[Node], carried: dict[Node, list[Tensor]]) -> Region:
    members = frozenset(nodes)
    entries = dict.fromkeys(x for node in nodes for x in carried[node] if x.producer not in members)
    exits = {}
    for result in (tensor for node in nodes for tensor in node.outputs):
        readers = [user for user in result.outputs if user not in members or result not in carried[user]]
        if readers or result.is_output:
            exits[result] = readers
    return Region(members, list(entries), exits)


def variables(node: Node) -> list[Tensor]:
    return [x for x in node.inputs if x.name and not isinstance(x, Constant)]
