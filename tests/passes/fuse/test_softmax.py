import pytest

from tests.expressions import Builder, ops, optimized


def stable(m, x, axis, peak_axis=None):
    powers = m.Exp(x - m.ReduceMax(x, axes=[axis if peak_axis is None else peak_axis]))
    return powers / m.ReduceSum(powers, [axis])


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        (lambda m, x: stable(m, x, -1), ["Softmax"]),
        (lambda m, x: stable(m, x, 1), ["Softmax"]),
        (lambda m, x: stable(m, x, 1, peak_axis=2), ["ReduceMax", "Sub", "Softmax"]),
        (lambda m, x: x - m.Log(m.ReduceSum(m.Exp(x), [2])), ["LogSoftmax"]),
        (lambda m, x: x - m.ReduceLogSumExp(x, axes=[1]), ["LogSoftmax"]),
        (lambda m, x: x - m.ReduceLogSumExp(x, axes=[1, 2]), ["ReduceLogSumExp", "Sub"]),
        (lambda m, x: x - m.ReduceLogSumExp(x, axes=[2], keepdims=0), ["ReduceLogSumExp", "Sub"]),
    ],
)
def test_softmax(formula, expected):
    m = Builder(17)
    assert ops(optimized(m, formula(m, m.input("x", 4, 4, 4)), passes=["fuse-softmax"])) == expected


@pytest.mark.parametrize(("axis", "expected"), [(2, ["Softmax"]), (1, ["Exp", "ReduceSum", "Div"])])
def test_before_opset_13_softmax_covers_all_later_axes(axis, expected):
    m = Builder(11)
    powers = m.Exp(m.input("x", 2, 3, 4))
    assert ops(optimized(m, powers / m.ReduceSum(powers, axes=[axis]), passes=["fuse-softmax"])) == expected
