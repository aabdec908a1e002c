"""Normalizations, softmax and reductions."""

import numpy as np
import pytest

from tests.rewriter.ops.single_node import agree, compute, sample

X = sample(2, 4, 3, 5)
REDUCTIONS = ["Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSum", "LogSumExp"]


@pytest.mark.parametrize(("version", "outputs"), [(7, 1), (9, 1), (15, 1), (15, 3)])
def test_batch_normalization(version, outputs):
    parameters = [abs(sample(4, seed=seed)) for seed in range(4)]
    training = {"training_mode": 1, "momentum": 0.7} if outputs > 1 else {}
    agree("BatchNormalization", X, *parameters, version=version, outputs=outputs, epsilon=0.01, **training)


def test_batch_normalization_for_each_element():
    agree("BatchNormalization", X, *(abs(sample(4, 3, 5, seed=seed)) for seed in range(4)), version=7, spatial=0)


@pytest.mark.parametrize("version", [11, 17])
@pytest.mark.parametrize("axis", [0, 2, -1])
def test_layer_normalization(version, axis):
    scale, bias = sample(*X.shape[axis:]), sample(*X.shape[axis:], seed=1)
    agree("LayerNormalization", X, scale, bias, version=version, axis=axis, outputs=3)
    agree("SimplifiedLayerNormalization", X, scale, version=version, axis=axis)
    agree("RMSNormalization", X, scale, version=23, axis=axis)


def test_statistics_of_half_floats_are_wide():
    agree("LayerNormalization", X.astype("float16") * 1000, sample(5, dtype="float16"), outputs=3, tolerance=1e-3)


def test_large_inputs_are_taken_in_blocks():
    x = sample(3, 70, 400)
    agree("LayerNormalization", x, sample(400), sample(400, seed=1))
    agree("LayerNormalization", x, sample(3, 1, 400))
    agree("Softmax", x)
    agree("Softmax", x, axis=1)


def test_other_normalizations():
    agree("InstanceNormalization", X, sample(4), sample(4, seed=1))
    agree("GroupNormalization", X, sample(4), sample(4, seed=1), num_groups=2)
    agree("MeanVarianceNormalization", X, axes=[1, 3])
    agree("LRN", X, size=3, alpha=0.5, bias=2.0)
    for p in (1, 2):
        agree("LpNormalization", X * np.float32([0, 1, 1, 1, 1]), axis=1, p=p)


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize("version", [11, 13])
@pytest.mark.parametrize("axis", [None, 0, 2, -1])
def test_softmax(op, version, axis):
    agree(op, X * 50, version=version, axis=axis)


@pytest.mark.parametrize("name", REDUCTIONS)
@pytest.mark.parametrize(("axes", "keepdims"), [(None, 0), (None, 1), ([-1, 1], 0), ([2], 1)])
def test_reductions(name, axes, keepdims):
    agree(f"Reduce{name}", abs(X), version=11, axes=axes, keepdims=keepdims)
    agree(f"Reduce{name}", abs(X), axes and np.array(axes), keepdims=keepdims)


@pytest.mark.parametrize("name", REDUCTIONS)
def test_reductions_over_no_axes(name):
    agree(f"Reduce{name}", abs(X), np.array([], "int64"), noop_with_empty_axes=1)


@pytest.mark.parametrize("name", REDUCTIONS[:8])
def test_reductions_of_integers(name):
    agree(f"Reduce{name}", sample(5, 3, dtype="int32"), np.array([1]))


def test_log_sum_exp_of_extremes():
    x = np.float32([[1000, 1000], [-np.inf, -np.inf], [np.inf, 0]])
    np.testing.assert_allclose(compute("ReduceLogSumExp", x, np.array([1]))[0].ravel(), [1000.6931, -np.inf, np.inf])


@pytest.mark.parametrize("op", ["ArgMax", "ArgMin"])
@pytest.mark.parametrize(("axis", "keepdims", "last"), [(0, 1, 0), (-1, 0, 1), (1, 1, 1)])
def test_positions_among_ties(op, axis, keepdims, last):
    agree(op, np.round(X), axis=axis, keepdims=keepdims, select_last_index=last)
