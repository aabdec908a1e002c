import numpy as np
import pytest

from tests.expressions import Builder, counts, only, ops, optimized

PASSES = ["fuse-normalizations"]


def mean(m, x, axes=(-1,)):
    return m.ReduceMean(x, list(axes)) if m.opset >= 18 else m.ReduceMean(x, axes=axes)


def torch_style(m, x, axes=(-1,), variance_axes=None):
    centered = x - mean(m, x, axes)
    return centered / m.Sqrt(mean(m, centered**2.0, variance_axes or axes) + 1e-3)


def tensorflow_style(m, x):
    average = mean(m, x)
    deviation = x - average
    gain = m.Reciprocal(m.Sqrt(mean(m, deviation * deviation) + 1e-3)) * m.weight(8)
    return x * gain + (m.weight(8) - average * gain)


def flax_style(m, x):
    average = m.ReduceSum(x, [-1]) / 8.0
    variance = m.Max(0.0, m.ReduceSum(x * x, [-1]) / 8.0 - average * average)
    return (x - average) * ((variance + 1e-3) ** -0.5 * m.weight(1, 1, 8)) + m.weight(8)


def unbiased(m, x):
    variance = mean(m, (x - mean(m, x)) ** 2.0) * 8.0 / 7.0
    return m.weight(8) * (x - mean(m, x)) / m.Sqrt(variance + 1e-3)


@pytest.mark.parametrize(
    "formula",
    [
        torch_style,
        lambda m, x: torch_style(m, x) * m.weight(8) + m.weight(8),
        lambda m, x: (torch_style(m, x) + m.weight(1)) * m.weight(8),
        lambda m, x: torch_style(m, x, (1, 2)) * m.weight(8) + m.weight(4, 1),
        lambda m, x: torch_style(m, x) * m.input("scale", 8) + m.input("bias", 8),
        tensorflow_style,
        flax_style,
        unbiased,
    ],
)
def test_layer_normalization_in_any_spelling(formula):
    m = Builder()
    assert ops(optimized(m, formula(m, m.input("x", "B", 4, 8)), passes=PASSES)) == ["LayerNormalization"]


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        (lambda m, x: m.weight(8) * (x * (1.0 / m.Sqrt(mean(m, x**2.0) + 1e-3))), ["RMSNormalization"]),
        (lambda m, x: x / m.Sqrt(mean(m, x * x) + 1e-3) + m.weight(8), ["RMSNormalization", "Add"]),
        (lambda m, x: x / m.Sqrt(m.ReduceSum(x * x, [-1]) + 1e-3), ["RMSNormalization"]),
        (lambda m, x: torch_style(m, x) * m.weight(4, 1), ["LayerNormalization", "Mul"]),
        (lambda m, x: torch_style(m, x) + m.weight(1, 1, 1, 8), ["LayerNormalization", "Add"]),
        (
            lambda m, x: torch_style(m, x, (1,)) * m.weight(4, 1) + m.weight(4, 1),
            ["Transpose", "LayerNormalization", "Transpose"],
        ),
    ],
)
def test_what_is_absorbed(formula, expected):
    m = Builder()
    assert ops(optimized(m, formula(m, m.input("x", "B", 4, 8)), passes=PASSES)) == expected


@pytest.mark.parametrize(
    ("opset", "formula"),
    [
        (16, torch_style),
        (22, lambda m, x: x / m.Sqrt(mean(m, x * x) + 1e-3)),
        (22, lambda m, x: torch_style(m, x, (2,), variance_axes=(1,))),
        (23, lambda m, x: (x - mean(m, x)) / m.Sqrt(mean(m, x * x) + 1e-3)),
        (23, lambda m, x: x / (m.Sqrt(mean(m, x * x)) + 1e-3)),
        (23, lambda m, x: x / m.Sqrt(m.ReduceMean(x * x, [-1], keepdims=0) + 1e-3)),
    ],
)
def test_near_misses_stay(opset, formula):
    m = Builder(opset)
    assert ops(optimized(m, formula(m, m.input("x", 4, 4, 4)), passes=PASSES))[-1] == "Div"


def test_spatial_statistics_are_instance_normalization_at_any_opset():
    m = Builder(11)
    y = torch_style(m, m.input("x", "B", 4, "S", "T"), (2, 3)) * m.weight(4, 1, 1)
    assert ops(optimized(m, y, passes=PASSES)) == ["InstanceNormalization"]


@pytest.mark.parametrize("inner", ["instance", "spelled", "spelled in five axes"])
def test_group_normalization(inner):
    m = Builder(21)
    x = m.input("x", "B", 6, 4, 2)
    if inner == "instance":
        y = m.InstanceNormalization(x.reshape(0, 3, -1), m.weight(3), m.weight(3))
    else:
        y = (
            torch_style(m, x.reshape(0, 3, 16))
            if inner == "spelled"
            else torch_style(m, x.reshape(0, 3, 2, 4, 2), (2, 3, 4))
        )
    model = optimized(m, m.Reshape(y, m.Shape(x)) * m.weight(6, 1, 1) + m.weight(6, 1, 1), passes=PASSES)
    assert ops(model) == ["GroupNormalization"]
    assert only(model, "GroupNormalization").attrs["num_groups"] == 3


def test_group_normalization_of_a_flattened_image():
    m = Builder(21)
    y = m.InstanceNormalization(m.input("x", "B", 6, 4, 2).reshape(0, 3, 16), m.weight(3), m.weight(3))
    model = optimized(m, y.reshape(0, 6, 8) * m.weight(6, 1), passes=PASSES)
    assert ops(model) == ["Reshape", "GroupNormalization"]


def test_groups_that_cut_channels_stay():
    m = Builder(21)
    y = m.InstanceNormalization(m.input("x", 2, 6, 4).reshape(2, 4, 6), m.weight(4), m.weight(4))
    assert not counts(optimized(m, y.reshape(2, 6, 4), passes=PASSES))["GroupNormalization"]


def test_casts_around_a_half_precision_norm_are_absorbed():
    m = Builder()
    x = m.input("x", "B", 8, dtype=np.float16).cast(np.float32)
    y = (x * m.Reciprocal(m.Sqrt(mean(m, x**2.0) + 1e-3))).cast(np.float16) * np.linspace(1, 2, 8, dtype=np.float16)
    assert ops(optimized(m, y, passes=PASSES, tolerance=2e-3)) == ["RMSNormalization"]


def test_a_normalized_tensor_that_others_read_keeps_its_value():
    m = Builder()
    y = torch_style(m, m.input("x", "B", 8))
    assert ops(optimized(m, y * m.weight(8), y, passes=PASSES)) == ["LayerNormalization", "Mul"]
