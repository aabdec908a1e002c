"""Reads arithmetic with numbers by its meaning, so that one rule covers every order in which an exporter writes it."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import numpy as np

from onnx_opt.passes.analysis.producers import is_private, producer
from onnx_opt.rewriter import Constant, Rewriter, Tensor
from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.dtypes import Array

_LONGEST_CHAIN = 8


def scalar(tensor: Tensor, beside: Tensor | None = None) -> float | None:
    """The value of a constant with one element, unless broadcasting it would add axes to `beside`."""
    if not isinstance(tensor, Constant) or tensor.size != 1 or tensor.dtype == dtypes.STRING:
        return None
    if beside is not None and len(tensor.shape) > len(beside.shape or ()):
        return None
    return float(tensor.values.item())


@dataclass(frozen=True)
class Affine:
    """`scale * x + shift`."""

    x: Tensor
    scale: float = 1.0
    shift: float = 0.0


def affine_step(rw: Rewriter, tensor: Tensor) -> Affine | None:
    """The tensor in terms of its producer's input, if the producer is arithmetic with one finite number."""
    node = producer(rw, tensor, "Add", "Sub", "Mul", "Div", "Neg")
    if node is None or not dtypes.is_float(tensor.dtype):
        return None
    if node.op == "Neg":
        return Affine(node.inputs[0], -1.0)
    left, right = node.inputs
    if (value := scalar(right, left)) and math.isfinite(value):
        scale, shift = {"Add": (1, value), "Sub": (1, -value), "Mul": (value, 0), "Div": (1 / value, 0)}[node.op]
        return Affine(left, scale, shift)
    if node.op != "Div" and (value := scalar(left, right)) and math.isfinite(value):
        scale, shift = {"Add": (1, value), "Sub": (-1, value), "Mul": (value, 0)}[node.op]
        return Affine(right, scale, shift)
    return None


def affine(rw: Rewriter, tensor: Tensor, *, private: bool = False) -> Affine:
    """Look through arithmetic with numbers; with `private`, only through results that nothing else reads."""
    result = Affine(tensor)
    for _ in range(_LONGEST_CHAIN):
        step = affine_step(rw, result.x)
        if step is None or (private and result.x is not tensor and not is_private(result.x)):
            break
        result = Affine(step.x, result.scale * step.scale, result.scale * step.shift + result.shift)
    return result


def polynomial(rw: Rewriter, tensor: Tensor, x: Tensor, depth: int = _LONGEST_CHAIN) -> Array | None:
    """The coefficients, lowest first, of the tensor as a polynomial in `x` of at most third degree."""
    if tensor is x:
        return np.array([0.0, 1.0, 0.0, 0.0])
    if depth == 0:
        return None
    if step := affine_step(rw, tensor):
        inner = polynomial(rw, step.x, x, depth - 1)
        return None if inner is None else inner * step.scale + [step.shift, 0, 0, 0]
    node = producer(rw, tensor, "Add", "Sub", "Mul", "Pow")
    if node is None or (left := polynomial(rw, node.inputs[0], x, depth - 1)) is None:
        return None
    if node.op == "Pow":
        power = scalar(node.inputs[1], x)
        return _product([left] * int(power)) if power is not None and power in (1, 2, 3) else None
    if (right := polynomial(rw, node.inputs[1], x, depth - 1)) is None:
        return None
    return _product([left, right]) if node.op == "Mul" else left + right if node.op == "Add" else left - right


def factors(rw: Rewriter, product: Tensor) -> tuple[float, list[Tensor]]:
    """A number and tensors whose product is `product`. Partial products that others read stay whole."""
    coefficient, found, pending = 1.0, [], [product]
    for _ in range(2 * _LONGEST_CHAIN):
        if not pending:
            break
        tensor = pending.pop()
        inside = tensor is product or tensor.only_user is not None
        if inside and (step := affine_step(rw, tensor)) and not step.shift:
            coefficient *= step.scale
            pending.append(step.x)
        elif inside and (node := producer(rw, tensor, "Mul")):
            pending += reversed(node.inputs)
        else:
            found.append(tensor)
    return coefficient, found + pending


def _product(polynomials: list[Array]) -> Array | None:
    result: Array = functools.reduce(np.convolve, polynomials)
    return None if result[4:].any() else result[:4]
