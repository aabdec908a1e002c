"""Nodes and constants that every kind of layer needs. Quantized arithmetic is float32 whatever the model's type."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping

import numpy as np

from onnx_opt.passes.quantize.formats.affine import Affine
from onnx_opt.passes.quantize.formats.rounded import Rounded
from onnx_opt.passes.quantize.layers import Kind, Layer
from onnx_opt.passes.quantize.plans import Plan
from onnx_opt.passes.quantize.targets import BlockScales, Target
from onnx_opt.rewriter import Constant, Graph, Rewriter, Tensor
from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.dtypes import FLOAT32, INT32, Array, DType


class Builder:
    """Makes each node and constant only once."""

    def __init__(self, rw: Rewriter, plans: Mapping[Layer, Plan], target: Target) -> None:
        self.rw = rw
        self.target = target
        self._made: dict[Hashable, Tensor] = {}
        self._tables = {plan.weight: layer for layer, plan in plans.items() if layer.kind is Kind.TABLE}
        self._graphs: dict[Rounded, set[Graph | None]] = defaultdict(set)
        for layer, plan in plans.items():
            for piece in plan.pieces:
                self._graphs[piece].add(layer.node.graph)

    def once(self, key: Hashable, make: Callable[[], Tensor]) -> Tensor:
        """A node's result can be reused only in the graph that holds the node."""
        key = self.rw.graph, key
        made = self._made.get(key)
        if made is None or not (isinstance(made, Constant) or made.producer):
            made = self._made[key] = make()
        return made

    def constant(self, layer: Layer, rounded: Rounded, role: str, make: Callable[[], Array]) -> Tensor:
        if (rounded, role) not in self._made:
            self._made[rounded, role] = Constant(f"{layer.weight.name}_{role}", make())
        return self._made[rounded, role]

    def cast(self, x: Tensor, dtype: DType | None) -> Tensor:
        if dtype is None or dtype == x.dtype:
            return x
        return self.once((x, dtype), lambda: self.rw.op("Cast", x, to=dtypes.to_onnx(dtype)))

    def requantized(self, x: Tensor, affine: Affine) -> Tensor:
        """`x` rounded to the range's steps, in float32."""

        def make() -> Tensor:
            scale, zero_point = self.rw.constant(affine.scale), self.rw.constant(affine.zero_point)
            integers = self.rw.op("QuantizeLinear", self.cast(x, FLOAT32), scale, zero_point)
            return self.rw.op("DequantizeLinear", integers, scale, zero_point)

        return self.once((x, affine), make)

    def codes(self, layer: Layer, rounded: Rounded) -> Tensor:
        owner = self._tables.get(rounded, layer)
        codes = self.constant(owner, rounded, "quantized", lambda: owner.stored(rounded.codes))
        return codes if owner.kind is layer.kind else self.rw.op("Transpose", codes, perm=[1, 0])

    def dequantized(self, layer: Layer, rounded: Rounded, output_scales: Array | None = None) -> Tensor:
        """The weight from a DequantizeLinear, with each output divided by its scale."""
        if rounded.grid.block:
            return self._from_blocks(layer, rounded)
        if rounded.grid.has_one_scale:
            return self._dequantize(layer, rounded, self.codes(layer, rounded), rounded.scale.reshape(()), None)
        scales = rounded.scale.ravel() if output_scales is None else rounded.scale.ravel() / output_scales
        owner = self._tables.get(rounded)
        if owner and not self.target.integer_tables:
            codes = self.codes(owner, rounded)
            table = self.once((rounded, "table"), lambda: self._dequantize(owner, rounded, codes, scales, 0))
            return table if layer.kind is Kind.TABLE else self.rw.op("Transpose", table, perm=[1, 0])
        if layer.kind is Kind.PRODUCT and not owner and len(self._graphs[rounded]) > 1:
            return self._from_outer_graph(layer, rounded, scales, np.zeros(scales.shape, rounded.grid.dtype), axis=1)
        axis = 0 if layer.kind is Kind.CONV else layer.axis
        own_scales = output_scales is not None
        return self._dequantize(layer, rounded, self.codes(layer, rounded), scales, axis, own_scales=own_scales)

    def unpacked(self, layer: Layer, rounded: Rounded) -> Tensor:
        """The weight for a node that has no integer kernel, in the form that costs the target least."""
        if not self.target.unpacks_casts:
            return self.dequantized(layer, rounded)
        axis = 0 if layer.kind is Kind.CONV else layer.axis
        shape = [-1 if each == axis else 1 for each in range(len(layer.weight.shape))]
        scale = self.constant(layer, rounded, "scale", lambda: rounded.scale.reshape(shape))
        return self.rw.op("Mul", self.cast(self.codes(layer, rounded), FLOAT32), scale)

    def integer_bias(self, bias: Array, scale: Array) -> Tensor:
        """A bias in the units of the int32 sum, as ONNX Runtime's kernels need it."""
        limits = np.iinfo(INT32)
        levels = np.rint(bias / scale.astype(np.float64)).clip(limits.min, limits.max)
        return self.rw.op("DequantizeLinear", levels.astype(INT32), scale, axis=0)

    def _dequantize(
        self, layer: Layer, rounded: Rounded, codes: Tensor, scales: Array, axis: int | None, own_scales: bool = False
    ) -> Tensor:
        scale = self.rw.constant(scales) if own_scales else self.constant(layer, rounded, "scale", lambda: scales)
        zero_point = self.constant(layer, rounded, "zero_point", lambda: np.zeros(scales.shape, rounded.grid.dtype))
        return self.rw.op("DequantizeLinear", codes, scale, zero_point, axis=axis)

    def _from_blocks(self, layer: Layer, rounded: Rounded) -> Tensor:
        scales = rounded.scale[0]
        zero_points = None if rounded.zero_point is None else rounded.zero_point[0]
        if len(self._graphs[rounded]) > 1:
            return self._from_outer_graph(layer, rounded, scales, zero_points, axis=0, block_size=rounded.grid.block)
        scale = self._block_scale(layer, self.constant(layer, rounded, "scale", lambda: scales))
        zero_point = None if zero_points is None else self.constant(layer, rounded, "zero_point", lambda: zero_points)
        codes = self.codes(layer, rounded)
        return self.rw.op("DequantizeLinear", codes, scale, zero_point, axis=0, block_size=rounded.grid.block)

    def _block_scale(self, layer: Layer, scale: Tensor) -> Tensor:
        return self.cast(scale, layer.dtype) if self.target.block_scales is BlockScales.CAST_SCALES else scale

    def _from_outer_graph(
        self,
        layer: Layer,
        rounded: Rounded,
        scales: Array,
        zero_points: Array | None,
        *,
        axis: int,
        block_size: int = 0,
    ) -> Tensor:
        """A product's weight that several graphs read is stored once, in the outermost.

        ONNX Runtime fails to load a weight-only product whose constants lie in another graph. So each graph has its own
        scales and zero points, and reads the codes through a Transpose, which ONNX Runtime folds into a local constant.
        """
        rw = self.rw
        if self.target.integer_tables:
            stored = self.constant(layer, rounded, "quantized", lambda: np.ascontiguousarray(rounded.codes[0].T))
            codes = rw.op("Transpose", stored, perm=[1, 0])
        else:
            codes = self.once((rounded, "own codes"), lambda: rw.constant(rounded.codes[0]))
        scale = self.once((rounded, "own scale"), lambda: rw.constant(scales))
        zero_point = None if zero_points is None else self.once((rounded, "own zero"), lambda: rw.constant(zero_points))
        scale = self._block_scale(layer, scale) if block_size else scale
        return rw.op("DequantizeLinear", codes, scale, zero_point, axis=axis, block_size=block_size or None)
