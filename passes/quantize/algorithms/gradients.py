"""The gradient of a node's inputs, from that of its outputs. It serves estimates, so it need not be exact."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnx_opt.passes.quantize.workspace import Workspace
from onnx_opt.rewriter import Node
from onnx_opt.rewriter.ir.dtypes import FLOAT32, Array
from onnx_opt.rewriter.ops.nn.attention import merge_heads, split_heads
from onnx_opt.rewriter.ops.nn.windows import Windows
from onnx_opt.runtime.support import operator_of


@dataclass(frozen=True)
class Call:
    """One run of a node. Floats are float32."""

    node: Node
    inputs: Sequence[Any]
    outputs: Sequence[Any]
    gradients: Sequence[Array | None]
    """Of the outputs."""
    workspace: Workspace

    @property
    def g(self) -> Array:
        return self.gradient(0)

    def gradient(self, position: int) -> Array:
        gradient = self.gradients[position]
        return np.zeros(self.outputs[position].shape, FLOAT32) if gradient is None else gradient

    def rerun(self, changed: dict[int, Any], **keywords: Any) -> tuple[Any, ...]:
        """The node's results with some inputs and attributes changed."""
        operator = operator_of(self.node)
        inputs = [changed.get(position, value) for position, value in enumerate(self.inputs)]
        return operator.run(np, inputs, operator.arguments(self.node, operator.compute) | keywords)


Rule = Callable[[Call, int], Array | None]
"""Gives the gradient of the input at a position, in a shape that may still be broadcast; None if it cannot."""
_RULES: dict[str, Rule] = {}


def gradient_of(call: Call, position: int) -> Array | None:
    """None if there is no rule for this input of this operator."""
    rule = None if call.node.domain else _RULES.get(call.node.op)
    if rule is None and operator_of(call.node).pointwise:
        rule = _by_differences
    gradient = rule(call, position) if rule else None
    return None if gradient is None else _summed_to(gradient, call.inputs[position].shape)


def _rule(*ops: str, first_input_only: bool = False) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        def guarded(call: Call, position: int) -> Array | None:
            return None if first_input_only and position else rule(call, position)

        _RULES.update(dict.fromkeys(ops, guarded))
        return rule

    return register


def _summed_to(gradient: Array, shape: tuple[int, ...]) -> Array:
    """Undoes broadcasting."""
    if gradient.shape == shape:
        return gradient
    padded = (1,) * (gradient.ndim - len(shape)) + shape
    return np.asarray(gradient.sum(tuple(axis for axis, size in enumerate(padded) if size == 1))).reshape(shape)


def _by_differences(call: Call, position: int) -> Any:
    x = call.inputs[position]
    step = np.abs(x) / 128 + np.float32(1e-6)
    above, below = (call.rerun({position: x + each})[0].astype(FLOAT32, copy=False) for each in (step, -step))
    return call.g * (above - below) / (2 * step)


@_rule("Add", "Sum", "Identity", "Cast", "Expand", "Ceil", "Floor", "Round")
def _unchanged(call: Call, position: int) -> Any:
    return call.g


@_rule("Sub")
def _difference(call: Call, position: int) -> Any:
    return -call.g if position else call.g


@_rule("Mul")
def _product(call: Call, position: int) -> Any:
    return call.g * call.inputs[1 - position]


@_rule("Div")
def _quotient(call: Call, position: int) -> Any:
    return (-call.g * call.outputs[0] if position else call.g) / call.inputs[1]


@_rule("Where")
def _choice(call: Call, position: int) -> Any:
    return call.g * (call.inputs[0] if position == 1 else ~call.inputs[0])


@_rule("Relu")
def _rectifier(call: Call, position: int) -> Any:
    return call.g * (call.outputs[0] > 0)


@_rule("Sigmoid")
def _sigmoid(call: Call, position: int) -> Any:
    return call.g * call.outputs[0] * (1 - call.outputs[0])


@_rule("Softmax")
def _softmax(call: Call, position: int) -> Any:
    return _through_softmax(call.outputs[0], call.g, call.node.attrs.get("axis", -1))


def _through_softmax(probabilities: Array, gradient: Array, axis: int) -> Any:
    weighted = probabilities * gradient
    return weighted - probabilities * weighted.sum(axis, keepdims=True)


@_rule("LogSoftmax")
def _log_softmax(call: Call, position: int) -> Any:
    return call.g - np.exp(call.outputs[0]) * call.g.sum(call.node.attrs.get("axis", -1), keepdims=True)


@_rule("Reshape", "Flatten", "Squeeze", "Unsqueeze")
def _reshaping(call: Call, position: int) -> Any:
    return call.g.reshape(call.inputs[0].shape)


@_rule("Transpose")
def _transposition(call: Call, position: int) -> Any:
    return call.g.transpose(np.argsort(call.node.attrs["perm"])) if "perm" in call.node.attrs else call.g.T


@_rule("Concat")
def _concatenation(call: Call, position: int) -> Any:
    axis = call.node.attrs["axis"]
    return np.split(call.g, np.cumsum([x.shape[axis] for x in call.inputs]), axis)[position]


@_rule("Split")
def _split(call: Call, position: int) -> Any:
    return np.concatenate([call.gradient(each) for each in range(len(call.outputs))], call.node.attrs.get("axis", 0))


@_rule("Slice", "Gather", "GatherElements", "GatherND", "Tile", "Compress", first_input_only=True)
@_rule("DepthToSpace", "SpaceToDepth", "Pad", "Resize", first_input_only=True)
def _selection(call: Call, position: int) -> Any:
    """The operator is run on the elements' numbers, which shows where each result came from. Padding is 0."""
    x = call.inputs[0]
    changed: dict[int, Any] = {0: np.arange(1, x.size + 1, dtype=np.float64).reshape(x.shape)}
    keywords: dict[str, Any] = {}
    if call.node.op == "Pad":
        changed[2] = None
    if call.node.op == "Resize":
        keywords = {"mode": "nearest", "antialias": 0, "extrapolation_value": 0.0}
    sources = call.rerun(changed, **keywords)[0].astype(np.int64)
    return np.bincount(sources.ravel(), call.g.ravel(), x.size + 1)[1:].astype(FLOAT32).reshape(x.shape)


@_rule("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "GlobalAveragePool", "GlobalMaxPool")
def _reduction(call: Call, position: int) -> Any:
    x, y = call.inputs[0], call.outputs[0]
    if y.ndim != x.ndim:
        y = call.rerun({}, keepdims=1)[0]
    gradient = np.broadcast_to(call.g.reshape(y.shape), x.shape)
    if call.node.op in ("ReduceMean", "GlobalAveragePool"):
        return gradient * np.float32(y.size / x.size)
    return gradient if call.node.op == "ReduceSum" else gradient * (x == y)


@_rule("MatMul", "Gemm")
def _matrix_product(call: Call, position: int) -> Any:
    attrs = call.node.attrs
    if position == 2:
        return call.g * np.float32(attrs.get("beta", 1.0))
    if min(x.ndim for x in call.inputs[:2]) < 2:
        return None
    flags = attrs.get("transA"), attrs.get("transB")
    a, b = (x.swapaxes(-1, -2) if flag else x for x, flag in zip(call.inputs, flags, strict=False))
    if position:
        gradient = call.workspace.matmul(a.swapaxes(-1, -2), call.g)
    elif b.ndim == 2:
        gradient = call.workspace.matmul(call.g.reshape(-1, b.shape[1]), b.T).reshape(a.shape)
    else:
        gradient = call.workspace.matmul(call.g, b.swapaxes(-1, -2))
    gradient *= attrs.get("alpha", 1.0)
    return gradient.swapaxes(-1, -2) if flags[position] else gradient


@_rule("Conv", first_input_only=True)
def _convolution(call: Call, position: int) -> Any:
    x, weight, groups = call.inputs[0], call.inputs[1], call.node.attrs.get("group", 1)
    filters = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)
    gradient = call.g.reshape(len(x), groups, filters.shape[1], -1)

    def share(tap: int) -> Any:
        matrix = np.ascontiguousarray(filters[..., tap].swapaxes(1, 2))
        return matrix * gradient if filters.shape[1] == 1 else matrix @ gradient

    return _spread(x, Windows.of(x.shape[2:], weight.shape[2:], **call.node.attrs), share)


@_rule("ConvTranspose", first_input_only=True)
def _transposed_convolution(call: Call, position: int) -> Any:
    x, weight, attrs = call.inputs[0], call.inputs[1], call.node.attrs
    if "output_shape" in attrs or attrs.get("auto_pad", "NOTSET") != "NOTSET":
        return None
    windows = Windows.of(call.g.shape[2:], weight.shape[2:], **attrs)
    if windows.output != x.shape[2:]:
        return None
    groups = attrs.get("group", 1)
    filters = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)
    total = np.zeros((len(x), *filters.shape[:2], math.prod(x.shape[2:])), FLOAT32)
    for tap, met in enumerate(windows.taps(windows.padded(np, call.g))):
        total += np.ascontiguousarray(filters[..., tap]) @ met.reshape(len(x), groups, weight.shape[1], -1)
    return total.reshape(x.shape)


@_rule("MaxPool", "AveragePool")
def _pool(call: Call, position: int) -> Any:
    x = call.inputs[0]
    windows = Windows.of(x.shape[2:], **call.node.attrs)
    if call.node.op == "AveragePool":
        return _spread(x, windows, lambda tap: call.g / math.prod(windows.kernel))
    taps = list(windows.taps(windows.padded(np, x, -np.inf)))
    return _spread(x, windows, lambda tap: call.g * (taps[tap] == call.outputs[0]))


def _spread(x: Array, windows: Windows, share: Callable[[int], Array]) -> Any:
    """Adds each tap's share to the cells that it read."""
    padded = windows.padded(np, np.zeros(x.shape, FLOAT32))
    for tap, cells in enumerate(windows.taps(padded)):
        cells += share(tap).reshape(cells.shape)
    before: Any = windows.before
    return padded[(..., *(slice(start, start + size) for start, size in zip(before, x.shape[2:], strict=True)))]


@_rule("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization", first_input_only=True)
def _layer_normalization(call: Call, position: int) -> Any:
    x = call.inputs[0]
    size = math.prod(x.shape[call.node.attrs.get("axis", -1) :])
    return _through_normalization(call, call.g * call.inputs[1], size, centred=call.node.op == "LayerNormalization")


@_rule("InstanceNormalization", "GroupNormalization", first_input_only=True)
def _group_normalization(call: Call, position: int) -> Any:
    x, gain = call.inputs[:2]
    scaled = call.g.reshape(len(x), gain.size, -1) * gain[:, None]
    size = x[0].size // call.node.attrs.get("num_groups", x.shape[1])
    return _through_normalization(call, scaled, size, centred=True)


def _through_normalization(call: Call, gradient: Array, size: int, *, centred: bool) -> Any:
    """Each run of `size` elements is normalized by itself."""
    rows, gradient = call.inputs[0].reshape(-1, size), gradient.reshape(-1, size)
    if centred:
        rows = rows - rows.mean(1, keepdims=True)
        gradient = gradient - gradient.mean(1, keepdims=True)
    variance = np.square(rows).mean(1, keepdims=True) + call.node.attrs.get("epsilon", 1e-5)
    along = (gradient * rows).mean(1, keepdims=True) / variance
    return ((gradient - rows * along) / np.sqrt(variance)).reshape(call.inputs[0].shape)


@_rule("BatchNormalization", first_input_only=True)
def _batch_normalization(call: Call, position: int) -> Any:
    factor = call.inputs[1] / np.sqrt(call.inputs[4] + call.node.attrs.get("epsilon", 1e-5))
    return call.g * factor.reshape(-1, *(1,) * (call.g.ndim - 2))


@_rule("RotaryEmbedding", first_input_only=True)
def _rotation(call: Call, position: int) -> Any:
    return call.rerun({0: call.g, 2: -call.inputs[2]})[0]


@_rule("Attention")
def _attention(call: Call, position: int) -> Any:
    if position > 2:
        return None
    attrs = call.node.attrs
    _, keys, values, probabilities = call.rerun({}, outputs=4, qk_matmul_output_mode=3)
    queries, gradient = (split_heads(x, attrs.get("q_num_heads", 0)) for x in (call.inputs[0], call.g))
    shape = queries.shape
    # The query heads that share a key head become more rows of it.
    queries, gradient, probabilities = (
        x.reshape(*keys.shape[:2], -1, x.shape[3]) for x in (queries, gradient, probabilities)
    )
    if position == 2:
        result = probabilities.swapaxes(2, 3) @ gradient
    else:
        scores = _through_softmax(probabilities, gradient @ values.swapaxes(2, 3), -1)
        scores *= attrs.get("scale", 1 / math.sqrt(shape[3]))
        result = scores.swapaxes(2, 3) @ queries if position else (scores @ keys).reshape(shape)
    given = call.inputs[position]
    result = result[:, :, result.shape[2] - given.shape[-2] :]  # without the cache
    return result if given.ndim == 4 else merge_heads(result)
