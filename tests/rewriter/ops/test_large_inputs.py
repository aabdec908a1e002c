"""The host takes other routes through some operators once their inputs are large. Each is compared with the peer."""

import numpy as np
import pytest

from tests.rewriter.ops.differential import agree, agree_on_model, floats, one_node, run, run_as_on_device


@pytest.mark.parametrize("seed", range(40))
def test_depthwise_convolutions_of_wide_images(seed):
    rng = np.random.default_rng(seed)
    kernel, strides, dilations = rng.integers(1, [[6], [4], [3]], (3, 2)).tolist()
    pads = rng.integers(0, 5, 4).tolist()
    height = max(int(rng.choice([1, 2, 5, 13, 30])), (kernel[0] - 1) * dilations[0] + 1 - pads[0] - pads[2])
    channels = int(rng.choice([2, 7, 40]))
    x = floats(1 + seed % 2, channels, height, 100 * strides[1] + 10, seed=seed)
    window = {"strides": strides, "dilations": dilations, "pads": pads}
    agree("Conv", x, floats(channels, 1, *kernel), floats(channels), group=channels, **window)


@pytest.mark.parametrize("value", [np.inf, np.nan, 1e30])
def test_an_extreme_pixel_reaches_only_the_windows_that_hold_it(value):
    x = floats(1, 2, 12, 40)
    x[0, 1, 5, 7] = value
    (y,) = run("Conv", x, floats(2, 1, 3, 3), group=2, pads=[1] * 4)
    assert np.argwhere(~(np.abs(y) < 1e3)).tolist() == [
        [0, 1, row, column] for row in (4, 5, 6) for column in (6, 7, 8)
    ]


@pytest.mark.parametrize("group", [1, 2])
def test_a_batch_of_short_signals(group):
    agree("Conv", floats(9, 4, 5), floats(6, 4 // group, 3), floats(6), group=group, pads=[1, 1], strides=[2])


@pytest.mark.parametrize("seed", range(40))
def test_suppression_among_many_classes_of_uneven_size(seed):
    rng = np.random.default_rng(seed)
    batch = int(rng.integers(1, 3))
    classes = int(rng.choice([1, 3, 40]))
    count = int(rng.choice([1, 70, 500]))
    corners = rng.uniform(0, rng.choice([2, 40]), (batch, count, 2))  # on a small field, nearly all overlap
    boxes = np.concatenate([corners, corners + rng.uniform(4, 8, corners.shape)], -1).astype(np.float32)
    scores = (floats(batch, classes, count, seed=seed) + 2 * floats(batch, classes, 1)).round(1 + seed % 3)
    least = None if seed % 4 == 0 else np.float32([rng.normal()])
    agree("NonMaxSuppression", boxes, scores, [rng.choice([1, 3, 50, 2**62])], np.float32([rng.uniform()]), least)


def test_suppression_along_a_chain_of_rivals():
    lows = np.arange(200, dtype=np.float32)
    boxes = np.stack([lows, 0 * lows, lows + 2, 0 * lows + 1], -1)[None]
    (selected,) = run("NonMaxSuppression", boxes, -lows[None, None], [200], np.float32([0.3]))
    assert selected[:, 2].tolist() == list(range(0, 200, 2))


@pytest.mark.parametrize("reduction", ["add", "mul", "max", "min"])
@pytest.mark.parametrize("width", [1, 3, 64])
def test_many_rows_are_reduced_in_order(reduction, width):
    rows = (np.random.default_rng(width).random((900, 1)) ** 3 * 150).astype(np.int64) - 3
    inputs = floats(160, width), rows, floats(900, width, seed=1)
    agree_on_model(*one_node("ScatterND", inputs, reduction=reduction), 0)


@pytest.mark.parametrize("channels", [1, 3, 40])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_sampling_in_several_blocks_matches_the_formula(channels, mode, padding):
    x = floats(2, channels, 9, 7)
    x[0, 0, 0, 0] = np.inf  # a point outside the image is zero, not zero times the nearest pixel
    inputs = "GridSample", x, floats(2, 70, 61, 2)
    options = {"mode": mode, "padding_mode": padding, "opset": 20}
    np.testing.assert_array_equal(run(*inputs, **options)[0], run_as_on_device(*inputs, **options)[0], strict=True)


@pytest.mark.parametrize("op", ["Relu", "HardSigmoid", "HardSwish", "Clip"])
def test_activations_match_the_formula(op):
    x = 4 * floats(5000)
    x[:3] = np.inf, -np.inf, np.nan
    bounds = (np.float32(-1), np.float32(2)) if op == "Clip" else ()
    np.testing.assert_array_equal(run(op, x, *bounds)[0], run_as_on_device(op, x, *bounds)[0], strict=True)
