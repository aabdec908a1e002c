"""Feeds from all over the sizes that a caller expects, to warm a Session up with."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from onnx_opt.rewriter import Graph, Variable
from onnx_opt.rewriter.errors import InputError, unknown_name
from onnx_opt.rewriter.io.declarations import plain_dim
from onnx_opt.rewriter.ir.dtypes import Array

Ranges = dict[str, tuple[int, int]]
_MOST_CORNERS = 16
_RANDOM_SAMPLES = 24


class Samples:
    """`example` gives the values to repeat, and the sizes that `ranges` leaves out. Without it, all values are 1."""

    def __init__(self, graph: Graph, ranges: Mapping[str, Any], example: Mapping[str, Any] | None) -> None:
        self._example = dict(example or {})
        self._inputs = [t for t in graph.inputs if isinstance(t, Variable) and not t.default]
        names = dict.fromkeys(size for tensor in self._inputs for size in _declared(tensor) if isinstance(size, str))
        if not isinstance(ranges, Mapping):
            raise InputError('the ranges must be a dict such as {"batch": (1, 32)}')
        for name in ranges:
            if not any(name in (whole, *_addends(whole)) for whole in names):
                raise unknown_name("dimension", name, names)
        self.ranges: Ranges = {name: _range(name, span) for name, span in ranges.items()}
        self._shapes({name: high for name, (_, high) in self.ranges.items()})

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """The largest comes first."""
        ends = [(high, low) for low, high in self.ranges.values()]
        rng = random.Random(0)
        corners = itertools.islice(itertools.product(*ends), _MOST_CORNERS)
        inside = (tuple(rng.randint(low, high) for high, low in ends) for _ in range(_RANDOM_SAMPLES))
        for sizes in dict.fromkeys([*corners, *inside]):
            shapes = self._shapes(dict(zip(self.ranges, sizes, strict=True)))
            yield self._example | {tensor.name: self._filled(tensor, shape) for tensor, shape in shapes.items()}

    def _shapes(self, sizes: Mapping[str, int]) -> dict[Variable, list[int]]:
        """Of the inputs that are not taken from the example as they are."""
        shapes = {}
        for tensor in self._inputs:
            declared = _declared(tensor)
            wanted = [size if isinstance(size, int) else _size(size, sizes) for size in declared]
            given = self._example.get(tensor.name)
            if given is None and (tensor.shape is None or tensor.dtype is None or None in wanted):
                missing = [size for size, known in zip(declared, wanted, strict=True) if known is None]
                remedy = f"give a range for {missing[0]!r}, or " if missing and missing[0] else "give "
                raise InputError(f"the shape of input {tensor.name!r} is not known; {remedy}an example feed")
            if given is None or any(isinstance(size, str) and _size(size, sizes) is not None for size in declared):
                shapes[tensor] = _completed(tensor, wanted, given)
        return shapes

    def _filled(self, tensor: Variable, shape: Sequence[int]) -> Array:
        if tensor.name not in self._example:
            return np.ones(shape, tensor.dtype)
        return np.resize(self._example[tensor.name], shape)


def _declared(tensor: Variable) -> list[int | str | None]:
    return [plain_dim(size) for size in tensor.shape or ()]


def _addends(name: str) -> list[str]:
    """Exporters call a mask's length "past_length + length"."""
    return [part.strip() for part in name.split("+")]


def _size(name: str | None, sizes: Mapping[str, int]) -> int | None:
    if name is None or name in sizes:
        return None if name is None else sizes[name]
    parts = [int(part) if part.isdecimal() else sizes.get(part) for part in _addends(name)]
    return None if None in parts else sum(part or 0 for part in parts)


def _completed(tensor: Variable, wanted: Sequence[int | None], given: Any) -> list[int]:
    if given is not None and (not isinstance(given, np.ndarray) or given.ndim != len(wanted)):
        raise InputError(f"the example of input {tensor.name!r} must be a NumPy array with {len(wanted)} axes")
    shape = getattr(given, "shape", ())
    return [shape[axis] if size is None else size for axis, size in enumerate(wanted)]


def _range(name: str, span: Any) -> tuple[int, int]:
    ends = tuple(span) if isinstance(span, tuple | list) else (span, span)
    if len(ends) != 2 or not all(isinstance(end, int | np.integer) for end in ends) or not 0 <= ends[0] <= ends[1]:
        raise InputError(f"the range of {name!r} is {span!r}; give a size, or the least and the greatest")
    return int(ends[0]), int(ends[1])
