"""Nodes that give tensors a symbolic shape. They are written for the opset that has Attention."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from onnx_opt.passes.fuse.matching import MismatchError
from onnx_opt.rewriter import Rewriter, Tensor
from onnx_opt.rewriter.ir import dims
from onnx_opt.rewriter.ir.dims import Dim

OPSET = 23


class Sizes:
    """Reads symbolic sizes at run time from the model's inputs, so that layers share the nodes, or from `sources`."""

    def __init__(self, rw: Rewriter, sources: Iterable[Tensor]) -> None:
        self._rw = rw
        self._axes: dict[Dim, tuple[Tensor, int]] = {}
        for source in (*rw.model.graph.inputs, *sources):
            for axis, size in enumerate(source.shape or ()):
                if not isinstance(size, int):
                    self._axes.setdefault(size, (source, axis))

    def reshape(self, x: Tensor, shape: Sequence[Dim]) -> Tensor:
        if x.shape == tuple(shape):
            return x
        copied = [not isinstance(size, int) and x.info.dims[i : i + 1] == (size,) for i, size in enumerate(shape)]
        target = [0 if is_copied else size for size, is_copied in zip(shape, copied, strict=True)]
        symbolic = [axis for axis, size in enumerate(target) if not isinstance(size, int)]
        unreadable = [axis for axis in symbolic if target[axis] not in self._axes]
        if len(symbolic) == 1 or unreadable:
            target[(unreadable or symbolic)[0]] = -1
        return self._rw.op("Reshape", x, self.vector(target), opset=OPSET)

    def expand(self, x: Tensor, shape: Sequence[Dim]) -> Tensor:
        """Broadcast `x` with a shape."""
        return self._rw.op("Expand", x, self.vector(shape), opset=OPSET)

    def vector(self, shape: Sequence[Dim]) -> Tensor:
        if dims.is_static(shape):
            return self._rw.constant([size for size in shape if isinstance(size, int)])
        return self._rw.op("Concat", *map(self._size, shape), axis=0, opset=OPSET)

    def _size(self, size: Dim) -> Tensor:
        rw = self._rw
        if isinstance(size, int):
            return rw.constant([size])
        if size in self._axes:
            source, axis = self._axes[size]
            return rw.op("Shape", source, start=axis, end=axis + 1, opset=OPSET)
        for known in self._axes:
            if isinstance(parts := dims.exact_quotient(known, size), int):
                return rw.op("Div", self._size(known), [parts], opset=OPSET)
            if isinstance(size - known, int) or size - known in self._axes:
                return rw.op("Add", self._size(known), self._size(size - known), opset=OPSET)
        for first, second in itertools.combinations(self._axes, 2):
            if dims.broadcast(first, second) == size:
                return rw.op("Max", self._size(first), self._size(second), opset=OPSET)
        raise MismatchError(f"no tensor at hand has the size {size}")
