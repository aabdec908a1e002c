"""The kernels that sort, suppress, compact, scatter and pool regions, against ONNX Runtime."""

import numpy as np
import pytest

from onnx_opt import Session
from tests.judge import assert_same, run_onnxruntime
from tests.runtime.cuda.plans import for_any_size, parse, programs_of

TYPES = {"float32": "float", "float64": "double"}


def declared(feed, *, fixed=True):
    def shape(array):
        return f"[{','.join(str(size) if fixed else '?' for size in array.shape)}]" if array.ndim else ""

    return ", ".join(f"{TYPES.get(x.dtype.name, x.dtype.name)}{shape(x)} {name}" for name, x in feed.items())


def check(gpu, nodes, *feeds, constants="", outputs="y", tolerance=0, opset=18):
    """One program must serve the feeds. It is for any sizes if there are several."""
    model = parse(f"g ({declared(feeds[0], fixed=len(feeds) == 1)}) => ({outputs}) <{constants}> {{ {nodes} }}", opset)
    session = for_any_size(Session(model, device=gpu))
    for feed in feeds:
        assert_same(session.run(None, feed), run_onnxruntime(model, feed), tolerance)
    assert [program.cut for program in programs_of(session)] == [""]


def boxes_in(rng, *shape, side=30):
    corners = rng.integers(0, 100, (*shape, 2))
    return np.concatenate([corners, corners + rng.integers(-3, side, (*shape, 2))], -1).astype(np.float32)


@pytest.mark.parametrize(
    ("dtype", "shape", "axis", "k", "largest"),
    [
        ("float32", (70, 5), 1, 2, 1),
        ("float32", (2, 700, 3), 1, 37, 0),
        ("float32", (1, 9000), 1, 9000, 1),
        ("float32", (140_000,), 0, 1, 1),
        ("float32", (70_000,), 0, 5000, 0),
        ("int32", (2, 4500), 1, 300, 0),
        ("int64", (2500,), 0, 2100, 1),
        ("float64", (3, 33), 1, 33, 0),
    ],
)
def test_top_k_breaks_ties_by_the_index(dtype, shape, axis, k, largest, gpu):
    x = np.random.default_rng(0).integers(-400, 400, shape).astype(dtype)
    x *= 2**33 if dtype == "int64" else 1
    nodes = f"y, i = TopK<axis={axis}, largest={largest}>(x, k)"
    check(gpu, nodes, {"x": x}, constants=f"int64[1] k = {{{k}}}", outputs="y, i")


@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_puts_nan_above_infinity_and_the_zeros_together(largest, gpu):
    x = np.array([0, np.nan, -0.0, -np.inf, np.inf, 0, -np.nan, 1e-45, -1], np.float32)
    model = parse(f"g (float[9] x) => (y, i) <int64[1] k = {{9}}> {{ y, i = TopK<largest={largest}>(x, k) }}")
    assert_same(Session(model, device=gpu).run(None, {"x": x}), Session(model).run(None, {"x": x}), 0)


def test_one_program_sorts_rows_of_any_length(gpu):
    rng = np.random.default_rng(1)
    feeds = [{"x": rng.integers(0, 50, shape).astype(np.float32)} for shape in ((2, 40), (1, 1), (3, 5000))]
    check(gpu, "n = Shape<start=1>(x) y, i = TopK(x, n)", *feeds, outputs="y, i")


@pytest.mark.parametrize(
    ("images", "classes", "count", "most", "centered"),
    [(1, 1, 1100, 2**63 - 1, 0), (2, 3, 300, 20, 0), (1, 2, 70, 9, 1)],
)
def test_suppression_keeps_the_same_boxes_in_the_same_order(images, classes, count, most, centered, gpu):
    """Corners and scores are small integers, so scores tie and overlaps lie right at the threshold."""
    rng = np.random.default_rng(count)
    feed = {"b": boxes_in(rng, images, count), "s": rng.integers(0, 40, (images, classes, count)).astype(np.float32)}
    constants = f"int64[1] m = {{{most}}}, float[1] o = {{0.25}}, float[1] t = {{1}}"
    check(gpu, f"y = NonMaxSuppression<center_point_box={centered}>(b, s, m, o, t)", feed, constants=constants)


def test_one_program_suppresses_for_any_sizes_and_thresholds(gpu):
    rng = np.random.default_rng(2)
    feeds = [
        {
            "b": boxes_in(rng, images, count),
            "s": rng.random((images, classes, count), np.float32),
            "m": np.array(most),
            "o": np.array(0.3, np.float32),
            "t": np.array(least, np.float32),
        }
        for images, classes, count, most, least in ((2, 2, 50, 7, 0.1), (1, 1, 4200, 99, 0.97), (1, 3, 9, 5, 2))
    ]
    check(gpu, "y = NonMaxSuppression(b, s, m, o, t)", *feeds, feeds[0] | {"m": np.array(0)})


def test_non_zero_and_compress_list_in_order(gpu):
    rng = np.random.default_rng(3)
    shares = {(3, 5, 7): 0.5, (2, 90, 101): 0.3, (1, 1, 1): 0, (2, 3, 400): 1}
    feeds = [{"x": (rng.random(shape) < share).astype(np.float32)} for shape, share in shares.items()]
    feeds = [feed | {"c": rng.random(max(feed["x"].shape[2] - 2, 1)) < 0.5} for feed in feeds]
    nodes = "y = NonZero(x) z = Compress<axis=2>(x, c) w = Compress(x, c)"
    check(gpu, nodes, *feeds, outputs="y, z, w")
    check(gpu, nodes, feeds[0], outputs="y, z, w")


@pytest.mark.parametrize(
    ("reduction", "dtype"),
    [("none", "float32"), ("add", "float32"), ("add", "int64"), ("mul", "int8"), ("max", "float32"), ("min", "int64")],
)
def test_scatters_with_repeated_indices(reduction, dtype, gpu):
    """Without a reduction, the last update wins."""
    rng = np.random.default_rng(4)
    feed = {
        "x": rng.integers(-9, 9, (50, 6)).astype(dtype),
        "i": rng.integers(-50, 50, (90, 4)),
        "u": rng.integers(-9, 9, (90, 4)).astype(dtype),
        "r": rng.integers(-50, 50, (90, 1)),
        "v": rng.integers(-9, 9, (90, 6)).astype(dtype),
    }
    how = f'<reduction="{reduction}">'
    nodes = f"y = ScatterElements{how}(x, i, u) s = Shape(v) e = Expand(r, s) z = ScatterElements{how}(x, e, v)"
    model = parse(f"g ({declared(feed)}) => (y, z, w) {{ {nodes} w = ScatterND{how}(x, r, v) }}", 18)
    session = Session(model, device=gpu)
    y, z, w = session.run(None, feed)
    assert_same([y, z], run_onnxruntime(model, feed)[:2], 0)
    assert_same([w], [z], 0)  # ONNX Runtime's own ScatterND races on repeated rows
    assert [program.cut for program in programs_of(session)] == [""]


@pytest.mark.parametrize(
    "attributes",
    [
        'sampling_ratio=2, coordinate_transformation_mode="output_half_pixel"',
        "spatial_scale=0.5",
        'mode="max", sampling_ratio=2',
        'mode="max", spatial_scale=0.25',
    ],
)
def test_roi_align_of_regions_inside_and_outside(attributes, gpu):
    rng = np.random.default_rng(5)
    corners = rng.uniform(-6, 20, (12, 2))
    regions = np.concatenate([corners, corners + rng.uniform(0.1, 15, (12, 2))], 1).astype(np.float32)
    regions[0] = -701, -903, 811, 607
    feed = {"x": rng.standard_normal((2, 5, 9, 11), np.float32), "r": regions, "i": rng.integers(0, 2, 12)}
    check(gpu, f"y = RoiAlign<output_height=3, output_width=2, {attributes}>(x, r, i)", feed, tolerance=1e-5)


def test_roi_align_finishes_on_regions_without_end(gpu):
    model = parse("g (float[1,1,4,4] x, float[3,4] r, int64[3] i) => (y) { y = RoiAlign(x, r, i) }", 18)
    regions = np.array([[-1e30, 0, 1e30, 2], [0, 0, np.inf, np.nan], [0, 0, 3, 3]], np.float32)
    feed = {"x": np.ones((1, 1, 4, 4), np.float32), "r": regions, "i": np.zeros(3, np.int64)}
    np.testing.assert_allclose(Session(model, device=gpu).run(None, feed)[0].ravel()[::2], [0, 1], atol=1e-6)
