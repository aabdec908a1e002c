"""Types and scalar functions in CUDA C++."""

from __future__ import annotations

import functools

from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.dtypes import BOOL, FLOAT32, FLOAT64, DType
from onnx_opt.runtime.cuda.ir.expressions import FLOAT8S, NIBBLES, Apply, Expr, Scalar

_FLOATS = {"float16": "f16", "bfloat16": "bf16", "float32": "float", "float64": "double"}
_FLOATS |= {"float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2"}
_OPERATORS = {
    "add": "+",
    "subtract": "-",
    "multiply": "*",
    "divide": "/",
    "equal": "==",
    "not_equal": "!=",
    "less": "<",
    "less_equal": "<=",
    "greater": ">",
    "greater_equal": ">=",
    "bitwise_and": "&",
    "bitwise_or": "|",
    "bitwise_xor": "^",
    "logical_and": "&&",
    "logical_or": "||",
}
_MATH = {
    name: name for name in ("exp", "expm1", "log", "log1p", "log2", "sqrt", "erf", "floor", "ceil", "rint", "trunc")
}
_MATH |= {name: name for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")}
_MATH |= {f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")}
_HELPERS = ("maximum", "minimum", "absolute", "sign", "floor_divide", "remainder", "fmod", "power")
_HELPERS_OF_INTEGERS = ("left_shift", "right_shift")
_FORMULAS = {
    "negative": "-{0}",
    "logical_not": "!{0}",
    "logical_xor": "!{0} != !{1}",
    "isnan": "{0} != {0}",
    "isinf": "op::absolute({0}) == INFINITE",
    "where": "{0} ? {1} : {2}",
    # An index into {1} elements, from their start. One that is out of range becomes {2}.
    "index_below": "u64({0} + ({0} < 0) * {1}) < u64({1}) ? {0} + ({0} < 0) * {1} : {2}",
    "quantize_int8": "op::quantize<-128>({0}, {1})",
    "quantize_uint8": "op::quantize<0>({0}, {1})",
    "dequantize": "(as_float({0}) - as_float({2})) * float({1})",
    "gelu": "op::gelu({0})",
    "gelu_tanh": "op::gelu_tanh({0})",
}
# Approximations whose error is well below the rounding of a 16-bit result.
_FAST = {"divide": "{0} * fast_reciprocal({1})", "exp": "fast_exp({0})", "gelu_tanh": "op::fast_gelu_tanh({0})"}
_FAST |= {"gelu": "op::fast_gelu({0})", "sqrt": "fast_sqrt({0})"}

_LARGEST_E4M3 = 448

FUNCTIONS = frozenset({*_OPERATORS, *_MATH, *_HELPERS, *_HELPERS_OF_INTEGERS, *_FORMULAS, "invert"})


@functools.cache
def storage_type(dtype: DType) -> str:
    if dtypes.is_float(dtype):
        return _FLOATS[dtype.name]
    return "bool" if dtype == BOOL else f"{dtype.name[0]}{dtypes.bits(dtype)}"


def register_dtype(dtype: DType) -> DType:
    """Narrow floats and 4-bit integers are computed as float32."""
    return FLOAT32 if dtype in NIBBLES or (dtypes.is_float(dtype) and dtype != FLOAT64) else dtype


@functools.cache
def register_type(dtype: DType) -> str:
    return storage_type(register_dtype(dtype))


def formula(expr: Apply, operands: list[str], *, fast_math: bool) -> str:
    function = expr.function
    dtype = expr.dtype
    if function == "cast":
        return _cast(operands[0], expr.operands[0].dtype, dtype)
    if fast_math and function in _FAST and register_dtype(dtype) == FLOAT32:
        return _FAST[function].format(*operands)
    if function == "dequantize" and isinstance(zero := expr.operands[2], Scalar) and zero.value == 0:
        return f"as_float({operands[0]}) * {operands[1]}"
    if function == "invert":
        return ("!" if dtype == BOOL else "~") + operands[0]
    if function in _MATH and not dtypes.is_float(dtype):  # rounding an integer
        return operands[0]
    return call(function, dtype, operands)


def is_symmetric_quantization(expr: Apply) -> bool:
    zero = expr.operands[-1]
    return expr.function.startswith("quantize") and isinstance(zero, Scalar) and zero.value == 0


def saturated_operand(expr: Apply) -> Expr | None:
    """What it converts to e4m3, if it clamps that to the type's range first, as a quantization does."""
    if expr.function != "cast" or expr.dtype != FLOAT8S[0]:
        return None
    inner = expr.operands[0]
    for function, limit in (("minimum", _LARGEST_E4M3), ("maximum", -_LARGEST_E4M3)):
        if not isinstance(inner, Apply) or inner.function != function or inner.dtype != FLOAT32:
            return None
        inner, bound = inner.operands
        if not isinstance(bound, Scalar) or bound.value != limit:
            return None
    return inner


def call(function: str, dtype: DType, operands: list[str]) -> str:
    if function in _OPERATORS:
        return f" {_OPERATORS[function]} ".join(operands)
    if function in _MATH:
        return f"{_MATH[function]}{'' if dtype == FLOAT64 else 'f'}({operands[0]})"
    if function in _FORMULAS:
        return _FORMULAS[function].format(*operands)
    return f"op::{function}({', '.join(operands)})"


def _cast(value: str, source: DType, target: DType) -> str:
    if target == BOOL:
        return f"{value} != 0"
    if dtypes.is_float(target) and register_dtype(target) != target:
        return f"float({storage_type(target)}(float({value})))"
    if target == FLOAT32:
        return f"as_float({value})"
    if dtypes.is_float(source) and dtypes.is_integer(target) and target.itemsize < 4:
        value = f"i32({value})"  # wraps, as on the CPU, where the GPU would saturate
    return f"{register_type(target)}({value})"
