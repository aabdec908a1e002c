"""Builds the steps of a convolutional network that work on integers."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from onnx_opt.passes.quantize.algorithms.bias_correction import Rewritten
from onnx_opt.passes.quantize.formats.affine import Activation, Affine
from onnx_opt.passes.quantize.layers import Layer
from onnx_opt.passes.quantize.placement import Placement
from onnx_opt.passes.quantize.plans import Plan
from onnx_opt.passes.quantize.rewriting.builder import Builder
from onnx_opt.passes.quantize.steps import SIGMOID_REACH, Gate, Role, Step, channels_of
from onnx_opt.rewriter import Node, Tensor
from onnx_opt.rewriter.ir.dtypes import FLOAT32, INT8, Array

_UNIT_RANGE = Affine.covering(0, 1, symmetric=False)
_SIGMOID_RANGE = Affine.covering(-SIGMOID_REACH, SIGMOID_REACH, symmetric=False)


class Convolutions:
    """Tensors are known by what they were in the float graph, so every replacement must go through `replace`."""

    def __init__(
        self,
        builder: Builder,
        plans: Mapping[Layer, Plan],
        placement: Placement,
        activations: Mapping[Tensor, Activation],
    ) -> None:
        self._builder = builder
        self._rw = builder.rw
        self._plans = plans
        self._placement = placement
        self._activations = activations
        self._quantized = set(placement.quantized)
        self._integer_nodes = {step.node for step in placement.steps}
        self._current: dict[Tensor, Tensor] = {}
        self._written: dict[Tensor, Tensor] = {}
        self.rewritten: dict[int, Rewritten] = {}

    def replace(self, old: Tensor, new: Tensor) -> None:
        self._current[old] = new
        self._rw.replace(old, new)

    def read_through_integers(self, node: Node, tensor: Tensor) -> None:
        current = self._current.get(tensor, tensor)
        real = self._builder.cast(self._real(tensor, self._stored(tensor)), tensor.dtype)
        for position in [at for at, each in enumerate(node.inputs) if each is current]:
            node.set_input(position, real)
        self._rw.changes += 1

    def build(self, step: Step) -> None:
        name, results = step.node.name, self._results(step)
        main = results[0].producer
        if step.activation:
            bounds = [self._builder.cast(each, FLOAT32) if each.name else None for each in step.activation.inputs[1:]]
            results = [self._rw.rebuild(step.activation, results[0], *bounds)]
        for tensor, result in zip(step.outputs, results, strict=True):
            if tensor in self._placement.written:
                self._written[tensor] = self._builder.requantized(result, self._activations[tensor].affine)
                result = self._real(tensor, self._written[tensor])
            result = self._builder.cast(result, step.layer.dtype if step.layer else FLOAT32)
            own_name = result.producer and result.producer.name
            self.replace(tensor, result)
            if tensor in self._written and result.producer:
                result.producer.name = own_name or ""
        assert main is not None
        main.name = name

    def _stored(self, tensor: Tensor) -> Tensor:
        """The tensor from a DequantizeLinear, with its channels still divided by their scales."""
        written = self._written.get(tensor)
        if written and written.producer and written.producer.graph is self._rw.graph:
            return written
        activation, x = self._activations[tensor], self._builder.cast(self._current.get(tensor, tensor), FLOAT32)
        scales = activation.channel_scales
        if scales is None:
            return self._builder.requantized(x, activation.affine)
        scaled = self._builder.once((x, "scaled"), lambda: self._rw.op("Mul", x, _along_channels(1 / scales, tensor)))
        return self._builder.requantized(scaled, activation.affine)

    def _real(self, tensor: Tensor, stored: Tensor) -> Tensor:
        scales = self._activations[tensor].channel_scales
        if scales is not None:
            return self._rw.op("Mul", stored, _along_channels(scales, tensor))
        if not any(map(self._is_float_layer_before_integers, tensor.outputs)):
            return stored
        # ONNX Runtime quantizes a float layer between a DequantizeLinear and a QuantizeLinear by itself, and coarsely.
        assert stored.producer is not None
        integers, _, zero_point = stored.producer.inputs
        halved = self._rw.op("DequantizeLinear", integers, self._activations[tensor].affine.scale / 2, zero_point)
        return self._rw.op("Mul", halved, np.float32(2))

    def _is_float_layer_before_integers(self, node: Node) -> bool:
        if not node.is_op("Conv", "ConvTranspose") or node in self._integer_nodes:
            return False
        user = node.outputs[0].only_user
        results = [*node.outputs, *(user.outputs if user and user.is_op("Relu", "Clip") else ())]
        return not self._quantized.isdisjoint(results)

    def _results(self, step: Step) -> list[Tensor]:
        rw, node = self._rw, step.node
        inputs = [self._stored(tensor) for tensor in step.inputs]
        if step.layer:
            return [self._convolution(step, step.layer, inputs[0])]
        if step.gate:
            return [rw.op("Mul", inputs[0], self._gate(step.gate, step.inputs[0], inputs[0]))]
        if step.role is Role.SQUEEZE:
            return [rw.op("GlobalAveragePool", inputs[0])]
        others = [tensor if tensor.name else None for tensor in node.inputs[len(inputs) :]]
        return rw.ops(node.op, *inputs, *others, outputs=len(step.outputs), opset=node.opset, **node.attrs)

    def _convolution(self, step: Step, layer: Layer, x: Tensor) -> Tensor:
        plan, builder, output = self._plans[layer], self._builder, step.outputs[0]
        scales = self._activations[output].channel_scales if output in self._placement.written else None
        bias: Tensor | Array | None = plan.bias
        if plan.bias is not None and builder.target.integer_results:
            divisor = np.float32(1) if scales is None else scales
            unit = plan.weight.scale.ravel() / divisor * self._activations[step.inputs[0]].affine.scale
            bias = builder.integer_bias(plan.bias / divisor, unit)
        result = self._rw.rebuild(layer.node, x, builder.dequantized(layer, plan.weight, scales), bias)
        assert result.producer is not None
        norms = np.linalg.norm(plan.weight.sample(), axis=1).ravel()
        noise = norms * self._activations[step.inputs[0]].affine.scale / math.sqrt(12)
        self.rewritten[layer.index] = Rewritten(result.producer, scales, noise)
        return result

    def _gate(self, gate: Gate, tensor: Tensor, x: Tensor) -> Tensor:
        """A hard gate needs no operator of its own: quantizing to [0, 1] clips its line."""
        if gate.offset is not None:
            return self._builder.requantized(self._line(gate, tensor, x), _UNIT_RANGE)
        if self._activations[tensor].channel_scales is not None or gate.slope != 1:
            x = self._builder.requantized(self._line(gate, tensor, x), _SIGMOID_RANGE)
        return self._builder.requantized(self._rw.op("Sigmoid", x), _UNIT_RANGE)

    def _line(self, gate: Gate, tensor: Tensor, x: Tensor) -> Tensor:
        """slope * x + offset in real units, as a depthwise convolution: no other integer kernel scales each channel."""
        activation, channels, axes = self._activations[tensor], channels_of(tensor), tensor.info.rank - 2
        assert channels is not None
        scales = np.ones(channels, FLOAT32) if activation.channel_scales is None else activation.channel_scales
        step = scales * np.float32(gate.slope / 127)
        codes = np.full((channels, 1, *[1] * axes), 127, INT8)
        unit = step * activation.affine.scale
        # An offset that no int32 holds in these units needs a coarser weight. Such a channel hardly moves its gate.
        coarser = np.maximum(np.ceil((gate.offset or 0) / unit / 2**30), 1).astype(FLOAT32)
        codes = np.rint(codes / coarser.reshape(-1, 1, *[1] * axes)).astype(INT8)
        weight = self._rw.op("DequantizeLinear", codes, step * coarser, np.zeros(channels, INT8), axis=0)
        offsets = np.full(channels, gate.offset or 0, FLOAT32)
        bias = self._builder.integer_bias(offsets, step * coarser * activation.affine.scale) if gate.offset else None
        return self._rw.op("Conv", x, weight, bias, group=channels, kernel_shape=[1] * axes)


def _along_channels(scales: Array, tensor: Tensor) -> Array:
    return scales.astype(FLOAT32).reshape(-1, *[1] * (tensor.info.rank - 2))
