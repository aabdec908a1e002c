"""Moves a constant factor along the graph until a weight takes it in."""

from __future__ import annotations

import numpy as np

from onnx_opt.passes.analysis.sensitivity import rounding_matters
from onnx_opt.passes.simplify import forms, layers, weights
from onnx_opt.rewriter import Const, Constant, Node, Op, Rewriter, RuleSet, Tensor, rule
from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.dtypes import Array

_FARTHEST = 8


def _absorb(rw: Rewriter, x: Tensor, factor: Array, depth: int = _FARTHEST) -> Tensor | None:
    """`x * factor` by no more nodes than `x` takes. The factor is one number, or one for each column."""
    if factor.size > 1 and (x.shape or ())[-1:] != (factor.size,) and not (isinstance(x, Constant) and x.size == 1):
        return None
    if isinstance(x, Constant):
        values = weights.scaled(x.values, factor.reshape(-1) if factor.size > 1 else factor.reshape(()))
        return None if values is None else rw.constant(values)
    node = x.producer
    if node is None or not depth or not forms.sole_producer(rw, x, node.op):
        return None
    if node.op == "Split":
        return _absorb_in_part(rw, node, x, factor, depth - 1)
    if node.op in layers.LAYERS and (factor.size == 1 or node.op == "Gemm"):
        return layers.rescaled_layer(rw, node, factor, np.zeros(1))
    for positions in _carriers(node, factor):
        inputs: list[Tensor | None] = list(node.inputs)
        for position in positions:
            operand = node.inputs[position]
            if isinstance(operand, Constant) and not weights.is_float_weight(operand, rw):
                break
            inputs[position] = _absorb(rw, operand, factor, depth - 1)
            if inputs[position] is None:
                break
        else:
            return rw.rebuild(node, *inputs)
    return None


def _carriers(node: Node, factor: Array) -> list[list[int]]:
    """The choices of inputs that, all scaled, scale the node's result. Constants come first: they cost no search."""
    constants = [at for at, x in enumerate(node.inputs) if isinstance(x, Constant)]
    if node.op in (*forms.VIEWS, "Transpose"):
        return [[0]] if factor.size == 1 else []
    if node.op == "Mul":
        return [[at] for at in constants]
    if node.op in ("Add", "Sub"):
        return [[at, 1 - at] for at in constants]
    if node.op == "MatMul":
        matrix = 1 in constants and len(node.inputs[1].info.dims) > 1
        return [[0], [1]] if factor.size == 1 and not constants else [[1]] if matrix else []
    affine = list(range(1, len(node.inputs)))
    return [affine] if node.op in forms.NORMS and len(node.outputs) == 1 and constants == affine else []


def _absorb_in_part(rw: Rewriter, split: Node, part: Tensor, factor: Array, depth: int) -> Tensor | None:
    """Scale the columns that become one part of a Split, as the queries are of a joint projection."""
    whole, sizes = split.inputs[0], [(y.shape or (None,))[-1] for y in split.outputs]
    if whole.shape is None or forms.axis_of(split) != len(whole.shape) - 1 or factor.size != 1:
        return None
    if not all(isinstance(size, int) for size in sizes):
        return None
    columns = np.repeat([factor.item() if y is part else 1.0 for y in split.outputs], np.array(sizes))
    if (scaled := _absorb(rw, whole, columns, depth)) is None:
        return None
    parts = dict(
        zip(split.outputs, forms.split(rw, scaled, len(whole.shape) - 1, np.array(sizes).tolist()), strict=True)
    )
    for old, new in parts.items():
        if old is not part and old.is_used:
            rw.replace(old, new)
    return parts[part]


def _may_move(x: Tensor, factor: Array) -> bool:
    """In 16 bits, scaling up earlier or scaling down later may overflow, so only scaling down moves, and upstream."""
    if not dtypes.is_float(x.dtype) or x.dtype is None:
        return False
    return x.dtype.itemsize >= 4 or bool((np.abs(factor) <= 1).all())


def _ends_activation(x: Tensor, depth: int = 3) -> bool:
    """Whether this is Gelu but for its last factor. Runtimes fuse Gelu only with that factor in place."""
    node = x.producer
    if node is None or not depth or not node.is_op("Mul", "Add", "Erf", "Tanh"):
        return False
    return node.is_op("Erf", "Tanh") or any(_ends_activation(operand, depth - 1) for operand in node.inputs)


@rule(Op(("Mul", "Div"), "x", Const("c"), name="node"), exact=False)
def fold_scale_upstream(rw: Rewriter, node: Node, x: Tensor, c: Constant) -> Tensor | None:
    if x.only_user is None or not dtypes.is_float(c.dtype):
        return None
    values = weights.along(c, x.shape, -1) if x.shape else None
    factor = None if values is None else layers.factor_of(node, values)
    if factor is None or not _may_move(x, factor):
        return None
    if rounding_matters(rw, node.outputs[0]):
        return rw.decline("the rounding could matter")
    return _absorb(rw, x, factor)


@rule(Op(("MatMul", "Gemm", "Conv"), "a", "b", ..., name="node"), exact=False)
def fold_scale_across_product(rw: Rewriter, node: Node) -> Tensor | None:
    """(a * c) @ b == a @ (b * c)."""
    for position in (0, 1):
        scaling, other = forms.sole_producer(rw, node.inputs[position], "Mul", "Div"), node.inputs[1 - position]
        if scaling is None or other.dtype is None or other.dtype.itemsize < 4 or not dtypes.is_float(other.dtype):
            continue
        x, c = (
            scaling.inputs if isinstance(scaling.inputs[1], Constant) or scaling.op == "Div" else scaling.inputs[::-1]
        )
        if not isinstance(c, Constant) or c.size != 1 or not forms.fits_within(c.shape, x.shape) or _ends_activation(x):
            continue
        if isinstance(other, Constant) and not weights.is_float_weight(other, rw):
            return rw.decline("the weight is shared")
        factor = layers.factor_of(scaling, c.values)
        if not layers.keeps_answer(rw, node.outputs[0], other, factor, np.zeros(1)):
            return rw.decline("the rounding could matter")
        if (scaled := _absorb(rw, other, factor)) is not None:
            return rw.rebuild(node, *((x, scaled) if position == 0 else (scaled, x)), *node.inputs[2:])
    return None


@rule(Op("Mul", Op("Cast", Op("ConvInteger", ..., name="conv"), single_use=True), "scale"), since=10)
def dequantize_integer_conv(rw: Rewriter, conv: Node, scale: Tensor) -> Tensor | None:
    """Cast and scale the sums of a ConvInteger by one DequantizeLinear."""
    if scale.shape != () or scale.dtype is None or scale.dtype != dtypes.FLOAT32 or rw.options.for_runtime:
        return None
    return rw.op("DequantizeLinear", conv.outputs[0], scale)


fold_scales = RuleSet(
    "fold-scales", "Move constant factors into the nearest weights.", [fold_scale_upstream, fold_scale_across_product]
)
