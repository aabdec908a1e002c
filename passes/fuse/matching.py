"""What the fusions share: how they decline, and when two coefficients count as equal."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, Concatenate, NoReturn, ParamSpec

import numpy as np

from onnx_opt.passes.analysis.affine import polynomial
from onnx_opt.passes.simplify.forms import axes_of
from onnx_opt.rewriter import Node, Rewriter, Tensor
from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.dtypes import Array, DType

# The fused operators keep their parameters as float32 attributes, which would cost float64 its precision.
FUSED_TYPES = (dtypes.FLOAT32, dtypes.FLOAT16, dtypes.BFLOAT16)
# Exporters write constants such as sqrt(2) with six digits.
_DIGITS = 1e-5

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


def fused_type(tensor: Tensor) -> DType:
    if tensor.dtype is None or tensor.dtype not in FUSED_TYPES:
        refuse("only float32, float16 and bfloat16 are fused")
    return tensor.dtype


def literal(value: float, like: Tensor) -> Array:
    return np.array(value, like.dtype)


def is_close(found: float, wanted: float, like: Tensor) -> bool:
    """Whether two coefficients are equal, up to the rounding of a few constants of this tensor's type."""
    return math.isclose(found, wanted, rel_tol=max(_DIGITS, 2 * float(dtypes.limits(fused_type(like)).eps)))


def is_polynomial(rw: Rewriter, tensor: Tensor, x: Tensor, *wanted: float) -> bool:
    """Whether the tensor is the polynomial in `x` with these coefficients, lowest first."""
    found = polynomial(rw, tensor, x)
    padded = [*wanted, 0.0, 0.0, 0.0]
    return found is not None and all(is_close(a, b, x) for a, b in zip(found, padded, strict=False))


def reduced_axes(node: Node) -> tuple[int, ...] | None:
    """The sorted axes of a reduction that keeps its dimensions, if they are known."""
    axes = axes_of(node) if node.attrs.get("keepdims", 1) else None
    return None if axes is None else tuple(axes)
