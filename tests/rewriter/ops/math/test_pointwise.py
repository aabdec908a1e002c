"""Arithmetic and activations."""

import math

import numpy as np
import pytest

from onnx_opt.rewriter.ops.math.special import erf
from tests.rewriter.ops.single_node import agree, sample

X = np.concatenate([sample(40) * 4, np.float32([0, -100, 100])])


@pytest.mark.parametrize(("dtype", "error"), [("float32", 3e-7), ("float64", 1e-15)])
def test_erf_is_accurate_to_rounding(dtype, error):
    x = np.concatenate([np.linspace(-7, 7, 100_001), np.logspace(-30, 0, 200), [np.inf, -np.inf, np.nan]]).astype(dtype)
    np.testing.assert_allclose(erf(np, x), [math.erf(value) for value in x.tolist()], rtol=error)
    assert erf(np, np.array([4, np.inf], dtype))[1] == 1


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        *((op, {}) for op in ["Relu", "Sigmoid", "HardSwish", "Softplus", "Softsign", "Mish", "Gelu", "Erf", "Round"]),
        *(("LeakyRelu", {"alpha": alpha}) for alpha in (-0.5, 0.0, 0.1, 2.0)),
        *((op, {"alpha": 0.7}) for op in ["Elu", "Selu", "Celu", "HardSigmoid", "ThresholdedRelu"]),
        ("Gelu", {"approximate": "tanh"}),
        ("Shrink", {"bias": 0.3, "lambd": 1.0}),
    ],
)
def test_activations(op, attributes):
    agree(op, X, tolerance=1e-6, **attributes)
    agree(op, np.array(-0.5, "f"), tolerance=1e-6, **attributes)


def test_clip_with_attributes_and_with_inputs():
    agree("Clip", X, version=7, min=-1.0)
    agree("Clip", X, None, np.array(1, "f"))
    agree("Clip", X, np.array(2, "f"), np.array(1, "f"))


@pytest.mark.parametrize("exponent", [2.0, 3.0, 4, [[3.0]], 0.5, -1.0, 0.0])
def test_powers(exponent):
    agree("Pow", X, np.array(exponent, "int64" if isinstance(exponent, int) else "f"), tolerance=1e-6)


@pytest.mark.parametrize(("op", "attributes"), [("Div", {}), ("Mod", {}), ("Mod", {"fmod": 1})])
def test_signs_of_integer_division(op, attributes):
    agree(op, np.array([[7], [-7], [6]]), np.array([2, -2, 3]), **attributes)


@pytest.mark.parametrize(("direction", "want"), [("LEFT", [-10, 0, 0, 0]), ("RIGHT", [-3, -1, -1, 0])])
def test_long_shifts_leave_only_the_sign(direction, want):
    x, amount = np.int8([-5, -5, -5, 5]), np.int8([1, 8, -1, 100])
    agree("BitShift", x, amount, direction=direction, version=28, want=[np.int8(want)])
