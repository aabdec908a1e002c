"""The operators of ai.onnx.ml that prepare features and label results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.dtypes import Array
from onnx_opt.rewriter.ops.registry import XP, Value, operator
from onnx_opt.rewriter.ops.shape_rules import like_first

ML = "ai.onnx.ml"


@operator("ArrayFeatureExtractor", domain=ML, numpy_only=True)
def array_feature_extractor(xp: XP, x: Value, indices: Value) -> Value:
    if (indices < 0).any():
        raise IndexError("an index is negative")
    return np.atleast_2d(x)[..., indices.reshape(-1)]


@operator("Binarizer", domain=ML, shape=like_first, pointwise=True)
def binarizer(xp: XP, x: Value, *, threshold: float = 0.0) -> Value:
    return (x > threshold).astype(x.dtype)


@operator("Scaler", domain=ML)
def scaler(xp: XP, x: Value, *, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)) -> Value:
    shift, factor = (xp.asarray(np.array(values, dtypes.FLOAT32)) for values in (offset, scale))
    return ((x - shift) * factor).astype(dtypes.FLOAT32)


@operator("Normalizer", domain=ML)
def normalizer(xp: XP, x: Value, *, norm: str = "MAX") -> Value:
    x = x.astype(dtypes.FLOAT32)
    if norm == "MAX":
        divisor = xp.max(x, axis=-1, keepdims=True)
    elif norm == "L1":
        divisor = xp.sum(xp.abs(x), axis=-1, keepdims=True)
    else:
        divisor = xp.sqrt(xp.sum(x * x, axis=-1, keepdims=True))
    return xp.where(divisor == 0, x, x / divisor)


@operator("Imputer", domain=ML, shape=like_first)
def imputer(
    xp: XP,
    x: Value,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Value:
    replaced = replaced_value_float if imputed_value_floats else replaced_value_int64
    imputed = xp.asarray(np.array(imputed_value_floats or imputed_value_int64s, x.dtype))
    return xp.where(xp.isnan(x) if np.isnan(replaced) else x == replaced, imputed, x)


@operator("FeatureVectorizer", domain=ML, numpy_only=True)
def feature_vectorizer(xp: XP, *inputs: Value, inputdimensions: Sequence[int]) -> Value:
    parts = []
    for x, width in zip(inputs, inputdimensions, strict=True):
        rows = x.reshape(len(x) if x.ndim > 1 else 1, -1)[:, :width]
        parts.append(np.pad(rows.astype(dtypes.FLOAT32), [(0, 0), (0, width - rows.shape[1])]))
    return np.concatenate(parts, 1)


@operator("OneHotEncoder", domain=ML, numpy_only=True)
def one_hot_encoder(
    xp: XP, x: Value, *, cats_int64s: Sequence[int] = (), cats_strings: Sequence[str] = (), zeros: int = 1
) -> Value:
    hot = (x if cats_strings else x.astype(dtypes.INT64))[..., None] == labels_of(cats_int64s, cats_strings)
    if not zeros and not hot.any(-1).all():
        raise ValueError("a value is not one of the categories")
    return hot.astype(dtypes.FLOAT32)


@operator("CategoryMapper", domain=ML, numpy_only=True)
def category_mapper(
    xp: XP,
    x: Value,
    *,
    cats_int64s: Sequence[int],
    cats_strings: Sequence[str],
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> Value:
    if x.dtype == dtypes.STRING:
        return _look_up(x, cats_strings, np.array([*cats_int64s, default_int64], dtypes.INT64))
    return _look_up(x, cats_int64s, np.array([*cats_strings, default_string], dtypes.STRING))


@operator("LabelEncoder", domain=ML, numpy_only=True)
def class_encoder(
    xp: XP, x: Value, *, classes_strings: Sequence[str], default_int64: int = -1, default_string: str = "_Unused"
) -> Value:
    defaults: dict[str, Any] = {"default_int64": default_int64, "default_string": default_string}
    return category_mapper(xp, x, cats_int64s=range(len(classes_strings)), cats_strings=classes_strings, **defaults)


@operator("LabelEncoder", domain=ML, since=2, numpy_only=True)
def label_encoder(xp: XP, x: Value, **attributes: Any) -> Value:
    keys = next((value for name, value in attributes.items() if name.startswith("keys_")), ())
    kinds = {"int64": (dtypes.INT64, -1), "float": (dtypes.FLOAT32, -0.0), "string": (dtypes.STRING, "_Unused")}
    if (values := attributes.get("values_tensor")) is not None:
        if values.dtype == dtypes.STRING:
            kind = "string"
        elif dtypes.is_float(values.dtype):
            kind = "float"
        else:
            kind = "int64"
    else:
        kind = next((kind for kind in kinds if f"values_{kind}s" in attributes), "int64")
        values = np.array(attributes.get(f"values_{kind}s", ()), kinds[kind][0])
    default = attributes.get("default_tensor", attributes.get(f"default_{kind}", kinds[kind][1]))
    return _look_up(x, keys, np.append(values, np.array(default, values.dtype)))


@operator("ZipMap", domain=ML, numpy_only=True)
def zip_map(
    xp: XP, x: Value, *, classlabels_int64s: Sequence[int] = (), classlabels_strings: Sequence[str] = ()
) -> list[dict[Any, float]]:
    labels: Sequence[Any] = classlabels_strings or classlabels_int64s
    return [dict(zip(labels, row, strict=True)) for row in np.atleast_2d(x).tolist()]


def labels_of(numbers: Sequence[int], strings: Sequence[str]) -> Array:
    return np.array(strings, dtypes.STRING) if strings else np.array(numbers, dtypes.INT64)


def _look_up(x: Array, keys: Sequence[Any], values: Array) -> Array:
    """The last of `values` is the default. NaN, which equals nothing, is looked up as None."""
    positions = {key if key == key else None: position for position, key in enumerate(keys)}
    found = [positions.get(key if key == key else None, -1) for key in x.ravel().tolist()]
    return np.reshape(values[np.array(found, int)], x.shape)
