"""Weights with one row for each position, which limit how long a text can be."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from onnx_opt.passes.generate.dependence import Dependence
from onnx_opt.passes.generate.expressions import UnprovenError
from onnx_opt.passes.generate.formulas import Formulas
from onnx_opt.passes.generate.signature import Signature
from onnx_opt.passes.generate.sizes import PAST, atom_of, atoms_in
from onnx_opt.passes.lower.microsoft_attention import CACHE_OPSET
from onnx_opt.passes.simplify import forms
from onnx_opt.rewriter import Graph, Node, Op, Rewriter, Tensor, rule
from onnx_opt.rewriter.ir import dims, dtypes
from onnx_opt.rewriter.ir.dims import Dim, Sym


@rule(Op("Slice", "table", "starts", "ends", ..., name="node"), since=CACHE_OPSET)
def gather_positions(rw: Rewriter, node: Node, table: Tensor, starts: Tensor, ends: Tensor) -> Tensor | None:
    """Take rows up to the text's length by Gather. A Slice would stop at the table's end, which blurs every size."""
    cuts = forms.cuts_of(node) or {}
    if not any(atom_of(PAST) in atoms_in(end) for _, end, _ in cuts.values()):
        return None
    for axis, (start, end, step) in cuts.items():
        is_forward = step == 1 and dims.at_most(0, start) and dims.at_most(start, end)
        if not is_forward or isinstance(end, int) or not isinstance(table.info.dims[axis], int):
            return None
    for entry, axis in enumerate(cuts):
        first, last = (_element(rw, bounds, entry) for bounds in (starts, ends))
        table = rw.op("Gather", table, rw.op("Range", first, last, np.int64(1), opset=CACHE_OPSET), axis=axis)
    return table


def most_positions(graph: Graph, signature: Signature, length: Dim) -> int | None:
    """How many positions the model's tables have rows for; None if it computes all that depends on a position."""
    dependence = Dependence(graph, signature)
    formulas = Formulas(signature, dependence.varying)
    limits = []
    for rows, indices in _lookups(graph):
        if indices in dependence.activations or indices.shape is None or not isinstance(rows, int):
            continue
        try:
            last = formulas.element(indices, tuple(size - 1 for size in indices.shape))
        except UnprovenError:
            continue
        if isinstance(last, Sym) and isinstance(offset := last - (PAST + length - 1), int):
            limits.append(rows - offset)
    return min(limits, default=None)


def _lookups(graph: Graph) -> Iterator[tuple[Dim, Tensor]]:
    for node in graph.nodes:
        if node.is_op("Gather", "GatherElements") and (shape := node.inputs[0].shape):
            yield shape[node.attrs.get("axis", 0)], node.inputs[1]
        elif node.is_op("RotaryEmbedding") and node.input(3) and (shape := node.inputs[1].shape):
            yield shape[0], node.inputs[3]


def _element(rw: Rewriter, vector: Tensor, index: int) -> Tensor:
    return rw.op("Cast", rw.op("Gather", vector, np.int64(index)), to=dtypes.to_onnx(dtypes.INT64))
