"""Finds the least input sizes at which a model's convolutions have a window that fits.

Exporters write a convolution's output size as Div(n - 1, stride) + 1. Div truncates, so this equals the size that
inference finds only if n cannot be zero.
"""

from __future__ import annotations

from collections.abc import Iterator

from onnx_opt.rewriter import Graph, Pass, Rewriter
from onnx_opt.rewriter.inference import forget, infer_graph
from onnx_opt.rewriter.ir.dims import Atom, Dim, Sym

_CONVOLUTIONS = ("Conv", "ConvInteger", "QLinearConv")
_MOST_ROUNDS = 4


class BoundInputSizes(Pass):
    name = "bound-input-sizes"
    description = "Tell shape inference how small each input size can be before a convolution refuses it."

    def run(self, rw: Rewriter) -> None:
        graph = rw.model.graph
        for _ in range(_MOST_ROUNDS):  # a bound can reveal the size of a later convolution
            known = {
                size.atom: size.atom.bounds[0]
                for tensor in graph.inputs
                for size in tensor.shape or ()
                if isinstance(size, Sym) and size.atom
            }
            least = dict(known)
            for atom, bound in _requirements(graph) if known else ():
                if atom in least:
                    least[atom] = max(least[atom], bound)
            if least == known:
                return
            forget(graph, least_sizes=least)
            rw.changes += 1


def _requirements(graph: Graph) -> Iterator[tuple[Atom, int]]:
    """Subgraphs require nothing, because they may never run."""
    infer_graph(graph)
    for node in graph.nodes:
        if node.is_op(*_CONVOLUTIONS):
            for size in (node.outputs[0].shape or ())[2:]:
                yield from _solve(size, 1)


def _solve(size: Dim, least: int) -> Iterator[tuple[Atom, int]]:
    """What `size >= least` says, if `size` grows with a single atom."""
    terms = dict(size.terms) if isinstance(size, Sym) else {}
    offset = terms.pop((), 0)
    match list(terms.items()):
        case [((atom,), step)] if step > 0:
            bound = -((offset - least) // step)
            yield atom, bound
            if atom.kind == "floordiv" and isinstance(divisor := atom.args[1], int):
                yield from _solve(atom.args[0], bound * divisor)


bound_input_sizes = BoundInputSizes()
