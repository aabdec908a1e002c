"""Finds the nodes whose weights can be quantized, and shows every weight as matrices."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum

import numpy as np

from onnx_opt.rewriter import Constant, Graph, Node, Tensor, Variable
from onnx_opt.rewriter.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, Array

_FLOATS = (FLOAT32, FLOAT16, BFLOAT16)


class Kind(Enum):
    PRODUCT = "product"
    CONV = "convolution"
    CONV_TRANSPOSE = "transposed convolution"
    TABLE = "embedding table"


@dataclass(frozen=True, eq=False)
class Layer:
    """A node with a constant float weight."""

    index: int
    """Its position among the model's layers, which is the same in every copy and at every opset."""
    kind: Kind
    node: Node
    weight: Constant
    transposed: bool = False
    """A product's weight is stored as [outputs, inputs]."""
    bias: Constant | None = None
    """One value for each output channel."""
    bias_add: Node | None = None
    """The Add that holds a MatMul's bias."""
    is_tied: bool = False
    """The weight is also an embedding table."""

    @property
    def name(self) -> str:
        return self.node.name or self.node.outputs[0].name

    @property
    def x(self) -> Tensor:
        return self.node.inputs[1 if self.kind is Kind.TABLE else 0]

    @property
    def last(self) -> Node:
        """The node that writes the layer's result."""
        return self.bias_add or self.node

    @property
    def groups(self) -> int:
        return int(self.node.attrs.get("group", 1))

    @property
    def is_depthwise(self) -> bool:
        return self.kind is Kind.CONV and self.groups > 1 and self.weight.shape[1] == 1

    @property
    def weight_key(self) -> tuple[object, ...]:
        """Equal for layers that have the same matrices."""
        return self.weight, self.kind, self.transposed, self.groups, self.node.attrs.get("alpha", 1.0)

    def matrices(self) -> Array:
        """The weight in float32 as [groups, inputs, outputs]. A convolution's inputs are its taps, then channels."""
        values = self.weight.values.astype(FLOAT32, copy=False)
        if self.kind is Kind.CONV:
            return np.moveaxis(values, 1, -1).reshape(self.groups, len(values) // self.groups, -1).swapaxes(1, 2)
        if self.kind is Kind.CONV_TRANSPOSE:
            return np.moveaxis(values, 1, -1).reshape(1, -1, values.shape[1])
        if (alpha := self.node.attrs.get("alpha", 1.0)) != 1:
            values = values * np.float32(alpha)
        return (values.T if self.transposed or self.kind is Kind.TABLE else values)[None]

    def stored(self, matrices: Array) -> Array:
        """Matrices in the layout that the rewritten node reads. A product always reads [inputs, outputs]."""
        if self.kind is Kind.PRODUCT:
            return np.asarray(matrices[0])
        if self.kind is Kind.TABLE:
            return np.ascontiguousarray(matrices[0].T)
        first, second, *kernel = self.weight.shape
        rows = matrices.swapaxes(1, 2) if self.kind is Kind.CONV else matrices
        return np.ascontiguousarray(np.moveaxis(rows.reshape(first, *kernel, second), -1, 1))

    def bias_values(self) -> Array | None:
        if self.bias is None:
            return None
        return np.asarray(self.bias.values.astype(FLOAT32).ravel() * np.float32(self.node.attrs.get("beta", 1.0)))


def find_layers(graph: Graph) -> list[Layer]:
    """Every layer in order, those of subgraphs included."""
    layers: list[Layer] = []
    for node in graph.walk():
        if not node.domain and (layer := _layer_at(node, len(layers))):
            layers.append(layer)
    tables = {layer.weight for layer in layers if layer.kind is Kind.TABLE}
    return [replace(layer, is_tied=layer.weight in tables) for layer in layers]


def _layer_at(node: Node, index: int) -> Layer | None:
    if node.op in ("MatMul", "Gemm") and isinstance(node.inputs[0], Variable):
        return _product(node, index)
    if node.op in ("Conv", "ConvTranspose") and isinstance(node.inputs[0], Variable):
        weight, bias = _weight(node.inputs[1]), node.input(2)
        if weight and len(weight.shape) > 2 and node.op == "ConvTranspose":
            return Layer(index, Kind.CONV_TRANSPOSE, node, weight)
        if weight and len(weight.shape) > 2 and isinstance(bias, Constant | None):
            return Layer(index, Kind.CONV, node, weight, bias=bias)
    if node.op == "Gather" and node.attrs.get("axis", 0) in (0, -2):
        weight = _weight(node.inputs[0])
        if weight and len(weight.shape) == 2:
            return Layer(index, Kind.TABLE, node, weight)
    return None


def _product(node: Node, index: int) -> Layer | None:
    operand, transposed = node.inputs[1], bool(node.attrs.get("transB"))
    source = operand.producer
    if source and source.is_op("Transpose") and list(source.attrs.get("perm", (1, 0))) == [1, 0]:
        operand, transposed = source.inputs[0], not transposed
    weight = _weight(operand)
    if weight is None or len(weight.shape) != 2:
        return None
    outputs = weight.shape[0 if transposed else 1]
    if node.op == "Gemm":
        return Layer(index, Kind.PRODUCT, node, weight, transposed, _row(node.input(2), outputs, 2))
    add, rank = node.outputs[0].only_user, len(node.outputs[0].shape or (outputs,))
    if add and add.is_op("Add") and add.graph is node.graph:
        for tensor in add.inputs:
            if bias := _row(tensor, outputs, rank):
                return Layer(index, Kind.PRODUCT, node, weight, transposed, bias, add)
    return Layer(index, Kind.PRODUCT, node, weight, transposed)


def _weight(tensor: Tensor) -> Constant | None:
    return tensor if isinstance(tensor, Constant) and tensor.dtype in _FLOATS and tensor.size else None


def _row(tensor: Tensor | None, length: int, rank: int) -> Constant | None:
    """The tensor, if it is a finite constant that varies only along its last axis and adds no axis to `rank`."""
    if not isinstance(tensor, Constant) or tensor.shape[-1:] != (length,) or tensor.size != length:
        return None
    return tensor if len(tensor.shape) <= rank and np.isfinite(tensor.values).all() else None
