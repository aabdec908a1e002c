"""Estimates how much an error anywhere in the model shows in its outputs, for all layers at once.

A random direction in the outputs is carried backwards through the graph. The square of the gradient that arrives at
an element is, on average, the output error that a unit of noise in that element causes. Errors are in the units of
the seeds: for most models, power relative to the output's.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnx_opt.passes.quantize.algorithms.gradients import Call, gradient_of
from onnx_opt.passes.quantize.algorithms.lockstep import graph_inputs
from onnx_opt.passes.quantize.layers import Kind, Layer
from onnx_opt.passes.quantize.steps import Step
from onnx_opt.passes.quantize.workspace import Workspace
from onnx_opt.rewriter import Constant, Graph, Node, Tensor
from onnx_opt.rewriter.io.spill import Spill
from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.dtypes import FLOAT32, Array
from onnx_opt.runtime.cpu.interpreter import Interpreter

Seeder = Callable[[Mapping[str, Any], Sequence[Any], np.random.Generator], Sequence[Array | None]]
"""From a feed and its outputs, a random direction for each output that counts."""

# Their results do not follow small changes of their inputs' values.
_BLIND = ("Shape", "Size", "IsNaN", "IsInf", "Equal", "RandomNormalLike", "RandomUniformLike", "EyeLike", "CastLike")
_MOST_FEEDS = 8
_ENOUGH_MULTIPLICATIONS = 1e11
_MEMORY_FOR_VALUES = 32 << 20


@dataclass
class Influence:
    """Means over the feeds. Layers in subgraphs have no entries."""

    channels: dict[Tensor, Array] = field(default_factory=dict)
    """For a feature map: the error that noise of unit variance in each channel causes."""
    outputs: dict[Layer, Array] = field(default_factory=dict)
    """The same for each output of a product or convolution."""
    exposure: dict[Layer, Array] = field(default_factory=dict)
    """For a product: the variance of each input, with rows weighted by how much they matter."""
    gain: dict[Layer, float] = field(default_factory=dict)
    """The error that noise as strong as the layer's result would cause."""
    sizes: dict[Tensor, float] = field(default_factory=dict)
    """How many elements the tensors have."""

    def multiplications(self, layer: Layer) -> float:
        if layer.kind is Kind.TABLE or layer.result not in self.sizes:
            return 0.0
        if layer.kind is Kind.CONV_TRANSPOSE:
            return self.sizes.get(layer.x, 0) * layer.weight.size / layer.weight.shape[0]
        outputs = layer.weight.shape[0 if layer.kind is Kind.CONV else 1 - layer.transposed]
        outputs = layer.weight.shape[layer.axis] if layer.kind is Kind.OTHER else outputs
        return self.sizes[layer.result] * layer.weight.size / outputs


def measure_influence(
    graph: Graph,
    layers: Sequence[Layer],
    steps: Sequence[Step],
    feeds: Iterable[Mapping[str, Any]],
    seeder: Seeder,
    on: Workspace,
) -> Influence:
    """Each feed costs about three runs of the model. The larger the model, the fewer are used."""
    backward = _Backward(graph, layers, steps, on)
    measured: list[Influence] = []
    work = 0.0
    for feed in feeds:
        with np.errstate(all="ignore"):
            measured.append(backward.measure(feed, seeder, np.random.default_rng(len(measured))))
        work += sum(map(measured[-1].multiplications, layers))
        if len(measured) == _MOST_FEEDS or work > _ENOUGH_MULTIPLICATIONS:
            break
    return Influence(**{name: _means([vars(each)[name] for each in measured]) for name in vars(Influence())})


def downstream_of(graph: Graph, nodes: Iterable[Node]) -> set[Tensor]:
    """The main graph's tensors whose values depend on these nodes, which may lie in subgraphs."""
    sources = set(nodes)
    reached: set[Tensor] = set()
    for node in graph.nodes:
        holds_one = node in sources or any(inner in sources for body in node.subgraphs() for inner in body.walk())
        if holds_one or (not node.is_op("Shape", "Size") and reached.intersection(node.reads())):
            reached.update(node.outputs)
    return reached


def _means(tables: Sequence[Mapping[Any, Any]]) -> dict[Any, Any]:
    gathered = defaultdict(list)
    for table in tables:
        for key, value in table.items():
            gathered[key].append(value)
    return {key: sum(values) / len(values) for key, values in gathered.items()}


class _Backward:
    def __init__(self, graph: Graph, layers: Sequence[Layer], steps: Sequence[Step], workspace: Workspace) -> None:
        self._graph = graph
        self._workspace = workspace
        self._interpreter = Interpreter(graph)
        self._feature_maps = {tensor for step in steps for tensor in (*step.inputs, *step.outputs)}
        self._wanted = downstream_of(graph, (layer.node for layer in layers)) | self._feature_maps
        self._ending_in: dict[Tensor, list[Layer]] = defaultdict(list)
        for layer in layers:
            self._ending_in[layer.result].append(layer)

    def measure(self, feed: Mapping[str, Any], seeder: Seeder, rng: np.random.Generator) -> Influence:
        values, outputs = self._forward(feed)
        found = Influence(sizes={tensor: float(np.size(x)) for tensor, x in values.items() if _is_float(x)})
        seeds = zip(self._graph.outputs, seeder(feed, outputs, rng), strict=True)
        pending = {tensor: seed for tensor, seed in seeds if seed is not None}
        del outputs
        for node in reversed(self._graph.nodes):
            gradients = [pending.pop(tensor, None) for tensor in node.outputs]
            for tensor, gradient in zip(node.outputs, gradients, strict=True):
                self._record(found, tensor, gradient, values)
            for tensor, gradient in self._passed_back(node, gradients, values, rng):
                pending[tensor] = pending[tensor] + gradient if tensor in pending else gradient
            for tensor in node.outputs:
                values.pop(tensor, None)
        for tensor in self._graph.inputs:
            self._record(found, tensor, pending.get(tensor), values)
        return found

    def _forward(self, feed: Mapping[str, Any]) -> tuple[dict[Tensor, Any], list[Any]]:
        """Every value of the main graph is needed again, so most wait in a file."""
        values, spill = graph_inputs(self._graph, feed), Spill(_MEMORY_FOR_VALUES)

        def keep(tensor: Tensor, value: Any) -> None:
            if tensor.producer and tensor.producer.graph is self._graph:
                values[tensor] = spill.hold(value) if isinstance(value, np.ndarray) else value

        return values, self._interpreter.run(dict(values), keep)

    def _passed_back(
        self, node: Node, gradients: Sequence[Array | None], values: Mapping[Tensor, Any], rng: np.random.Generator
    ) -> list[tuple[Tensor, Array]]:
        outputs = [_widened(values.get(tensor)) for tensor in node.outputs]
        arrived = [(g, y) for g, y in zip(gradients, outputs, strict=True) if g is not None]
        decides = any(t.is_used and not _is_float(y) for t, y in zip(node.outputs, outputs, strict=True))
        if node.is_op(*_BLIND) or not (arrived or decides):
            return []
        reads = node.reads() if any(node.subgraphs()) else node.inputs
        positions = [at for at, tensor in enumerate(reads) if tensor in self._wanted and _is_float(values.get(tensor))]
        if not positions:
            return []
        inputs = [_widened(tensor.values if isinstance(tensor, Constant) else values.get(tensor)) for tensor in reads]
        call = Call(node, inputs, outputs, gradients, self._workspace)
        passed = []
        for position in positions:
            x = inputs[position]
            gradient = gradient_of(call, position) if arrived and x.size else None
            if gradient is None:  # as if the node passed relative errors on as they are
                gain = sum(_energy(g) * _energy(y) / max(y.size, 1) for g, y in arrived) if arrived else 1.0
                gradient = rng.standard_normal(x.shape, FLOAT32) * np.float32(
                    math.sqrt(gain / (_energy(x) or math.inf))
                )
            passed.append((reads[position], _finite(gradient)))
        return passed

    def _record(self, found: Influence, tensor: Tensor, gradient: Array | None, values: Mapping[Tensor, Any]) -> None:
        if gradient is None or not gradient.size or not (tensor in self._feature_maps or tensor in self._ending_in):
            return
        power = np.square(gradient)
        if tensor in self._feature_maps:
            found.channels[tensor] = _by_channel(power)
        for layer in self._ending_in.get(tensor, ()):
            found.gain[layer] = float(power.sum(dtype=np.float64)) * _energy(_widened(values[tensor])) / power.size
            if layer.kind is Kind.CONV:
                found.outputs[layer] = _by_channel(power)
            elif layer.kind is Kind.PRODUCT:
                rows = power.swapaxes(-1, -2) if layer.writes_columns else power
                rows = rows.reshape(-1, rows.shape[-1])
                found.outputs[layer] = rows.sum(0, np.float64)
                found.exposure[layer] = _exposure(layer.rows(_finite(_widened(values[layer.x]))), rows.sum(1))


def _exposure(x: Array, weights: Array) -> Array:
    rows = x.reshape(len(weights), -1)
    weights = weights / (weights.sum() or 1)
    centre = np.median(rows, 0) if len(rows) > 2 else 0
    return np.asarray(weights @ np.square(rows - centre), np.float64)


def _by_channel(power: Array) -> Array:
    return np.asarray(power.sum((0, *range(2, power.ndim))), np.float64)


def _is_float(value: Any) -> bool:
    return isinstance(value, np.ndarray) and dtypes.is_float(value.dtype)


def _widened(value: Any) -> Any:
    return value.astype(FLOAT32, copy=False) if _is_float(value) else value


def _finite(x: Array) -> Array:
    """Masked scores and padded rows may be infinite or NaN, and nothing depends on them."""
    return x if np.isfinite(x.sum()) else np.where(np.isfinite(x), x, np.float32(0))


def _energy(x: Array) -> float:
    return float(np.square(_finite(x)).sum(dtype=np.float64))
