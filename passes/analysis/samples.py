"""Makes feeds that real models accept: token ids within the vocabulary, padding masks, lengths and cache sizes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnx_opt.rewriter import Graph, Tensor, Variable
from onnx_opt.rewriter.errors import UnsupportedError
from onnx_opt.rewriter.io.declarations import declaration, declared_info
from onnx_opt.rewriter.ir import dims, dtypes
from onnx_opt.rewriter.ir.dtypes import Array
from onnx_opt.rewriter.ir.info import Info

Shapes = dict[Variable, tuple[int, ...]]
Span = tuple[float, float]

_PASS_INDICES_ON = ("Cast", "Expand", "Flatten", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")
# Vocabularies keep their special and their commonest tokens in the first rows, or in the last.
_EDGE_ROWS = (0, 1, 2, 3, 4, 5, 6, 7, -1)


@dataclass(frozen=True)
class Style:
    """How a feed is made. The first free size is `batch`, and the others count up from `start`."""

    batch: int
    start: int
    step: int
    tied: bool = False
    """Sizes are chosen by axis instead of by name, for models that name equal sizes differently or not at all."""
    positive: bool = False
    """Floats are at least a half, and integers that index nothing are 1."""
    spans: tuple[Span, ...] = ((-1, 1),)
    """The float inputs take these in turn."""
    edges: bool = False
    """Half of the indices come from the ends of their table, and masks pad the start of a row instead of its end."""
    smooth: bool = False
    """Floats come in patches, as in an image. Noise would average out to the same features everywhere."""
    counts: int = 2
    """Integers that index nothing are below this."""


STYLES = (
    Style(2, 3, 1),
    Style(5, 6, 1),
    Style(1, 64, 32),
    Style(2, 96, 32),
    Style(2, 8, 0, tied=True, positive=True),
    Style(1, 64, 0, tied=True, positive=True),
    Style(3, 3, 0, tied=True),
    Style(2, 224, 0, tied=True),
    Style(1, 256, 0, tied=True),
    Style(1, 16_000, 0, tied=True),
    Style(1, 8_000, 0, tied=True),
    Style(1, 1, 0, tied=True, positive=True),
)
"""Sizes that differ expose the most faults. The later styles are for models that refuse the earlier ones."""


def sample_shapes(graph: Graph, style: Style) -> Shapes:
    """The shape of each input that has no default. Raises UnsupportedError for an input that cannot be generated."""
    required = [tensor for tensor in graph.inputs if isinstance(tensor, Variable) and not tensor.default]
    return _choose_shapes({tensor: _element_info(tensor) for tensor in required}, style)


def make_sample(shapes: Shapes, style: Style, seed: int) -> dict[str, Any]:
    return _Values(shapes, style, seed).feed()


def _element_info(tensor: Variable) -> Info:
    declared = declaration(tensor).type
    if declared.HasField("optional_type"):
        declared = declared.optional_type.elem_type
    info = declared_info(declared.sequence_type.elem_type if declared.HasField("sequence_type") else declared)
    if info.dtype is None:
        raise UnsupportedError(f"has no feed: none can be generated for the type of input {tensor.name!r}; give one")
    return info


def _is_padding_mask(tensor: Tensor) -> bool:
    return "mask" in tensor.name.lower() and len(tensor.shape or ()) == 2


def _choose_shapes(infos: Mapping[Variable, Info], style: Style) -> Shapes:
    sizes: dict[Hashable, int] = {}

    def size_of(tensor: Variable, axis: int, dim: dims.Dim) -> int:
        if isinstance(dim, int):
            return dim
        if dim not in sizes:
            if style.tied:
                sizes[dim] = style.start if axis else style.batch
            elif axis and _is_padding_mask(tensor) and len(sizes) > 2:
                sizes[dim] = sum(list(sizes.values())[1:3])  # a decoder's mask covers its cache and the new tokens
            else:
                sizes[dim] = style.start + style.step * (len(sizes) - 1) if sizes else style.batch
        return sizes[dim]

    shapes = {
        tensor: tuple(size_of(tensor, axis, dim) for axis, dim in enumerate(infos[tensor].shape or ()))
        for tensor in sorted(infos, key=_is_padding_mask)
    }
    return {tensor: shapes[tensor] for tensor in infos}


class _Values:
    def __init__(self, shapes: Shapes, style: Style, seed: int) -> None:
        self._shapes = shapes
        self._style = style
        self._seed = seed
        self._spans = itertools.cycle(style.spans)
        self._rng = np.random.default_rng(seed)

    def feed(self) -> dict[str, Any]:
        feed: dict[str, Any] = {}
        for tensor in self._shapes:
            info = _element_info(tensor)
            declared = declaration(tensor).type
            is_sequence = any(t.HasField("sequence_type") for t in (declared, declared.optional_type.elem_type))
            arrays = [np.asarray(self._elements(tensor, info)).astype(info.dtype) for _ in range(1 + is_sequence)]
            feed[tensor.name] = arrays if is_sequence else arrays[0]
        return feed

    def _elements(self, tensor: Variable, info: Info) -> Any:
        name, shape, rng = tensor.name.lower(), self._shapes[tensor], self._rng
        if info.dtype == dtypes.STRING:
            return rng.choice(["a", "b", "The cat", "42"], shape)
        if _is_padding_mask(tensor):
            return _padding_mask(shape)[:, ::-1] if self._style.edges else _padding_mask(shape)
        if info.dtype in (dtypes.INT8, dtypes.UINT8):
            return rng.integers(0, 256, shape)
        if not dtypes.is_integer(info.dtype) and info.dtype != dtypes.BOOL:
            return self._floats(self._span(name), shape)
        rows = _table_rows(tensor)
        if "position" in name and shape:
            return np.broadcast_to(np.arange(shape[-1]) % (rows or shape[-1] or 1), shape)
        if "length" in name and len(shape) <= 1:
            return np.full(shape, next((other[1] for other in self._shapes.values() if len(other) > 1), 1))
        if rows:
            return self._indices(rows, shape)
        if self._style.positive:
            return np.ones(shape)
        if info.dtype == dtypes.BOOL and math.prod(shape) == 1:  # a flag, which successive feeds flip
            return np.full(shape, self._seed % 2)
        if self._style.edges and (compared := _compared_values(tensor)):
            return rng.choice(compared, shape)
        return rng.integers(0, 2 if info.dtype == dtypes.BOOL else self._style.counts, shape)

    def _floats(self, span: Span, shape: tuple[int, ...]) -> Any:
        values = self._rng.uniform(*span, shape)
        if not self._style.smooth or len(shape) < 3:
            return values
        patches = values[np.ix_(*(np.arange(size) // _patch(size) for size in shape))]
        return 0.9 * patches + 0.1 * values

    def _span(self, name: str) -> Span:
        if self._style.positive or "scale" in name:
            return 0.5, 1
        return next(self._spans)

    def _indices(self, rows: int, shape: tuple[int, ...]) -> Any:
        anywhere = self._rng.integers(0, rows, shape)
        if not self._style.edges:
            return anywhere
        at_edges = np.resize(self._rng.permutation(_EDGE_ROWS), shape) % rows
        is_even = np.resize([True, False], shape)
        return np.where(is_even, at_edges, anywhere)


def _patch(size: int) -> int:
    return max(size // 8, 1)


def _padding_mask(shape: tuple[int, ...]) -> Array:
    """All ones, but for the last third of the last row."""
    mask = np.ones(shape)
    mask[-1:, shape[1] - shape[1] // 3 :] = 0
    return mask


def _table_rows(indices: Tensor) -> int | None:
    """The size of the smallest table in which these values are looked up."""
    sizes, pending = [], [indices]
    while pending:
        tensor = pending.pop()
        for user in dict.fromkeys(tensor.outputs):
            if user.is_op(*_PASS_INDICES_ON) and user.inputs[0] is tensor:
                pending.append(user.outputs[0])
            elif user.is_op("Gather") and user.inputs[1] is tensor:
                shape, axis = user.inputs[0].shape or (), user.attrs.get("axis", 0)
                sizes += [shape[axis]] if -len(shape) <= axis < len(shape) else []
    return min((size for size in sizes if isinstance(size, int)), default=None)


def _compared_values(tensor: Tensor) -> list[int]:
    """The numbers against which the model tests an integer input, such as a sample rate."""
    others = [other.info for user in tensor.outputs if user.is_op("Equal") for other in user.inputs]
    return [info.array.item() for info in others if info.is_constant and info.array.size == 1]
