"""Whether a difference is within what rounding does to the original itself."""

from __future__ import annotations

import enum
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from onnx_opt.passes.analysis.sensitivity import Sensitivity, Use
from onnx_opt.rewriter import Constant, Model, Node, Tensor
from onnx_opt.rewriter.inference import infer_graph
from onnx_opt.rewriter.io.spill import Spill, release_pages
from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.dtypes import DType
from onnx_opt.verification.difference import Difference
from onnx_opt.verification.engines import Feed

ROUNDINGS = 3
# An error passes as rounding if it is at most this many times what one of the other roundings causes.
_NOISE_FACTOR = 4
_UNUSUAL_NOISE_FACTOR = 16
_LARGEST_NOISE = 0.25
_LARGEST_UNUSUAL_NOISE = 0.02
# Smaller tensors are often scales or bounds that decide shapes.
_FEWEST_ROUNDED = 16
_KEPT_IN_MEMORY = 32 * 2**20


class Explanation(enum.Enum):
    NONE = enum.auto()
    NOISE = enum.auto()
    CHAOS = enum.auto()
    """Rounding alone changes the output so much that a fault would not show."""


def explain(found: Difference, noises: list[Difference], tolerance: float, *, unusual: bool) -> Explanation:
    """Noise in one part of an output excuses nothing in a part of larger scale.

    An unusual feed may take the original far from what it was trained on, where a few roundings tell little of its
    noise. Such a feed accuses only by a wide margin, and vouches only with a small error.
    """
    limit = tolerance if found.rounded else 0
    noise = 0.0
    is_doubtful = False
    for level in range(max(len(found.by_level), 1)):
        noise = max(noise, *(each.at_level(level) for each in noises))
        error = found.at_level(level)
        if error > max(limit, (_UNUSUAL_NOISE_FACTOR if unusual else _NOISE_FACTOR) * noise):
            return Explanation.NONE
        is_doubtful |= error > max(limit, _NOISE_FACTOR * noise)
    is_chaotic = found.at_level(0) > (_LARGEST_UNUSUAL_NOISE if unusual else _LARGEST_NOISE) or math.isinf(noise)
    return Explanation.CHAOS if is_chaotic or is_doubtful else Explanation.NOISE


class Rounding:
    """The model and its feeds with their floats moved by one step of `precision`, up or down at random.

    What becomes a position moves only by a step of float32, since a right conversion keeps it so.
    """

    def __init__(self, model: Model, precision: DType, seed: int) -> None:
        self.model = model.copy()
        self._rng = np.random.default_rng(seed)
        self._precision = precision
        graph = self.model.graph
        infer_graph(graph)
        self._sensitivity = Sensitivity(graph)
        spill = Spill(_KEPT_IN_MEMORY)
        for tensor in dict.fromkeys(t for node in graph.walk() for t in (*node.inputs, *_tensor_attributes(node))):
            if isinstance(tensor, Constant) and isinstance(weight := tensor.stored, np.ndarray):
                tensor.values = spill.hold(self._moved(tensor, weight))
                release_pages(weight)

    def moved_feed(self, feed: Feed) -> Mapping[str, Any]:
        inputs = {tensor.name: tensor for tensor in self.model.graph.inputs}
        return {name: self._moved(inputs[name], value) for name, value in feed.items()}

    def _moved(self, tensor: Tensor, values: Any) -> Any:
        if not isinstance(values, np.ndarray) or values.dtype.kind != "f":
            return values
        uses = self._sensitivity.uses(tensor)
        # A conversion to 16 bits rounds small tensors too, unless something is decided on them.
        if values.size < _FEWEST_ROUNDED and (uses or self._precision == dtypes.FLOAT32):
            return values
        is_position = values.dtype != dtypes.FLOAT16 and uses & Use.POSITION
        step = float(dtypes.limits(dtypes.FLOAT32 if is_position else self._precision).eps)
        factors = np.array([1 - step, 1 + step], values.dtype)
        moved = np.asarray(factors[self._rng.integers(0, 2, values.shape, np.uint8)])
        moved[values == np.rint(values)] = 1  # masks and counts are exact
        moved *= values
        return moved


def _tensor_attributes(node: Node) -> list[Constant]:
    return [value for value in node.attrs.values() if isinstance(value, Constant)]
