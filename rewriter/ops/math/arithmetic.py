"""Pointwise arithmetic, comparison and logic."""

import functools

import numpy as np

from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.info import Info
from onnx_opt.rewriter.ops.math.special import erf
from onnx_opt.rewriter.ops.registry import XP, ShapeRule, Value, operator
from onnx_opt.rewriter.ops.shape_rules import broadcasting, like_first, predicate


def _ufunc(name: str, function: str, shape: ShapeRule, *, since: int = 1, widen: bool = True) -> None:
    """Define an operator that is one function of the array library, folded over two or more inputs."""
    unary = shape is like_first or name in ("Not", "IsNaN")

    @operator(name, since=since, shape=shape, pointwise=True, widen=widen)
    def compute(xp: XP, *inputs: Value) -> Value:
        apply = getattr(xp, function)
        return apply(*inputs) if unary else functools.reduce(apply, inputs)


for _name in ("Abs", "Ceil", "Floor", "Exp", "Log", "Sqrt", "Sign", "Sin", "Cos", "Tan", "Sinh", "Cosh", "Tanh"):
    _ufunc(_name, _name.lower(), like_first)
for _name in ("Asin", "Acos", "Atan", "Asinh", "Acosh", "Atanh"):
    _ufunc(_name, "arc" + _name[1:].lower(), like_first)
for _name, _function in {
    "Neg": "negative",
    "Round": "rint",
    "BitwiseNot": "invert",
    "Log1p": "log1p",
    "Expm1": "expm1",
}.items():
    _ufunc(_name, _function, like_first)
for _name, _function in {"Not": "logical_not", "IsNaN": "isnan"}.items():
    _ufunc(_name, _function, predicate)
for _name, _function in {"Add": "add", "Sub": "subtract", "Mul": "multiply"}.items():
    _ufunc(_name, _function, broadcasting, since=7)
for _name, _function in {"Sum": "add", "Min": "minimum", "Max": "maximum"}.items():
    _ufunc(_name, _function, broadcasting)
for _name in ("And", "Or", "Xor"):
    _ufunc(_name, f"logical_{_name.lower()}", predicate, since=7)
    _ufunc(f"Bitwise{_name}", f"bitwise_{_name.lower()}", broadcasting)
for _name in ("Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual"):
    _ufunc(_name, _name.replace("Or", "_").lower(), predicate, since=7)


@operator("Div", since=7, shape=broadcasting, pointwise=True, widen=True)
def divide(xp: XP, a: Value, b: Value) -> Value:
    if dtypes.is_float(a.dtype):
        return a / b
    return (a - xp.fmod(a, b)) // b  # integers truncate toward zero


@operator("Mod", shape=broadcasting, pointwise=True, widen=True)
def modulo(xp: XP, a: Value, b: Value, *, fmod: int = 0) -> Value:
    return xp.fmod(a, b) if fmod else xp.remainder(a, b)


@operator("Pow", since=7, shape=broadcasting, pointwise=True, widen=True)
def power(xp: XP, base: Value, exponent: Value) -> Value:
    if dtypes.is_float(base.dtype):
        if xp is np and exponent.size == 1 and exponent.ndim <= base.ndim and exponent.item() in (2, 3, 4):
            return functools.reduce(np.multiply, [base] * int(exponent.item()))  # far faster than pow
        return xp.power(base, exponent.astype(base.dtype))
    if dtypes.is_float(exponent.dtype):
        return xp.power(base.astype(dtypes.FLOAT64), exponent.astype(dtypes.FLOAT64)).astype(base.dtype)
    whole = xp.power(base, xp.abs(exponent).astype(base.dtype))
    return xp.where((exponent < 0) & (xp.abs(base) != 1), 0, whole)


@operator("Reciprocal", shape=like_first, pointwise=True, widen=True)
def reciprocal(xp: XP, x: Value) -> Value:
    return 1 / x


@operator("Erf", shape=like_first, pointwise=True, widen=True)
def error_function(xp: XP, x: Value) -> Value:
    return erf(xp, x) if dtypes.is_float(x.dtype) else erf(xp, x.astype(dtypes.FLOAT64)).astype(x.dtype)


@operator("Mean", shape=broadcasting, pointwise=True, widen=True)
def mean(xp: XP, *inputs: Value) -> Value:
    return functools.reduce(xp.add, inputs) / len(inputs)


@operator("IsInf", shape=predicate, pointwise=True, widen=True)
def is_inf(xp: XP, x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    return xp.isinf(x) & xp.where(x < 0, bool(detect_negative), bool(detect_positive))


@operator("BitShift", shape=broadcasting, pointwise=True)
def bit_shift(xp: XP, x: Value, amount: Value, *, direction: str) -> Value:
    width = 8 * x.dtype.itemsize
    is_inside = (amount >= 0) & (amount < width)  # other amounts are undefined in C, and shift everything out here
    if direction == "LEFT":
        return xp.where(is_inside, xp.left_shift(x, amount), 0)
    sign = xp.right_shift(x, width - 1) if x.dtype.kind == "i" else 0
    return xp.where(is_inside, xp.right_shift(x, amount), sign)


def _where_shape(condition: Info, a: Info, b: Info) -> Info:
    return broadcasting(a, b, condition)


@operator("Where", shape=_where_shape, pointwise=True)
def where(xp: XP, condition: Value, a: Value, b: Value) -> Value:
    return xp.where(condition, a, b)
