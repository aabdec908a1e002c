"""What is known of a tensor without running the model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnx_opt.rewriter.ir.dims import Dim, Shape, Sym, unknown
from onnx_opt.rewriter.ir.dtypes import INT64, STRING, Array, DType

# Elements are tracked only for tensors small enough to describe shapes, axes or scales.
TRACKED_ELEMENTS = 256


class NotKnownError(Exception):
    """Raised inside a shape rule when a fact that it needs is missing."""


@dataclass(frozen=True, slots=True, eq=False)
class Info:
    """Element type, shape and, for small tensors, elements. Each is None where unknown.

    `value` is an ordinary array if every element is known, else an object array of `Dim`.
    The accessors raise NotKnownError, so a shape rule reads as if everything were known.
    """

    dtype: DType | None = None
    shape: Shape | None = None
    value: Array | None = None

    @staticmethod
    def of(array: Array) -> Info:
        tracked = array.size <= TRACKED_ELEMENTS and array.dtype != STRING
        return Info(array.dtype, array.shape, array if tracked else None)

    @staticmethod
    def holding(elements: Sequence[Dim] | Dim | Array, dtype: DType = INT64) -> Info:
        """An integer tensor with these elements, which may be symbolic."""
        value = np.array(elements, object)
        if not any(isinstance(element, Sym) for element in value.flat):
            value = value.astype(dtype)
        return Info(dtype, value.shape, value)

    @staticmethod
    def of_rank(dtype: DType | None, rank: int) -> Info:
        return Info(dtype, tuple(unknown() for _ in range(rank)))

    @property
    def dims(self) -> Shape:
        if self.shape is None:
            raise NotKnownError
        return self.shape

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def is_constant(self) -> bool:
        return self.value is not None and self.value.dtype != object

    @property
    def array(self) -> Array:
        """The elements, all of them plain numbers."""
        if self.value is None or not self.is_constant:
            raise NotKnownError
        return self.value

    @property
    def elements(self) -> list[Dim]:
        """The flattened elements of an integer tensor; those not tracked are new unknowns."""
        if self.value is not None:
            return list(self.value.ravel().tolist())
        if self.rank == 1:
            count = self.dims[0]
        elif self.rank == 0:
            count = 1
        else:
            count = None
        if not isinstance(count, int) or count > TRACKED_ELEMENTS:
            raise NotKnownError
        return [unknown((-np.inf, np.inf)) for _ in range(count)]

    def reshaped(self, shape: Sequence[Dim]) -> Info:
        """The same element type in another shape."""
        return Info(self.dtype, tuple(shape))

    def same(self, other: Info) -> bool:
        if self.dtype is not other.dtype or self.shape != other.shape:
            return False
        if self.value is None or other.value is None:
            return self.value is other.value
        return bool(self.value.tolist() == other.value.tolist())


def ints(argument: Info | Sequence[int]) -> list[int]:
    """Axes or sizes that older opsets give as an attribute and newer ones as an input."""
    return list(argument.array.ravel().tolist() if isinstance(argument, Info) else argument)
