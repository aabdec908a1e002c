"""Reads arithmetic by its meaning, so that one rule covers every order in which an exporter writes it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Concatenate, NoReturn, ParamSpec

import numpy as np

from onnx_opt.passes.simplify.forms import producer
from onnx_opt.rewriter import Constant, Node, Rewriter, Tensor
from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.dtypes import Array, DType

# The fused operators keep their parameters as float32 attributes, which would cost float64 its precision.
FUSED_TYPES = (dtypes.FLOAT32, dtypes.FLOAT16, dtypes.BFLOAT16)
# Exporters write constants such as sqrt(2) with six digits.
_DIGITS = 1e-5
_LONGEST_CHAIN = 8

P = ParamSpec("P")


class MismatchError(Exception):
    """A precondition of a fusion does not hold. The message says which."""


def refuse(reason: str) -> NoReturn:
    raise MismatchError(reason)


def declining(build: Callable[Concatenate[Rewriter, P], Any]) -> Callable[Concatenate[Rewriter, P], Any]:
    """Let a rule, and whatever it calls, decline by `refuse`."""

    @functools.wraps(build)
    def guarded(rw: Rewriter, /, *args: P.args, **captures: P.kwargs) -> Any:
        try:
            return build(rw, *args, **captures)
        except MismatchError as reason:
            return rw.decline(str(reason))

    return guarded


def is_private(tensor: Tensor) -> bool:
    """Whether one node alone reads the tensor, so that fusing that node removes it."""
    return not tensor.is_output and all(user is tensor.outputs[0] for user in tensor.outputs)


def fused_type(tensor: Tensor) -> DType:
    if tensor.dtype is None or tensor.dtype not in FUSED_TYPES:
        refuse("only float32, float16 and bfloat16 are fused")
    return tensor.dtype


def scalar(tensor: Tensor, beside: Tensor | None = None) -> float | None:
    """The value of a constant with one element, unless broadcasting it would add axes to `beside`."""
    if not isinstance(tensor, Constant) or tensor.size != 1 or tensor.dtype == dtypes.STRING:
        return None
    if beside is not None and len(tensor.shape) > len(beside.shape or ()):
        return None
    return float(tensor.values.item())


def literal(value: float, like: Tensor) -> Array:
    return np.array(value, like.dtype)


def is_close(found: float, wanted: float, like: Tensor) -> bool:
    """Whether two coefficients are equal, up to the rounding of a few constants of this tensor's type."""
    return math.isclose(found, wanted, rel_tol=max(_DIGITS, 2 * float(dtypes.limits(fused_type(like)).eps)))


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


def is_polynomial(rw: Rewriter, tensor: Tensor, x: Tensor, *wanted: float) -> bool:
    """Whether the tensor is the polynomial in `x` with these coefficients, lowest first."""
    found = polynomial(rw, tensor, x)
    padded = [*wanted, 0.0, 0.0, 0.0]
    return found is not None and all(is_close(a, b, x) for a, b in zip(found, padded, strict=False))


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


def reduced_axes(node: Node) -> tuple[int, ...] | None:
    """The sorted axes of a reduction that keeps its dimensions, if they are known."""
    shape, given = node.inputs[0].shape, node.input(1)
    if not shape or not node.attrs.get("keepdims", 1) or (given and not isinstance(given, Constant)):
        return None
    axes = given.values.ravel().tolist() if given else node.attrs.get("axes", [])
    if not axes:
        return None if node.attrs.get("noop_with_empty_axes") else tuple(range(len(shape)))
    return tuple(sorted({axis % len(shape) for axis in axes}))


def _product(polynomials: list[Array]) -> Array | None:
    result: Array = functools.reduce(np.convolve, polynomials)
    return None if result[4:].any() else result[:4]
