"""Rounds each product when its inputs arrive, as all feeds go through the model together.

A layer thus sees the inputs that the quantized layers before it produce, beside those of the float model, and can make
up for the difference. However deep the model, only one covariance and the tensors that are still needed exist.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnx_opt.passes.quantize.algorithms.lockstep import LabelledFeeds, Lockstep, Values, held
from onnx_opt.passes.quantize.calibration.padding import padding_masks, real_rows
from onnx_opt.passes.quantize.calibration.probes import not_finite
from onnx_opt.passes.quantize.calibration.statistics import Moments
from onnx_opt.passes.quantize.layers import Layer
from onnx_opt.passes.quantize.workspace import Workspace
from onnx_opt.rewriter import Constant, Graph, Tensor
from onnx_opt.rewriter.errors import InputError
from onnx_opt.rewriter.ir.dtypes import FLOAT32, Array

# A row counts as if its energy were at most this many times the median. A decoder's first token can have a million
# times as much, and would otherwise decide everything.
_HEAVIEST_ROW = 4.0
# A row that differs by more than this share of its energy is no longer the same row, as after a top-k.
_LARGEST_DRIFT = 0.5


@dataclass(frozen=True)
class Drift:
    """How far a layer's outputs, computed with its float weight, are from those of the float model."""

    sums: Array
    """[inputs, outputs]: the inputs times those errors, summed over the rows."""
    mean: Array
    count: int

    def products(self, centre: Array | None) -> Array:
        """The sums as [1, inputs, outputs], for the inputs less `centre`."""
        if centre is None:
            return self.sums[None]
        return np.asarray(self.sums - np.outer(centre * self.count, self.mean).astype(FLOAT32))[None]


class _DriftSums:
    """Adds up the `Drift` of layers that share an input, feed by feed."""

    def __init__(self, layers: Sequence[Layer], workspace: Workspace) -> None:
        self._workspace = workspace
        self._weights = {layer: workspace.put(layer.matrices()[0]) for layer in layers}
        shapes = [weight.shape for weight in self._weights.values()]
        # Where the outputs outnumber the inputs, it is less work to sum the inputs' errors and apply the weights once.
        self._is_deferred = bool(shapes) and sum(outputs for _, outputs in shapes) > shapes[0][0]
        self._of_inputs: Any = 0
        self._of_outputs: dict[Layer, Any] = dict.fromkeys(layers, 0)

    def add(self, rows: Array, drift: Array, skipped: Mapping[Layer, Array]) -> None:
        """`drift` is the error of the inputs, and `skipped` that of what is added to a layer's result."""
        put = self._workspace.put
        columns = put(np.pad(rows, [(0, 0), (0, 1)], constant_values=1)).T  # the ones give the errors' own sum
        errors = {layer: put(error) for layer, error in skipped.items()}
        if self._is_deferred:
            self._of_inputs += columns @ put(drift)
        else:
            errors = {layer: put(drift) @ weight + errors.get(layer, 0) for layer, weight in self._weights.items()}
        for layer, error in errors.items():
            self._of_outputs[layer] += columns @ error

    def finish(self, count: int) -> dict[Layer, Drift]:
        drifts = {}
        for layer, sums in self._of_outputs.items():
            if self._is_deferred:
                sums += self._of_inputs @ self._weights[layer]
            found = self._workspace.get(sums)
            drifts[layer] = Drift(found[:-1], found[-1] / count, count)
        return drifts


Weights = Callable[[Layer], tuple[Array, Array | None]]
"""The matrix and the bias that a rounded layer stands for."""
Rounder = Callable[[Sequence[Layer], Moments | None, Mapping[Layer, Drift]], Weights]
"""Rounds layers that share an input."""


def can_sweep(graph: Graph, group: Sequence[Layer]) -> bool:
    """Whether these are products in the main graph that all read the same rows."""
    first = group[0]
    return all(each.node.graph is graph and each.x is first.x and not each.reads_columns for each in group)


class Sweep:
    """`groups` are those that `can_sweep` accepts."""

    def __init__(self, graph: Graph, groups: Sequence[Sequence[Layer]], feeds: LabelledFeeds, on: Workspace) -> None:
        self._workspace = on
        self._masks = [padding_masks(feed) for _, feed in feeds]
        self._groups = {layer.node: group for group in groups for layer in group}
        self._layers = {layer.node: layer for group in groups for layer in group}
        self._lockstep = Lockstep(graph, self._layers, feeds)
        self._exact = self._lockstep.inputs()
        self._rounded: Values = {}
        """Only for tensors that a quantized layer has changed."""

    def run(self, rounder: Rounder) -> None:
        weights: dict[Layer, Weights] = {}
        with np.errstate(all="ignore"):
            for node in self._lockstep.nodes(self._exact, self._rounded):
                layer = self._layers.get(node)
                if layer and layer not in weights:
                    group = self._groups[node]
                    weights |= dict.fromkeys(group, rounder(group, *self._observe(group)))
                if not self._lockstep.read.intersection(node.outputs):
                    continue
                if layer:
                    self._multiply(layer, *weights[layer](layer))
                    continue
                if any(tensor in self._rounded for tensor in node.reads()):
                    self._rounded |= self._lockstep.call(node, self._exact | self._rounded)
                self._exact |= self._lockstep.call(node, self._exact)

    def _multiply(self, layer: Layer, matrix: Array, bias: Array | None) -> None:
        """Compute the layer's node with both weights. A separate Add will still add the float bias."""
        zero, result = np.zeros((), FLOAT32), layer.node.outputs[0]
        float_bias = zero if (values := layer.bias_values()) is None else values
        later = float_bias if layer.bias_add else zero
        both = self._exact | self._rounded
        self._rounded[result] = held(self._products(layer, matrix, (zero if bias is None else bias) - later, both))
        self._exact[result] = held(self._products(layer, layer.matrices()[0], float_bias - later, self._exact))

    def _products(self, layer: Layer, matrix: Array, bias: Array, values: Values) -> Iterator[Array]:
        workspace, addend = self._workspace, layer.node.input(2) if layer.bias is None else None
        weight = workspace.put(matrix)
        for index, x in enumerate(values[layer.x]):
            y = workspace.get(workspace.put(_as_rows(x)) @ weight).reshape(*x.shape[:-1], matrix.shape[1]) + bias
            if addend:
                added = addend.values if isinstance(addend, Constant) else values[addend][index]
                y += added * layer.node.attrs.get("beta", 1.0)
            yield y.astype(x.dtype, copy=False)

    def _observe(self, group: Sequence[Layer]) -> tuple[Moments | None, dict[Layer, Drift]]:
        workspace, x = self._workspace, group[0].x
        # A tied weight must stay what the table holds.
        drifting = [layer for layer in group if not layer.is_tied and x in self._rounded]
        skips = {layer: skip for layer in drifting if (skip := self._skip_connection(layer))}
        drifts = _DriftSums(drifting, workspace)
        moments = None
        for index in range(len(self._masks)):
            kept = self._real_rows(x, index)
            if not kept.any():
                continue
            rows, drift = self._rows(x, index, kept)
            passed = {layer: self._rows(skip, index, kept) for layer, skip in skips.items() if self._fits(layer, index)}
            shares = _row_shares([rows, *(skipped for skipped, _ in passed.values())])
            centre = np.average(rows, 0, np.square(shares[:, 0]))
            rows = centre + shares * (rows - centre)
            seen = Moments.of(rows[None], rows[None])
            if moments is None:
                moments = seen
            else:
                moments.add(seen, workspace, waiting_rows=rows.shape[1])  # only this covariance exists
            drifts.add(rows, shares * drift, {layer: shares * skipped for layer, (_, skipped) in passed.items()})
        if moments is None:
            return None, {}
        moments.settle(workspace)
        return moments, drifts.finish(moments.count)

    def _skip_connection(self, layer: Layer) -> Tensor | None:
        """What is added to the layer's result. The layer can make up for its errors too."""
        result = layer.result
        while (user := result.only_user) and user.is_op("Reshape"):
            result = user.outputs[0]
        if user is None or not user.is_op("Add"):
            return None
        return next((tensor for tensor in user.inputs if tensor in self._rounded), None)

    def _fits(self, layer: Layer, index: int) -> bool:
        skip = self._skip_connection(layer)
        assert skip is not None
        x, skipped = (self._rounded[tensor][index] for tensor in (layer.x, skip))
        rows, outputs = math.prod(x.shape[:-1]), layer.weight.size // x.shape[-1]
        return bool(skipped.shape[-1:] == (outputs,) and skipped.size == rows * outputs)

    def _real_rows(self, x: Tensor, index: int) -> Array:
        value = self._rounded.get(x, self._exact[x])[index]
        kept = ~np.isnan(_as_rows(value)).any(1)
        if (real := real_rows(value, self._masks[index])) is not None:
            kept &= real.ravel()
        if np.isinf(_as_rows(value)[kept]).any():
            raise InputError(f"{self._lockstep.labels[index]}: {not_finite(x)}")
        return np.asarray(kept)

    def _rows(self, tensor: Tensor, index: int, kept: Array) -> tuple[Array, Array]:
        """As the quantized layers produce them, and what the float model's have more."""
        exact = self._exact[tensor][index]
        value = self._rounded[tensor][index] if tensor in self._rounded else exact
        rows = _as_rows(value)[kept]
        if value.shape != exact.shape:
            return rows, np.zeros_like(rows)
        drift = _as_rows(exact)[kept] - rows
        drift[~(_energies(drift) <= _LARGEST_DRIFT * _energies(rows))] = 0
        return rows, drift


def _as_rows(x: Array) -> Array:
    return x.astype(FLOAT32, copy=False).reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _energies(rows: Array) -> Array:
    return np.asarray(np.einsum("ij,ij->i", rows, rows))


def _row_shares(tensors: Sequence[Array]) -> Array:
    """A column of factors that tame the rows which are far stronger than most, in any of these tensors."""
    shares = np.ones(len(tensors[0]), FLOAT32)
    for rows in tensors:
        energies = _energies(rows)
        if (limit := _HEAVIEST_ROW * np.median(energies)) > 0:
            shares = np.fmin(shares, np.sqrt(limit / np.maximum(energies, limit)))
    return np.asarray(np.maximum(shares, 1e-6)[:, None], FLOAT32)
