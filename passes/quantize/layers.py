"""Finds the nodes whose weights can be quantized, and shows every weight as matrices."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum

import numpy as np

from onnx_opt.rewriter import Constant, Graph, Node, Tensor, Variable
from onnx_opt.rewriter.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, Array, DType

FLOATS = (FLOAT32, FLOAT16, BFLOAT16)


class Kind(Enum):
    PRODUCT = "product"
    CONV = "convolution"
    CONV_TRANSPOSE = "transposed convolution"
    TABLE = "embedding table"
    OTHER = "other"
    """No target multiplies it as integers, but it can be stored as integers."""


@dataclass(frozen=True, eq=False)
class Layer:
    """A node with a constant float weight."""

    kind: Kind
    node: Node
    weight: Constant
    position: int = 1
    """The input of the node that the weight arrives at, perhaps through a Cast and a Transpose."""
    index: int = 0
    """Its place among the model's layers, which is the same in every copy and at every opset."""
    transposed: bool = False
    """A product's weight is stored as [outputs, inputs], or a table as [columns, rows]."""
    axis: int = 1
    """For other kinds than these and a convolution: the weight's axis that gets one scale for each index."""
    bias: Constant | None = None
    """One value for each output channel."""
    bias_add: Node | None = None
    """The Add that holds a MatMul's bias."""
    is_tied: bool = False
    """The weight is also an embedding table."""
    in_version_1: bool = True
    """Calibration files of version 1 know it."""

    @property
    def name(self) -> str:
        return self.node.name or next(tensor.name for tensor in self.node.outputs if tensor.name)

    @property
    def x(self) -> Tensor:
        return self.node.inputs[0 if self.position else min(1, len(self.node.inputs) - 1)]

    @property
    def dtype(self) -> DType:
        """The type that the node computes in."""
        dtype = self.node.inputs[self.position].dtype
        return self.weight.dtype if dtype is None else dtype

    @property
    def last(self) -> Node:
        """The node that writes the layer's result."""
        return self.bias_add or self.node

    @property
    def result(self) -> Tensor:
        return next((tensor for tensor in self.last.outputs if tensor.is_used), self.last.outputs[0])

    @property
    def groups(self) -> int:
        return int(self.node.attrs.get("group", 1))

    @property
    def is_depthwise(self) -> bool:
        return self.kind is Kind.CONV and self.groups > 1 and self.weight.shape[1] == 1

    @property
    def writes_columns(self) -> bool:
        """The weight is the first operand of a MatMul, so each column of the result is one sample's."""
        return self.kind is Kind.PRODUCT and self.node.op == "MatMul" and not self.position

    @property
    def reads_columns(self) -> bool:
        return self.writes_columns or bool(self.node.attrs.get("transA"))

    @property
    def weight_key(self) -> tuple[object, ...]:
        """Equal for layers that have the same matrices."""
        return self.weight, self.kind, self.transposed, self.axis, self.groups, self.node.attrs.get("alpha", 1.0)

    def matrices(self) -> Array:
        """The weight in float32 as [groups, inputs, outputs]. A convolution's inputs are its taps, then channels."""
        values = self.weight.values.astype(FLOAT32, copy=False)
        if self.kind is Kind.CONV:
            return np.moveaxis(values, 1, -1).reshape(self.groups, len(values) // self.groups, -1).swapaxes(1, 2)
        if self.kind is Kind.TABLE:
            return (values if self.transposed else values.T)[None]
        if self.kind is not Kind.PRODUCT:
            return np.moveaxis(values, self.axis, -1).reshape(1, -1, values.shape[self.axis])
        if (alpha := self.node.attrs.get("alpha", 1.0)) != 1:
            values = values * np.float32(alpha)
        return (values.T if self.transposed else values)[None]

    def stored(self, matrices: Array) -> Array:
        """Matrices in the layout that the rewritten node reads. A product always reads [inputs, outputs]."""
        if self.kind is Kind.PRODUCT:
            return np.asarray(matrices[0])
        if self.kind is Kind.TABLE:
            return np.ascontiguousarray(matrices[0].T)
        others = list(self.weight.shape)
        size = others.pop(self.axis)
        rows = matrices.swapaxes(1, 2) if self.kind is Kind.CONV else matrices
        return np.ascontiguousarray(np.moveaxis(rows.reshape(*others, size), -1, self.axis))

    def bias_values(self) -> Array | None:
        if self.bias is None:
            return None
        return np.asarray(self.bias.values.astype(FLOAT32).ravel() * np.float32(self.node.attrs.get("beta", 1.0)))

    def rows(self, x: Array) -> Array:
        """A product's input with its features along the last axis."""
        return x.swapaxes(-1, -2) if self.reads_columns else x


def find_layers(graph: Graph) -> list[Layer]:
    """Every layer, those of subgraphs included. Calibration files name layers by their index, so new kinds go last."""
    layers = [layer for node in graph.walk() if not node.domain for layer in _layers_at(node)]
    layers.sort(key=lambda layer: not layer.in_version_1)
    tables = {layer.weight for layer in layers if layer.kind is Kind.TABLE}
    return [replace(layer, index=index, is_tied=layer.weight in tables) for index, layer in enumerate(layers)]


def weight_positions(node: Node) -> tuple[int, ...]:
    """The inputs at which this operator takes weights."""
    if node.is_op("MatMul", "Gemm", "Einsum"):
        return tuple(range(len(node.inputs) if node.op == "Einsum" else 2))
    if node.is_op("LSTM", "GRU", "RNN"):
        return (1, 2)
    if node.is_op("Conv", "ConvTranspose", "DeformConv"):
        return (1,)
    return (0,) if node.is_op("Gather") else ()


@dataclass(frozen=True)
class _Source:
    """The constant behind an operand."""

    weight: Constant
    transposed: bool
    cast: bool

    @staticmethod
    def of(tensor: Tensor) -> _Source | None:
        transposed = cast = False
        while (node := tensor.producer) and tensor.dtype in FLOATS:
            if node.is_op("Transpose") and list(node.attrs.get("perm", (1, 0))) == [1, 0] and _is_matrix(tensor):
                transposed = not transposed
            elif node.is_op("Cast"):
                cast = True
            else:
                return None
            tensor = node.inputs[0]
        if isinstance(tensor, Constant) and tensor.dtype in FLOATS and tensor.size and len(tensor.shape) > 1:
            return _Source(tensor, transposed, cast)
        return None


def _layers_at(node: Node) -> Iterator[Layer]:
    for position in weight_positions(node):
        if source := _Source.of(node.inputs[position]):
            layer = _multiplied(node, position, source) or _table(node, source) or _other(node, position, source)
            yield replace(layer, in_version_1=False) if source.cast else layer


def _multiplied(node: Node, position: int, source: _Source) -> Layer | None:
    """A product or convolution of one variable and the weight."""
    if position > 1 or len(node.inputs) < 2 or not isinstance(node.inputs[1 - position], Variable):
        return None
    weight, bias = source.weight, node.input(2)
    if node.op == "ConvTranspose" and len(weight.shape) > 2:
        return Layer(Kind.CONV_TRANSPOSE, node, weight)
    if node.op == "Conv" and len(weight.shape) > 2 and isinstance(bias, Constant | None):
        return Layer(Kind.CONV, node, weight, bias=bias)
    if len(weight.shape) != 2:
        return None
    if node.op == "Gemm" and position:
        transposed = source.transposed != bool(node.attrs.get("transB"))
        bias = _row(bias, weight.shape[0 if transposed else 1], 2)
        return Layer(Kind.PRODUCT, node, weight, transposed=transposed, bias=bias)
    if node.op == "MatMul" and position:
        return _with_bias(Layer(Kind.PRODUCT, node, weight, transposed=source.transposed))
    if node.op == "MatMul" and len(node.inputs[1].shape or ()) > 1:
        return Layer(Kind.PRODUCT, node, weight, 0, transposed=not source.transposed, in_version_1=False)
    if node.op == "Einsum" and (summed := _summed_axis(node, position)) is not None:
        transposed = source.transposed != bool(summed)
        return _with_bias(Layer(Kind.PRODUCT, node, weight, position, transposed=transposed, in_version_1=False))
    return None


def _with_bias(layer: Layer) -> Layer:
    outputs, product = layer.weight.shape[0 if layer.transposed else 1], layer.node.outputs[0]
    add = product.only_user
    if add and add.is_op("Add") and add.graph is layer.node.graph:
        for tensor in add.inputs:
            if bias := _row(tensor, outputs, len(product.shape or (outputs,))):
                return replace(layer, bias=bias, bias_add=add)
    return layer


def _einsum_terms(node: Node) -> tuple[list[str], str | None]:
    """The operands' subscripts and the result's, if it is written out."""
    operands, arrow, result = re.sub(r"\s", "", node.attrs["equation"]).partition("->")
    return operands.split(","), result if arrow else None


def _summed_axis(node: Node, position: int) -> int | None:
    """The matrix's axis that is summed over, if the Einsum is a MatMul along the other operand's last axis."""
    terms, result = _einsum_terms(node)
    if len(terms) != 2 or len(terms[position]) != 2:
        return None
    weight, x = terms[position], terms[1 - position]
    letters = x.replace("...", "")
    for axis in (0, 1):
        summed, kept = weight[axis], weight[1 - axis]
        distinct = len(set(letters + kept)) == len(letters) + 1
        if distinct and x.endswith(summed) and result == x[:-1] + kept:
            return axis
    return None


def _table(node: Node, source: _Source) -> Layer | None:
    if node.op != "Gather" or node.attrs.get("axis", 0) not in (0, -2) or len(source.weight.shape) != 2:
        return None
    return Layer(Kind.TABLE, node, source.weight, 0, transposed=source.transposed, in_version_1=not source.transposed)


def _other(node: Node, position: int, source: _Source) -> Layer:
    """Scales go along an axis that the node does not sum over, so that each output has its own."""
    rank = len(source.weight.shape)
    if node.op == "MatMul":
        axis = rank - 1 if position else rank - 2
    elif node.op == "Gemm":
        axis = position ^ bool(node.attrs.get("transB" if position else "transA"))
    elif node.op == "Einsum":
        terms, result = _einsum_terms(node)
        kept = [axis for axis, letter in enumerate(terms[position][:rank]) if letter in (result or "")]
        axis = max(kept, key=source.weight.shape.__getitem__, default=0)
    elif node.op == "Gather":
        axis = node.attrs.get("axis", 0) % rank
    else:
        axis = 0 if node.op in ("Conv", "DeformConv") else 1
    axis = 1 - axis if source.transposed else axis
    return Layer(Kind.OTHER, node, source.weight, position, transposed=source.transposed, axis=axis, in_version_1=False)


def _row(tensor: Tensor | None, length: int, rank: int) -> Constant | None:
    """The tensor, if it is a finite constant that varies only along its last axis and adds no axis to `rank`."""
    if not isinstance(tensor, Constant) or tensor.shape[-1:] != (length,) or tensor.size != length:
        return None
    return tensor if len(tensor.shape) <= rank and np.isfinite(tensor.values).all() else None


def _is_matrix(tensor: Tensor) -> bool:
    return tensor.shape is not None and len(tensor.shape) == 2
