"""Element types. NumPy's `kind` is useless for ml_dtypes, so ask here."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import onnx

from onnx_opt.rewriter.errors import ModelError

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]

BOOL = np.dtype(bool)
STRING = np.dtype(object)
INT8, UINT8, INT32, INT64 = (np.dtype(name) for name in ("int8", "uint8", "int32", "int64"))
FLOAT16, FLOAT32, FLOAT64 = (np.dtype(name) for name in ("float16", "float32", "float64"))
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)

_BY_CODE: dict[int, DType] = {
    code: onnx.helper.tensor_dtype_to_np_dtype(code) for code in onnx.helper.get_all_tensor_dtypes()
}
_CODES = {dtype: code for code, dtype in _BY_CODE.items()}
_FLOATS = frozenset(dtype for dtype in _CODES if "float" in dtype.name)
_INTEGERS = frozenset(dtype for dtype in _CODES if "int" in dtype.name)


def from_onnx(code: int) -> DType:
    if code == onnx.TensorProto.UNDEFINED:
        raise ModelError("a tensor has no element type; export the model again")
    if code not in _BY_CODE:
        raise ModelError(f"element type {code} is unknown to onnx {onnx.__version__}; upgrade onnx or export again")
    return _BY_CODE[code]


def to_onnx(dtype: DType) -> int:
    return onnx.TensorProto.STRING if dtype.kind in "US" else _CODES[dtype]


def is_float(dtype: DType | None) -> bool:
    return dtype in _FLOATS


def is_integer(dtype: DType | None) -> bool:
    return dtype in _INTEGERS


def bits(dtype: DType) -> int:
    """Bits that one element takes in a file, where the narrowest types are packed."""
    if dtype.itemsize > 1 or dtype == BOOL:
        return 8 * dtype.itemsize
    return int(limits(dtype).bits)


def limits(dtype: DType) -> Any:
    """The `finfo` or `iinfo` of any numeric type."""
    return (ml_dtypes.finfo if is_float(dtype) else ml_dtypes.iinfo)(dtype)
