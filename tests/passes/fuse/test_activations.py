import math

import numpy as np
import pytest

from tests.expressions import Builder, only, ops, optimized

ROOT, C = math.sqrt(2), math.sqrt(2 / math.pi)
PASSES = ["fuse-activations"]


def spelled(formula, opset=24, dtype=np.float32, **options):
    m = Builder(opset, dtype)
    return optimized(m, formula(m, m.input("x", "B", 8)), passes=PASSES, **options)


@pytest.mark.parametrize(
    ("formula", "approximate"),
    [
        (lambda m, x: x * (m.Erf(x / ROOT) + 1.0) * 0.5, None),
        (lambda m, x: 0.5 * x * (1.0 + m.Erf(x * (1 / ROOT))), None),
        (lambda m, x: x * (0.5 + 0.5 * m.Erf(x / 1.41421)), None),
        (lambda m, x: x * (1.0 - m.Erf(-x / ROOT)) / 2.0, None),
        (lambda m, x: 0.5 * x * (1.0 + m.Tanh(C * (x + 0.044715 * x**3.0))), "tanh"),
        (lambda m, x: 0.5 * x * (1.0 + m.Tanh(x * C * (1.0 + 0.044715 * x * x))), "tanh"),
        (lambda m, x: x * m.Sigmoid(2 * C * (x + 0.044715 * x * x * x)), "tanh"),
    ],
)
def test_gelu_in_any_spelling(formula, approximate):
    model = spelled(formula)
    assert ops(model) == ["Gelu"]
    assert only(model, "Gelu").attrs.get("approximate") == approximate


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        (lambda m, x: x * m.Sigmoid(x), ["Swish"]),
        (lambda m, x: m.Sigmoid(1.702 * x) * x, ["Swish"]),
        (lambda m, x: x * m.Clip(x + 3.0, 0.0, 6.0) / 6.0, ["HardSwish"]),
        (lambda m, x: x * (m.Clip(x + 3.0, 0.0, 6.0) / 6.0), ["HardSwish"]),
        (lambda m, x: x * m.HardSigmoid(x, alpha=1 / 6), ["HardSwish"]),
        (lambda m, x: m.Clip(x + 3.0, 0.0, 6.0) / 6.0, ["HardSigmoid"]),
        (lambda m, x: m.Clip(0.2 * x + 0.5, 0.0, 1.0), ["HardSigmoid"]),
        (lambda m, x: x * m.Tanh(m.Log(1.0 + m.Exp(x))), ["Mish"]),
        (lambda m, x: m.Max(x, 0.1 * x), ["LeakyRelu"]),
        (lambda m, x: m.Where(m.Greater(x, 0.0), x, x * 0.3), ["LeakyRelu"]),
        (lambda m, x: 1.0 / (1.0 + m.Exp(-x)), ["Sigmoid"]),
        (lambda m, x: x / (m.Abs(x) + 1.0), ["Softsign"]),
        (lambda m, x: 0.5 * x * m.Cos(x) * (1.0 + m.Erf(x / ROOT)), ["Cos", "Gelu", "Mul"]),
        (lambda m, x: x * (1.0 + m.Erf(x / ROOT)), ["Gelu", "Mul"]),
    ],
)
def test_other_activations(formula, expected):
    assert ops(spelled(formula)) == expected


@pytest.mark.parametrize(
    "formula",
    [
        lambda m, x: 0.5 * x * (1.0 + m.Erf(x / 1.4)),
        lambda m, x: 0.5 * x * (2.0 + m.Erf(x / ROOT)),
        lambda m, x: 0.5 * x * (1.0 - m.Erf(x / ROOT)),
        lambda m, x: 0.5 * m.Cos(x) * (1.0 + m.Erf(x / ROOT)),
        lambda m, x: 0.5 * x * (np.ones((1, 1, 1)) + m.Erf(x / ROOT)),
        lambda m, x: 0.5 * x * (1.0 + m.Tanh(C * (x + 0.05 * x**3.0))),
        lambda m, x: x * m.Sigmoid(x + 1.0),
        lambda m, x: m.Clip(x + 3.0, 0.0, 6.0) / 5.0,
        lambda m, x: m.Clip(x + 3.0, -1.0, 6.0) / 6.0,
        lambda m, x: m.Max(x, 2.0 * x),
        lambda m, x: 1.0 / (1.0 + m.Exp(x * 2.0)),
    ],
)
def test_near_misses_stay(formula):
    assert ops(spelled(formula))[-1] in ("Mul", "Div", "Max")
    assert not {"Gelu", "Swish", "HardSigmoid"} & set(ops(spelled(formula)))


def test_only_operators_of_the_models_opset_are_used():
    assert "Gelu" not in ops(spelled(lambda m, x: x * (m.Erf(x / ROOT) + 1.0) * 0.5, opset=19))
    assert ops(spelled(lambda m, x: x * m.Sigmoid(x), opset=23)) == ["Sigmoid", "Mul"]
    assert ops(spelled(lambda m, x: x * m.Clip(x + 3.0, 0.0, 6.0) / 6.0, opset=11)) == ["HardSigmoid", "Mul"]


def test_float16_constants_match_within_their_rounding():
    model = spelled(lambda m, x: x * (m.Erf(x / ROOT) + 1.0) * 0.5, dtype=np.float16, tolerance=3e-3)
    assert ops(model) == ["Gelu"]


def test_a_kept_node_is_not_fused():
    assert ops(spelled(lambda m, x: x * m.Sigmoid(x), keep=["Sigmoid0"])) == ["Sigmoid", "Mul"]
