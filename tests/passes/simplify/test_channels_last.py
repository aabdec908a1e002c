"""In a channels-last export, only the Transposes at the two ends remain."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.expressions import Builder, counts, optimized


def conv(m, x, channels=4):
    return m.Conv(x.transpose(0, 3, 1, 2), m.weight(4, channels, 1, 1) * 0.3).transpose(0, 2, 3, 1)


def halves(m, x):
    first, second = m.Split(x, [1, 3], axis=3, outputs=2)
    return m.Concat(m.Relu(second), first, axis=-1)


def excite(m, x):
    return x * m.Sigmoid(m.ReduceMean(x, [1, 2], keepdims=0) @ m.weight(4, 4)).reshape(-1, 1, 1, 4)


def quantized(m, x):
    scales, zeros = np.full(4, 2.0**-10), np.zeros(4, np.int16)
    return m.DequantizeLinear(m.QuantizeLinear(m.Round(x), scales, zeros, axis=3), scales, zeros, axis=-1)


STEPS = {
    "mirror": lambda m, x: m.Pad(x, [0, 1, 0, 0, 0, 0, 1, 0], mode="reflect"),
    "mean": lambda m, x: x * m.Sigmoid(m.ReduceMean(x, [1, 2])),
    "peak": lambda m, x: x - m.ReduceMax(x, [-1]),
    "excite": excite,
    "slice": lambda m, x: m.Slice(x, [99, 0], [-99, 3], [3, 1], [-1, 1]),
    "split": halves,
    "softmax": lambda m, x: m.Softmax(x),
    "normalize": lambda m, x: m.LpNormalization(x + 9.0),
    "gather": lambda m, x: m.Gather(x, [3, 0, 2, 1], axis=3),
    "tile": lambda m, x: m.Tile(x, [1, 2, 1, 1]),
    "sum": lambda m, x: m.CumSum(x, 2),
    "nearest": lambda m, x: m.Resize(x, None, np.array([1, 2, 1, 1.0])),
    "linear": lambda m, x: m.Resize(x, None, np.array([1, 1, 2, 1.0]), mode="linear"),
    "vector": lambda m, x: x + m.input("shift", 4),
    "shuffle": lambda m, x: x.reshape(0, 0, 0, 2, 2).transpose(0, 1, 2, 4, 3).reshape(0, 0, 0, 4),
    "quantized": quantized,
}


def between_convolutions(steps):
    m = Builder(21)
    x = conv(m, m.input("x", "B", 6, 5, 3), 3)
    for step in steps:
        x = STEPS[step](m, x)
    return optimized(m, conv(m, x))


@pytest.mark.parametrize("step", STEPS)
def test_each_operator_lets_transposes_cancel(step):
    assert counts(between_convolutions([step]))["Transpose"] == 2 + (step == "shuffle")


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(sorted(STEPS.keys() - {"shuffle", "quantized", "vector"})), min_size=2, max_size=4))
def test_so_does_any_chain_of_them(steps):
    assert counts(between_convolutions(steps))["Transpose"] == 2


def test_interpolation_stays_on_the_last_axes():
    m = Builder(21)
    resized = m.Resize(m.input("x", "B", 6, 5, 3).transpose(0, 3, 1, 2), None, np.array([1, 1, 2, 2.0]), mode="cubic")
    assert counts(optimized(m, resized.transpose(0, 2, 3, 1)))["Transpose"] == 2
