"""Products of quantized floats. Weights stay packed in memory, and are unpacked where they are multiplied."""

from __future__ import annotations

from typing import Any

from onnx_opt.rewriter.ir import dims
from onnx_opt.rewriter.ir.dims import Shape
from onnx_opt.rewriter.ir.dtypes import FLOAT32
from onnx_opt.runtime.cuda.ir import movement
from onnx_opt.runtime.cuda.ir.expressions import (
    FLOAT8S,
    Apply,
    Expr,
    Gather,
    Iota,
    Load,
    Scalar,
    without_float_casts,
)
from onnx_opt.runtime.cuda.ir.sizes import divides, fixed
from onnx_opt.runtime.cuda.ir.weights import is_weight, repacked

_INNER = 2


def dequantized(codes: Expr, scale: Expr, zero: Expr) -> Expr:
    """One function for `(codes - zero) * scale`, which a product recognizes. All three have one shape."""
    return Apply("dequantize", FLOAT32, codes, scale, zero)


def in_blocks(values: Expr, axis: int, block: int, shape: Shape) -> Expr:
    """Each of `values` repeated for `block` elements along `axis`."""
    places: list[Expr] = [*movement.coordinates(shape, movement.identity(len(shape)), [0] * len(shape))]
    places[axis] = Apply("floor_divide", Iota.dtype, places[axis], Scalar(block, Iota.dtype, shape))
    return Gather(values, shape, places)


def packed_weight(b: Expr) -> Expr | None:
    """If `b`, which is [1, N, K], is a dequantized weight: the same as [1, N, blocks, block], laid out along K."""
    b = without_float_casts(b)
    if not isinstance(b, Apply) or b.function != "dequantize" or not dims.is_static(b.shape):
        return None
    block = min(_block_size(operand) for operand in b.operands[1:])
    if not block or not divides(8, block) or b.shape[_INNER] % block:
        return None
    shape = (*b.shape[:_INNER], b.shape[_INNER] // block, block)
    codes, scale, zero = (_along_inner(b.operands[0]), *(_per_block(each, block) for each in b.operands[1:]))
    if codes is None or scale is None or zero is None:
        return None
    axes = movement.identity(len(b.shape))
    spread = [movement.remap(each, shape, [*axes, None]) for each in (scale, zero)]
    return dequantized(movement.remap(codes, shape, [*axes[:_INNER], (_INNER, block), (_INNER, 1)]), *spread)


def float8_factors(operand: Expr) -> tuple[Expr, Expr] | None:
    """The codes and the scale, if `operand` is a dequantized float8 whose scale is constant along the last axis."""
    operand = without_float_casts(operand)
    if not isinstance(operand, Apply) or operand.function != "dequantize":
        return None
    codes, scale, zero = operand.operands
    plain = isinstance(zero, Scalar) and zero.value == 0 and not scale.axes >> (len(operand.shape) - 1)
    return (codes, movement.narrow(scale, len(scale.shape) - 1, 0, 1)) if plain and codes.dtype == FLOAT8S[0] else None


def _block_size(values: Expr) -> int:
    """How many neighbours along the inner axis share a value; 0 if that is not evident."""
    if not values.axes >> _INNER & 1:
        return fixed(values.shape[_INNER])
    for place in values.coordinates if isinstance(values, Gather) else ():
        if isinstance(place, Apply) and place.function == "floor_divide":
            position: Any = place.operands[0]
            block: Any = place.operands[1]
            if position.strides == (0, 0, 1) and position.offset % block.value == 0:
                return int(block.value)
    return 0


def _per_block(values: Expr, block: int) -> Expr | None:
    shape = (*values.shape[:_INNER], values.shape[_INNER] // block)
    values = movement.remap(values, shape, [*movement.identity(_INNER), (_INNER, block)])
    if isinstance(values, Gather):
        values = movement.resolved(Gather(values.source, shape, [_divided(place) for place in values.coordinates]))
    return values if isinstance(values, Scalar) else _along_inner(values)


def _divided(place: Expr) -> Expr:
    if not isinstance(place, Apply):
        return place
    position: Any = place.operands[0]
    block: Any = place.operands[1]
    return Iota(place.shape, [stride // block.value for stride in position.strides], position.offset // block.value)


def _along_inner(weight: Expr) -> Load | None:
    if not isinstance(weight, Load) or not is_weight(weight):
        return None
    return repacked(weight, "packed", weight.dtype, weight.shape, lambda values: values)
