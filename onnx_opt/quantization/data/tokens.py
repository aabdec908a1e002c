"""Makes whole feeds from token ids: masks, positions and empty caches."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from onnx_opt.passes.surgery.interface import required_inputs
from onnx_opt.quantization.data.files import evenly_spread, in_batches
from onnx_opt.rewriter import Model, Variable
from onnx_opt.rewriter.errors import InputError
from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.dtypes import Array

WINDOW = 256
MOST_WINDOWS = 64
_COMPANIONS = ("mask", "position", "token_type", "segment")
_CACHES = ("past", "cache")


class TokenInputs:
    """The inputs of a model that reads token ids, known by their names and types."""

    def __init__(self, ids: Variable, others: list[Variable]) -> None:
        self.ids = ids
        self.others = others
        batch, length = ids.info.dims
        self.batch = batch if isinstance(batch, int) else None
        self.length = length if isinstance(length, int) else None
        self.mask = next((each for each in others if "mask" in each.name.lower() and _rank(each) == 2), None)
        self.caches = [each for each in others if _has(each, _CACHES) and _rank(each) > 2]

    @staticmethod
    def of(model: Model) -> TokenInputs | None:
        required = required_inputs(model)
        found = [t for t in required if dtypes.is_integer(t.dtype) and _rank(t) == 2 and not _has(t, _COMPANIONS)]
        return TokenInputs(found[0], [t for t in required if t is not found[0]]) if len(found) == 1 else None

    def lacks_the_rest(self, feed: Mapping[str, Any]) -> bool:
        """Whether the feed holds the ids, at most their mask, and not everything that the model needs."""
        given = set(feed) - {self.mask and self.mask.name}
        return given == {self.ids.name} and len(feed) <= len(self.others) and np.ndim(feed[self.ids.name]) == 2

    def windows(self, ids: Array, length: int | None = None) -> Iterator[dict[str, Array]]:
        """Feeds from rows of ids, or from one run of them, which is cut into windows."""
        if ids.ndim not in (1, 2) or not ids.size or ids.dtype.kind not in "iu":
            raise InputError(f"token ids must be whole numbers along one or two axes, not {ids.dtype}{list(ids.shape)}")
        if ids.ndim == 1:
            length = self.length or min(length or WINDOW, len(ids))
            if len(ids) < length:
                raise InputError(f"the model takes {length} tokens at a time, and there are {len(ids)}; give more")
            ids = ids[: len(ids) // length * length].reshape(-1, length)
            ids = np.stack(evenly_spread(list(ids), MOST_WINDOWS))
        for rows in in_batches(iter(ids), self.batch or 1, whole=True):
            yield self.feed(np.stack(rows))

    def feed(self, ids: Array, mask: Array | None = None) -> dict[str, Array]:
        """For a first step, with nothing in the cache."""
        mask = np.ones_like(ids) if mask is None else mask
        made = {self.ids: ids} | {tensor: self._made_for(tensor, mask) for tensor in self.others}
        return {tensor.name: np.asarray(value).astype(tensor.dtype) for tensor, value in made.items()}

    def _made_for(self, tensor: Variable, mask: Array) -> Array:
        name, shape = tensor.name.lower(), tensor.shape or ()
        if tensor is self.mask:
            return np.pad(mask, [(0, 0), (self._masked_slots(mask), 0)])
        if "position" in name and len(shape) in (1, 2):
            positions = np.maximum(np.cumsum(mask, 1) - 1, 0)
            return np.asarray(positions if len(shape) == 2 else positions[0])
        if _has(tensor, ("token_type", "segment")) and len(shape) == 2:
            return np.zeros_like(mask)
        if "use_cache" in name:
            return np.zeros([1] * len(shape))
        if tensor in self.caches and sum(not isinstance(size, int) for size in shape[1:]) <= 1:
            return np.zeros(
                [size if isinstance(size, int) else 0 if axis else len(mask) for axis, size in enumerate(shape)]
            )
        raise InputError(f"the input {tensor.name!r} cannot be made from token ids; pass feeds that hold every input")

    def _masked_slots(self, mask: Array) -> int:
        """A cache of a fixed size is full of zeros, which the mask must hide."""
        assert self.mask is not None
        total = self.mask.info.dims[1]
        if isinstance(total, int):
            return max(total - mask.shape[1], 0)
        slots = self.caches[0].info.dims[-2] if self.caches else 0
        fixed = self.caches and all(isinstance(size, int) for size in self.caches[0].info.dims[1:])
        return slots if fixed and isinstance(slots, int) else 0


def _rank(tensor: Variable) -> int:
    return len(tensor.shape or ())


def _has(tensor: Variable, words: tuple[str, ...]) -> bool:
    return any(word in tensor.name.lower() for word in words)
