"""The linear models and tree ensembles of ai.onnx.ml."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnx_opt.rewriter.errors import UnsupportedError
from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.dtypes import Array
from onnx_opt.rewriter.ops.ml.features import ML, labels_of
from onnx_opt.rewriter.ops.ml.forests import Forest, from_leaf_tables, from_node_tables
from onnx_opt.rewriter.ops.registry import XP, Value, operator

_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
_TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")


@operator("LinearRegressor", domain=ML)
def linear_regressor(
    xp: XP,
    x: Value,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    post_transform: str = "NONE",
    targets: int = 1,
) -> Value:
    weights = np.array(coefficients, dtypes.FLOAT32).reshape(targets, -1)
    products = xp.matmul(x.reshape(-1, x.shape[-1]).astype(dtypes.FLOAT32), xp.asarray(weights.T))
    return _transformed(xp, products + xp.asarray(np.array(intercepts or 0, dtypes.FLOAT32)), post_transform)


@operator("LinearClassifier", domain=ML, numpy_only=True)
def linear_classifier(
    xp: XP,
    x: Value,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> tuple[Value, Value]:
    labels = labels_of(classlabels_ints, classlabels_strings)
    if len(coefficients) != len(labels) * x.shape[-1]:
        raise ValueError(f"it needs a coefficient for each of {len(labels)} classes and {x.shape[-1]} features")
    scores = linear_regressor(xp, x, coefficients=coefficients, intercepts=intercepts, targets=len(labels))
    return labels[scores.argmax(1)], _transformed(xp, scores, post_transform)


@operator("TreeEnsemble", domain=ML, widen=True, numpy_only=True)
def tree_ensemble(
    xp: XP, x: Value, *, n_targets: int, aggregate_function: int = 1, post_transform: int = 0, **tables: Any
) -> Value:
    scores = from_leaf_tables(tables).scores(x, n_targets, _AGGREGATES[aggregate_function])
    return _transformed(xp, scores, _TRANSFORMS[post_transform]).astype(x.dtype)


@operator("TreeEnsembleRegressor", domain=ML, numpy_only=True)
def tree_ensemble_regressor(
    xp: XP,
    x: Value,
    *,
    n_targets: int = 1,
    aggregate_function: str = "SUM",
    post_transform: str = "NONE",
    **tables: Any,
) -> Value:
    forest = from_node_tables(tables)
    scores = forest.scores(x, n_targets, aggregate_function) + forest.base
    return _transformed(xp, scores, post_transform).astype(dtypes.FLOAT32)


@operator("TreeEnsembleClassifier", domain=ML, numpy_only=True)
def tree_ensemble_classifier(
    xp: XP,
    x: Value,
    *,
    classlabels_int64s: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    post_transform: str = "NONE",
    **tables: Any,
) -> tuple[Value, Value]:
    forest = from_node_tables(tables)
    labels = labels_of(classlabels_int64s, classlabels_strings)
    scores = forest.scores(x, len(labels), "SUM") + forest.base
    if len(labels) == 2 and forest.targets.min() == forest.targets.max():
        scores = _both_classes(forest, scores[:, forest.targets[0]], post_transform)
    return labels[scores.argmax(1)], _transformed(xp, scores, post_transform).astype(dtypes.FLOAT32)


def _both_classes(forest: Forest, score: Array, transform: str) -> Array:
    """Converters give a binary classifier one score: the second class's probability or, if signed, its margin."""
    if forest.base.size > 1 or transform not in ("NONE", "LOGISTIC"):
        raise UnsupportedError("runtimes disagree on this binary TreeEnsembleClassifier; export it with both classes")
    is_probability = transform == "NONE" and forest.weights.min() >= 0
    return np.stack([1 - score if is_probability else -score, score], 1)


def _transformed(xp: XP, scores: Value, transform: str) -> Value:
    if transform == "NONE":
        return scores
    if transform == "LOGISTIC":
        return 1 / (1 + xp.exp(-scores))
    if transform not in ("SOFTMAX", "SOFTMAX_ZERO"):
        raise UnsupportedError(f"the post_transform {transform} is not supported; export the model with raw scores")
    powers = xp.exp(scores - xp.max(scores, axis=1, keepdims=True))
    powers = xp.where(scores == 0, 0, powers) if transform == "SOFTMAX_ZERO" else powers
    return powers / xp.sum(powers, axis=1, keepdims=True)
