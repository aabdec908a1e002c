import numpy as np
import pytest

from tests.expressions import Builder, counts, only, optimized


def angles(m, size, heads_axis):
    return m.input("angles", "S", size // 2).unsqueeze(0, heads_axis)


def join(m, first, second, interleaved):
    if not interleaved:
        return m.Concat(first, second, axis=-1)
    return m.Concat(first.unsqueeze(-1), second.unsqueeze(-1), axis=-1).reshape(0, 0, 0, -1)


def rotate(m, x, size, heads_axis, *, interleaved=False, by_halves=False):
    half, angle = size // 2, angles(m, size, heads_axis)
    a, b = (
        (x.slice(0, size, step=2), x.slice(1, size, step=2)) if interleaved else (x.slice(0, half), x.slice(half, size))
    )
    if by_halves:
        cos, sin = m.Cos(angle), m.Sin(angle)
        return join(m, a * cos - b * sin, a * sin + cos * b, interleaved)
    angle = join(m, angle, angle, interleaved)
    return x * m.Cos(angle) + join(m, -b, a, interleaved) * m.Sin(angle)


@pytest.mark.parametrize("size", [8, 4])
@pytest.mark.parametrize("by_halves", [False, True])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("heads_axis", [1, 2])
def test_every_spelling(heads_axis, interleaved, by_halves, size):
    m = Builder()
    x = m.input("x", "B", 3, "S", 8) if heads_axis == 1 else m.input("x", "B", "S", 3, 8)
    y = rotate(m, x if size == 8 else x.slice(0, size), size, heads_axis, interleaved=interleaved, by_halves=by_halves)
    y = y if size == 8 else m.Concat(y, x.slice(size, 8), axis=-1)
    attrs = only(optimized(m, y), "RotaryEmbedding").attrs
    assert attrs.get("interleaved", 0) == interleaved
    assert attrs.get("rotary_embedding_dim", 8) == size


def test_the_head_split_is_absorbed():
    m = Builder()
    x = m.input("x", "B", "S", 24)
    model = optimized(m, rotate(m, x.reshape(0, 0, 3, 8).transpose(0, 2, 1, 3), 8, 1))
    assert only(model, "RotaryEmbedding").inputs[0].name == "x"


@pytest.mark.parametrize(
    ("table", "turned", "fuses"),
    [
        (np.tile(np.arange(12.0).reshape(3, 4), 2), lambda m, a, b: (-b, a), True),
        (np.arange(24.0).reshape(3, 8), lambda m, a, b: (-b, a), False),
        (np.tile(np.arange(24.0).reshape(2, 3, 4), 2), lambda m, a, b: (-b, a), False),
        (np.tile(np.arange(12.0).reshape(3, 4), 2), lambda m, a, b: (-a, b), False),
        (np.tile(np.arange(12.0).reshape(3, 4), 2), lambda m, a, b: (b, -a), False),
    ],
    ids=["paired", "unpaired angles", "angles by head", "halves not swapped", "other direction"],
)
def test_constant_tables_and_near_misses(table, turned, fuses):
    m = Builder()
    x = m.input("x", "B", 2, 3, 8)
    y = x * np.cos(table) + m.Concat(*turned(m, *m.Split(x, axis=-1, num_outputs=2, outputs=2)), axis=-1) * np.sin(
        table
    )
    assert counts(optimized(m, y, passes=["fuse-rotary"]))["RotaryEmbedding"] == fuses
