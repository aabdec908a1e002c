"""Makes feeds that real models accept: token ids within the vocabulary, padding masks, lengths and cache sizes."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnx_opt.passes.surgery.interface import required_inputs
from onnx_opt.rewriter import Model, Tensor, Variable
from onnx_opt.rewriter.errors import UnsupportedError
from onnx_opt.rewriter.io.declarations import declaration, declared_info
from onnx_opt.rewriter.ir import dims, dtypes
from onnx_opt.rewriter.ir.dtypes import Array
from onnx_opt.rewriter.ir.info import Info
from onnx_opt.verification.engines import Feed

_MOST_ELEMENTS = 2**28
_MOST_FOR_EXPLORING = 2**24
_PASS_INDICES_ON = ("Cast", "Expand", "Flatten", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")


@dataclass(frozen=True)
class _Style:
    """The first free size is `batch`, and the others count up from `start`."""

    batch: int
    start: int
    step: int
    tied: bool = False
    """Sizes are chosen by axis instead of by name, for models that name equal sizes differently or not at all."""
    positive: bool = False


# Sizes that differ expose the most faults. The later styles are for models that refuse the earlier ones.
_STYLES = (
    _Style(2, 3, 1),
    _Style(5, 6, 1),
    _Style(1, 64, 32),
    _Style(2, 96, 32),
    _Style(2, 8, 0, tied=True, positive=True),
    _Style(1, 64, 0, tied=True, positive=True),
    _Style(3, 3, 0, tied=True),
    _Style(2, 224, 0, tied=True),
    _Style(1, 256, 0, tied=True),
    _Style(1, 16_000, 0, tied=True),
    _Style(1, 8_000, 0, tied=True),
    _Style(1, 1, 0, tied=True, positive=True),
)


def generate_feeds(model: Model, *, batch: int | None = None) -> Iterator[dict[str, Any]]:
    """Seeded feeds of various sizes, or those with this batch. A model may refuse some of them."""
    infos = {tensor: _element_info(tensor) for tensor in required_inputs(model)}
    for seed, style in enumerate(_STYLES):
        shapes = _choose_shapes(infos, style)
        limit = _MOST_ELEMENTS if seed < 2 or all(dims.is_static(t.shape) for t in infos) else _MOST_FOR_EXPLORING
        if batch in (None, style.batch) and all(math.prod(shape) <= limit for shape in shapes.values()):
            yield _Values(shapes, style, seed).feed(infos)


def feed_shapes(feed: Feed) -> dict[str, list[int]]:
    return {name: list(value.shape) for name, value in feed.items() if isinstance(value, np.ndarray)}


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


def _choose_shapes(infos: Mapping[Variable, Info], style: _Style) -> dict[Variable, tuple[int, ...]]:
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

    return {
        tensor: tuple(size_of(tensor, axis, dim) for axis, dim in enumerate(infos[tensor].shape or ()))
        for tensor in sorted(infos, key=_is_padding_mask)
    }


class _Values:
    def __init__(self, shapes: Mapping[Variable, tuple[int, ...]], style: _Style, seed: int) -> None:
        self._shapes, self._positive, self._rng = shapes, style.positive, np.random.default_rng(seed)

    def feed(self, infos: Mapping[Variable, Info]) -> dict[str, Any]:
        feed: dict[str, Any] = {}
        for tensor, info in infos.items():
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
            return _padding_mask(shape)
        if info.dtype in (dtypes.INT8, dtypes.UINT8):
            return rng.integers(0, 256, shape)
        if not dtypes.is_integer(info.dtype) and info.dtype != dtypes.BOOL:
            return rng.uniform(0.5 if self._positive or "scale" in name else -1, 1, shape)
        rows = _table_rows(tensor)
        if "position" in name and shape:
            return np.broadcast_to(np.arange(shape[-1]) % (rows or shape[-1] or 1), shape)
        if "length" in name and len(shape) <= 1:
            return np.full(shape, next((other[1] for other in self._shapes.values() if len(other) > 1), 1))
        return np.ones(shape) if self._positive and not rows else rng.integers(0, rows or 2, shape)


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
