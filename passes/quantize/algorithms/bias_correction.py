"""Makes each convolution's bias take up the mean error that rounding the feature maps before it causes.

A channel that is flat over most of an image rounds the same way all over it, so its error does not average out.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from onnx_opt.passes.quantize.algorithms.lockstep import LabelledFeeds, Lockstep, graph_inputs, held
from onnx_opt.passes.quantize.layers import Layer
from onnx_opt.rewriter import Graph, Node, Tensor
from onnx_opt.rewriter.ir.dtypes import FLOAT32, Array
from onnx_opt.runtime.cpu.interpreter import Interpreter

_FEWEST_IMAGES = 5
_MOST_DEVIATIONS = 4.0
# For normal data, the standard error of a median is this many median absolute deviations, over the root of the count.
_MEDIAN_ERROR = 1.86


class Rewritten(NamedTuple):
    """What a convolution became."""

    node: Node
    scales: Array | None
    """What each channel of its result is divided by."""
    rounding_noise: Array
    """The deviation that rounding its input causes in each channel of its result."""


def bias_corrections(
    original: Graph, quantized: Graph, convs: Mapping[Layer, Rewritten], feeds: LabelledFeeds
) -> dict[Layer, Array]:
    """What to add to each bias. Each layer is measured in the quantized graph, with those before it corrected."""
    layers = {each.node: layer for layer, each in convs.items() if each.node.graph is quantized}
    wanted = _channel_means(original, [layer.result for layer in layers.values()], feeds)
    lockstep = Lockstep(quantized, layers, feeds)
    values, corrections = lockstep.inputs(), {}
    with np.errstate(all="ignore"):
        for node in lockstep.nodes(values):
            values |= lockstep.call(node, values)
            if (layer := layers.get(node)) is None:
                continue
            results, scales = values[node.outputs[0]], 1 if convs[layer].scales is None else convs[layer].scales
            exact, found = np.concatenate(wanted[layer.result]), np.concatenate([_means(y) for y in results])
            if exact.shape == found.shape and (correction := _typical(exact - found * scales)) is not None:
                # More than rounding explains comes from a few huge values. Spread over all positions, it does harm.
                explained = np.abs(correction) <= _MOST_DEVIATIONS * convs[layer].rounding_noise
                corrections[layer] = correction = np.where(explained, correction, np.float32(0))
                shift = (correction / scales).reshape(-1, *[1] * (results[0].ndim - 2)).astype(results[0].dtype)
                values[node.outputs[0]] = held(y + shift for y in results)
    return corrections


def _channel_means(graph: Graph, tensors: list[Tensor], feeds: LabelledFeeds) -> dict[Tensor, list[Array]]:
    means: dict[Tensor, list[Array]] = {tensor: [] for tensor in tensors}

    def observe(tensor: Tensor, value: Any) -> None:
        if tensor in means:
            means[tensor].append(_means(value))

    interpreter = Interpreter(graph)
    for _, feed in feeds:
        interpreter.run(graph_inputs(graph, feed), observe)
    return means


def _means(y: Array) -> Array:
    """[images, channels]"""
    return np.asarray(y.mean(tuple(range(2, y.ndim)), FLOAT32), np.float64)


def _typical(differences: Array) -> Array | None:
    """The median over the images, shrunk toward zero as far as they differ.

    One image with huge activations would set a mean, and the correction for it would ruin all others.
    """
    if len(differences) < _FEWEST_IMAGES or not np.isfinite(differences).all():
        return None
    median = np.median(differences, 0)
    deviation = _MEDIAN_ERROR * np.median(np.abs(differences - median), 0) / np.sqrt(len(differences))
    return np.asarray(median * np.maximum(1 - deviation**2 / np.maximum(median**2, 1e-300), 0), FLOAT32)
