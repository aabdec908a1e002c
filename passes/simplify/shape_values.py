"""Computes each run-time shape once, from the earliest tensors that have its sizes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from onnx_opt.passes.simplify import forms
from onnx_opt.rewriter import Graph, Node, Pass, Rewriter, Tensor
from onnx_opt.rewriter.ir.dims import Dim, Sym
from onnx_opt.rewriter.ir.dtypes import INT64
from onnx_opt.rewriter.passes import OLDEST_OPSET

Key: TypeAlias = "tuple[int, tuple[Dim, ...]]"
"""The rank, 0 or 1, and the elements of an int64 tensor."""

_LONGEST_VECTOR = 16
_READERS = ("Gather", "Slice")


class SimplifyShapeValues(Pass):
    name = "simplify-shape-values"
    description = "Compute each run-time shape once, and by the fewest nodes."

    def run(self, rw: Rewriter) -> None:
        if rw.opset < OLDEST_OPSET:
            return
        scopes: dict[Graph, _Available] = {}
        for node in rw.nodes():
            if rw.graph not in scopes:
                scopes[rw.graph] = _Available(rw)
            available = scopes[rw.graph]
            if node.is_op("Shape"):
                available.add(node.inputs[0])  # it may come from an outer graph
            key = _key(node.outputs[0]) if len(node.outputs) == 1 else None
            if key is None or not _improve(rw, node, key, available):
                for tensor in node.outputs:
                    available.add(tensor)


def _improve(rw: Rewriter, node: Node, key: Key, available: _Available) -> bool:
    if rw.keeps(node) or node.op == "Identity":
        return False
    better = available.build(key)
    if better is None:
        return False
    # Reading the shape of an intermediate result keeps that result from being fused away, so reads move off
    # such a late Shape, and never onto one.
    if any(available.is_late(better, (size,)) for size in key[1] if isinstance(size, Sym)) and _is_read(node):
        return False
    if node.is_op(*_READERS) and available.is_late(node.inputs[0], key[1]):
        worthwhile = True
    else:
        worthwhile = rw.nodes_saved(better) >= (0 if available.is_late(node.outputs[0], key[1]) else 1)
    if worthwhile:
        rw.replace(node.outputs[0], better)
    return worthwhile


def _is_read(node: Node) -> bool:
    return any(user.is_op(*_READERS) for user in node.outputs[0].outputs)


def _key(tensor: Tensor) -> Key | None:
    if tensor.dtype is None or tensor.dtype != INT64:
        return None
    value = tensor.info.value
    if value is None or value.dtype != object or value.ndim > 1 or value.size > _LONGEST_VECTOR:
        return None
    return value.ndim, tuple(value.flat)


class _Available:
    """The sizes and shape values that a graph has computed so far."""

    def __init__(self, rw: Rewriter) -> None:
        self._rw, self._inputs = rw, set(rw.graph.inputs)
        self._values: dict[Key, Tensor] = {}
        self._holders: dict[Dim, Tensor] = {}
        for tensor in rw.graph.inputs:
            self.add(tensor)

    def add(self, tensor: Tensor) -> None:
        for size in tensor.shape or ():
            if isinstance(size, Sym) and self._holder(size) is None:
                self._holders[size] = tensor
        if (key := _key(tensor)) and self._value(key) is None:
            self._values[key] = tensor

    def is_late(self, shape: Tensor, sizes: Sequence[Dim]) -> bool:
        """Whether this is the Shape of an intermediate result, and these sizes can be had without that result."""
        node = shape.producer
        if node is None or not node.is_op("Shape") or node.inputs[0].producer is None:
            return False
        return all(self._holder(size) is not node.inputs[0] for size in sizes if isinstance(size, Sym))

    def build(self, key: Key) -> Tensor | None:
        """A tensor with this value. What it needs and the graph lacks is added."""
        if (known := self._value(key)) is not None:
            return known
        rank, elements = key
        if rank == 0:
            return self._scalar(elements[0])
        holder = self._holder(next(size for size in elements if isinstance(size, Sym)))
        if holder is not None and holder.shape == elements:
            return self._shape(holder)
        parts = []
        while elements:
            part, length = self._leading_part(elements)
            if part is None:
                return None
            parts.append(part)
            elements = elements[length:]
        return forms.concat(self._rw, parts, 0)

    def _value(self, key: Key) -> Tensor | None:
        tensor = self._values.get(key)
        return tensor if tensor is not None and self._is_live(tensor) else None

    def _holder(self, size: Dim) -> Tensor | None:
        """The first tensor that has an axis of this size."""
        tensor = self._holders.get(size)
        return tensor if tensor is not None and self._is_live(tensor) and size in (tensor.shape or ()) else None

    def _is_live(self, tensor: Tensor) -> bool:
        return tensor.is_used or tensor.producer is not None or tensor in self._inputs

    def _scalar(self, size: Dim) -> Tensor | None:
        if (vector := self._value((1, (size,)))) is not None:
            return forms.with_axes(self._rw, "Squeeze", vector, [0])
        if (holder := self._holder(size)) is None:
            return None
        return self._rw.op("Gather", self._shape(holder), np.int64(holder.info.dims.index(size)))

    def _leading_part(self, elements: tuple[Dim, ...]) -> tuple[Tensor | None, int]:
        """A vector that holds as many of the first elements as one can, and their number."""
        rw, first = self._rw, elements[0]
        if literals := next((at for at, size in enumerate(elements) if isinstance(size, Sym)), len(elements)):
            return rw.constant(np.array(elements[:literals], INT64)), literals
        for length in range(len(elements), 1, -1):
            if (known := self._value((1, elements[:length]))) is not None:
                return known, length
        holder = self._holder(first)
        sizes = holder.info.dims if holder else (first,)
        start = sizes.index(first)
        length = next(n for n in range(len(elements), 0, -1) if sizes[start : start + n] == elements[:n])
        # A single size is more often shared than a size with the constants after it.
        while isinstance(elements[length - 1], int) and length < len(elements):
            length -= 1
        if length == 1 and (known := self._value((1, (first,)))) is not None:
            return known, 1
        if holder is None:
            scalar = self._value((0, (first,)))
            return scalar and forms.with_axes(rw, "Unsqueeze", scalar, [0]), 1
        if length == len(sizes):
            return self._shape(holder), length
        if rw.opset >= 15:
            return rw.op("Shape", holder, start=start, end=start + length), length
        return rw.op("Gather", self._shape(holder), list(range(start, start + length))), length

    def _shape(self, tensor: Tensor) -> Tensor:
        known = self._value((1, tensor.info.dims))
        return known if known and known.inputs and tensor in known.inputs[0].inputs else self._rw.op("Shape", tensor)


simplify_shape_values = SimplifyShapeValues()
