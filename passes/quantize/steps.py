"""Reads a convolutional network as steps, each of which a runtime can do from integers to integers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from onnx_opt.passes.quantize.layers import Kind, Layer
from onnx_opt.rewriter import Constant, Graph, Node, Tensor, Variable
from onnx_opt.rewriter.ir.dtypes import FLOAT32

# Beyond this, an eight-bit sigmoid is 0 or 1.
SIGMOID_REACH = 6.25


class Role(Enum):
    CONV = auto()
    SUM = auto()
    COPY = auto()
    """Its results are some of its input's values: MaxPool, a nearest Resize, or a Split of the channels."""
    JOIN = auto()
    """A Concat of channels."""
    MAP = auto()
    """AveragePool or LeakyRelu, which commute with scaling a channel."""
    SQUEEZE = auto()
    """The mean of each channel."""
    EXCITE = auto()
    """A product with a gate that other layers compute. The gate is the second input."""
    SELF_GATE = auto()
    """x * gate(x), such as SiLU or HardSwish."""


@dataclass(frozen=True)
class Gate:
    """sigmoid(slope * x), or, if it has an offset, slope * x + offset clipped to [0, 1]."""

    slope: float
    offset: float | None = None

    @property
    def closed_below(self) -> float:
        return -(SIGMOID_REACH if self.offset is None else self.offset) / self.slope


@dataclass(frozen=True, eq=False)
class Step:
    role: Role
    node: Node
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    activation: Node | None = None
    """The Relu or Clip after `node`, which an integer kernel applies by saturating."""
    layer: Layer | None = None
    gate: Gate | None = None

    @property
    def last(self) -> Node:
        return self.activation or self.node

    @property
    def limits(self) -> tuple[float, float] | None:
        """What the activation clips to; None unless that is constant and includes zero."""
        if self.activation is None:
            return -math.inf, math.inf
        if self.activation.op == "Relu":
            return 0.0, math.inf
        low, high = (_bound(self.activation, position) for position in (1, 2))
        return (low, high) if low <= 0 < high else None


def find_steps(graph: Graph, layers: Sequence[Layer]) -> list[Step]:
    """In order: every convolution, and the steps that lie on a way from one to another."""
    convs = {layer.node: layer for layer in layers if layer.kind is Kind.CONV}
    steps: list[Step] = []
    written: set[Tensor] = set()
    for node in graph.walk():
        if layer := convs.get(node):
            step: Step | None = _activated(Role.CONV, node, (layer.x,), layer)
        else:
            step = _step_at(node) if any(tensor in written for tensor in node.inputs) else None
        if step:
            steps.append(step)
            written.update(step.outputs)
    return leading_to(steps, set(convs.values()))


def leading_to(steps: Sequence[Step], convs: set[Layer]) -> list[Step]:
    """The steps of these convolutions, and those whose results reach one through other steps."""
    wanted: set[Tensor] = set()
    kept = []
    for step in reversed(steps):
        if step.layer in convs if step.layer else wanted.intersection(step.outputs):
            wanted.update(step.inputs[:1] if step.role is Role.EXCITE else step.inputs)
            kept.append(step)
    return kept[::-1]


def channels_of(tensor: Tensor) -> int | None:
    size = tensor.shape[1] if tensor.shape is not None and len(tensor.shape) > 2 else None
    return size if isinstance(size, int) else None


def _step_at(node: Node) -> Step | None:
    if node.domain or not all(_is_feature_map(tensor) and not tensor.is_output for tensor in node.outputs[:1]):
        return None
    x, outputs = node.inputs[0], tuple(node.outputs[:1])
    if node.op == "Mul":
        return _product(node)
    if not _is_feature_map(x):
        return None
    if node.op == "Add" and _is_feature_map(node.inputs[1]) and channels_of(x) == channels_of(node.inputs[1]):
        return _activated(Role.SUM, node, tuple(node.inputs)) if x.info.rank == node.inputs[1].info.rank else None
    if node.op == "Concat" and _along_channels(node) and all(map(_is_feature_map, node.inputs)):
        return Step(Role.JOIN, node, tuple(node.inputs), outputs)
    if node.op == "Split" and _along_channels(node) and all(map(_is_inner_feature_map, node.outputs)):
        return Step(Role.COPY, node, (x,), tuple(node.outputs))
    if _selects_values(node):
        return Step(Role.COPY, node, (x,), outputs)
    if node.op == "LeakyRelu" or (node.op == "AveragePool" and _is_plain_average(node)):
        return Step(Role.MAP, node, (x,), outputs)
    if node.op == "GlobalAveragePool" or (node.op == "ReduceMean" and _averages_each_channel(node)):
        return Step(Role.SQUEEZE, node, (x,), outputs)
    if node.op == "HardSwish":
        return Step(Role.SELF_GATE, node, (x,), outputs, gate=Gate(1 / 6, 0.5))
    if node.op == "Swish" and node.attrs.get("alpha", 1.0) > 0:
        return Step(Role.SELF_GATE, node, (x,), outputs, gate=Gate(node.attrs.get("alpha", 1.0)))
    return None


def _activated(role: Role, node: Node, inputs: tuple[Tensor, ...], layer: Layer | None = None) -> Step:
    output = node.outputs[0]
    user = output.only_user
    if user and user.is_op("Relu", "Clip") and user.inputs[0] is output and user.graph is node.graph:
        return Step(role, node, inputs, (user.outputs[0],), user, layer)
    return Step(role, node, inputs, (output,), None, layer)


def _product(node: Node) -> Step | None:
    for x, other in (node.inputs, node.inputs[::-1]):
        source = other.producer
        if not (source and source.is_op("Sigmoid", "HardSigmoid") and _is_feature_map(x) and _is_feature_map(other)):
            continue
        if source.inputs[0] is x and other.only_user:
            hard = Gate(source.attrs.get("alpha", 0.2), source.attrs.get("beta", 0.5))
            gate = Gate(1.0) if source.op == "Sigmoid" else hard
            if gate.slope > 0 and gate.closed_below < 0:
                return Step(Role.SELF_GATE, node, (x,), (node.outputs[0],), gate=gate)
        elif other.only_user and channels_of(other) == channels_of(x) and other.info.rank == x.info.rank:
            return Step(Role.EXCITE, node, (x, other), (node.outputs[0],))
    return None


def _is_feature_map(tensor: Tensor) -> bool:
    return isinstance(tensor, Variable) and tensor.dtype == FLOAT32 and channels_of(tensor) is not None


def _is_inner_feature_map(tensor: Tensor) -> bool:
    return _is_feature_map(tensor) and tensor.is_used and not tensor.is_output


def _along_channels(node: Node) -> bool:
    return bool(node.attrs.get("axis", 0) % node.inputs[0].info.rank == 1)


def _selects_values(node: Node) -> bool:
    if node.op == "MaxPool":
        return not any(tensor.is_used for tensor in node.outputs[1:])
    crops = node.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    nearest = node.op == "Resize" and node.attrs.get("mode", "nearest") == "nearest" and not crops
    return nearest and channels_of(node.outputs[0]) == channels_of(node.inputs[0])


def _is_plain_average(node: Node) -> bool:
    """ONNX Runtime's integer kernel has no dilations, and divides otherwise in a window that hangs over the edge."""
    return "dilations" not in node.attrs and not node.attrs.get("ceil_mode")


def _averages_each_channel(node: Node) -> bool:
    rank, given = node.inputs[0].info.rank, node.input(1)
    axes = given.values if isinstance(given, Constant) else node.attrs.get("axes", ())
    return bool(node.attrs.get("keepdims", 1)) and sorted(axis % rank for axis in axes) == list(range(2, rank))


def _bound(clip: Node, position: int) -> float:
    """NaN if it is not constant."""
    tensor = clip.input(position)
    if tensor is None:
        return float(clip.attrs.get("min", -math.inf) if position == 1 else clip.attrs.get("max", math.inf))
    return float(np.asarray(tensor.values).item()) if isinstance(tensor, Constant) else math.nan
