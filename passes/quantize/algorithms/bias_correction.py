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


class Rewritten(NamedTuple):
    """What a convolution became."""

    node: Node
    scales: Array | None
    """What each channel of its result is divided by."""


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
            if exact.shape == found.shape and (correction := _shrunk_mean(exact - found * scales)) is not None:
                corrections[layer] = correction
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


def _shrunk_mean(differences: Array) -> Array | None:
    """Shrunk toward zero as far as the images differ, so that no rare image sets it."""
    if len(differences) < 2 or not np.isfinite(differences).all():
        return None
    mean, uncertainty = differences.mean(0), differences.var(0, ddof=1) / len(differences)
    return np.asarray(mean * np.maximum(1 - uncertainty / np.maximum(mean**2, 1e-300), 0), FLOAT32)
