"""Convolutions and pools, which share their geometry."""

import numpy as np
import pytest

from onnx_opt.rewriter.errors import UnsupportedError
from onnx_opt.rewriter.ir import dims
from onnx_opt.rewriter.ops.nn import convolutions
from onnx_opt.rewriter.ops.nn.windows import Windows
from tests.rewriter.ops.single_node import agree, compute, sample

SEEDS = range(40)


def random_window(seed, *, pool=False):
    """Sizes and attributes, away from the automatic padding that ONNX Runtime refuses or gets wrong."""
    rng = np.random.default_rng(seed)
    rank, auto_pad = rng.integers(1, 4), str(rng.choice(["NOTSET"] * 3 + ["VALID", "SAME_UPPER", "SAME_LOWER"]))
    kernel, strides, dilations = (rng.integers(1, high, rank) for high in (4, 4, 2 if "SAME" in auto_pad else 3))
    if pool and "SAME" in auto_pad:
        strides = np.minimum(strides, kernel)
    window = {"kernel_shape": kernel.tolist(), "strides": strides.tolist(), "dilations": dilations.tolist()}
    if auto_pad == "NOTSET":
        window["pads"] = rng.integers(0, np.tile(kernel, 2) if pool else 4, 2 * rank).tolist()
    return rng.integers(5, 10, rank).tolist(), window | {"auto_pad": auto_pad}


def filters(seed):
    """Groups, and the channels and filters of each."""
    return [(1, 3, 4), (2, 2, 3), (3, 1, 1), (2, 1, 2)][seed % 4]


@pytest.mark.parametrize("seed", SEEDS)
def test_conv(seed):
    (sizes, window), (group, channels, count) = random_window(seed), filters(seed)
    x, w = sample(2, group * channels, *sizes), sample(group * count, channels, *window["kernel_shape"])
    agree("Conv", x, w, sample(group * count) if seed % 3 else None, group=group, **window)


@pytest.mark.parametrize("budget", [1, 1000, 4000])
def test_conv_in_pieces(monkeypatch, budget):
    monkeypatch.setattr(convolutions, "_UNFOLDED", budget)
    agree("Conv", sample(5, 2, 11, 9), sample(3, 2, 3, 3), pads=[1, 0, 1, 2])


def test_conv_of_half_floats_and_of_no_images():
    agree("Conv", *(sample(*shape, dtype="float16") for shape in [(1, 4, 6), (2, 4, 3), (2,)]), tolerance=1e-3)
    agree("Conv", sample(0, 4, 6), sample(2, 4, 3))


@pytest.mark.parametrize("seed", SEEDS)
def test_conv_integer(seed):
    (sizes, window), (group, channels, count) = random_window(seed), filters(seed)
    x_type, w_type = np.random.default_rng(seed).choice(["int8", "uint8"], 2)
    x = sample(2, group * channels, *sizes, dtype=x_type)
    w = sample(group * count, channels, *window["kernel_shape"], dtype=w_type)
    x_zero, w_zero = sample(dtype=x_type, seed=seed), sample(*w.shape[: seed % 3 == 0], dtype=w_type, seed=seed)
    centered = x.astype("f") - x_zero, w.astype("f") - w_zero.reshape(-1, *[1] * (w.ndim - 1))
    want = compute("Conv", *centered, group=group, **window)[0].astype("int32")
    agree("ConvInteger", x, w, x_zero, w_zero, group=group, want=[want], **window)


@pytest.mark.parametrize("seed", SEEDS)
def test_conv_transpose(seed):
    (sizes, window), (group, channels, count) = random_window(seed), filters(seed)
    x, w = sample(2, group * channels, *sizes), sample(group * channels, count, *window["kernel_shape"])
    if "pads" in window:
        window["pads"] = [pad % 3 for pad in window["pads"]]
    if seed % 2:
        window["output_padding"] = [stride - 1 for stride in window["strides"]]
    if seed % 5 == 0:
        window["output_shape"] = [
            (size - 1) * stride + 1 for size, stride in zip(sizes, window["strides"], strict=True)
        ]
        window.pop("output_padding", None)
    agree("ConvTranspose", x, w, sample(group * count), group=group, **window)


@pytest.mark.parametrize("seed", SEEDS)
def test_pools(seed):
    sizes, window = random_window(seed, pool=True)
    x, window["ceil_mode"] = sample(2, 3, *sizes), seed % 2
    agree("MaxPool", x, outputs=2, storage_order=seed // 2 % 2, **window)
    agree("MaxPool", sample(2, 3, *sizes, dtype="int8"), **window)
    agree("LpPool", x, p=1 + seed % 3, **window)
    agree("AveragePool", x, **window)
    if not window["ceil_mode"] or max(window["dilations"]) == 1:
        agree("AveragePool", x, count_include_pad=1, **window)


def test_cells_added_by_ceil_mode_do_not_count():
    x, window = np.ones((1, 1, 5), "f"), {"kernel_shape": [2], "strides": [2], "ceil_mode": 1, "count_include_pad": 1}
    agree("AveragePool", x, want=[np.ones((1, 1, 3), "f")], **window)
    with pytest.raises(UnsupportedError, match="no agreed result"):
        agree("AveragePool", x[..., :4], dilations=[2], want=[np.ones((1, 1, 2), "f")], **window)


def test_max_pool_never_points_into_padding():
    x = np.full((1, 1, 2), -128, "int8")
    assert compute("MaxPool", x, outputs=2, kernel_shape=[2], pads=[1, 1])[1].tolist() == [[[0, 0, 1]]]


@pytest.mark.parametrize("op", ["GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"])
def test_global_pools(op):
    agree(op, sample(2, 3, 4, 5), version=18)


def test_max_unpool():
    window = {"kernel_shape": [2, 2], "strides": [2, 2]}
    agree("MaxUnpool", *compute("MaxPool", sample(2, 3, 4, 6), outputs=2, **window), **window)


def test_col2im():
    image, block = np.array([5, 7]), np.array([2, 3])
    agree("Col2Im", sample(2, 18, 12), image, block, strides=[2, 1], dilations=[1, 2], pads=[1, 0, 0, 1])


@pytest.mark.parametrize("masked", [False, True])
def test_deform_conv(masked):
    x, w, offset, mask = sample(2, 4, 5, 6), sample(6, 2, 2, 3), sample(2, 24, 3, 4) * 2, sample(2, 12, 3, 4)
    window = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 1, 0, 1]}
    agree("DeformConv", x, w, offset, sample(6), mask if masked else None, group=2, offset_group=2, **window)


def test_symbolic_sizes_stay_simple():
    size = dims.named("size")
    assert Windows.of([size], [3], pads=[1, 1]).output == (size,)
    assert Windows.of([2 * size], [3], strides=[2], auto_pad="SAME_UPPER").pads == (0, 1)


@pytest.mark.parametrize(
    ("x", "w", "attributes"),
    [
        ((1, 3, 5), (2, 2, 3), {}),
        ((1, 2, 5), (3, 1, 3), {"group": 2}),
        ((1, 2, 5), (2, 2, 3), {"kernel_shape": [2]}),
        ((1, 2, 5), (2, 2, 3), {"strides": [0]}),
        ((1, 2, 5), (2, 2, 3), {"pads": [1]}),
        ((1, 2, 5), (2, 2, 3), {"auto_pad": "SAME"}),
        ((1, 2, 2), (2, 2, 3), {}),
    ],
)
def test_a_convolution_that_does_not_fit_fails(x, w, attributes):
    with pytest.raises(ValueError):
        compute("Conv", sample(*x), sample(*w), **attributes)
