import functools
import math
from fractions import Fraction

import numpy as np
import onnx.parser
import pytest

from onnx_opt import OnnxOptError, Session, optimize
from onnx_opt.testing import check
from tests.judge import apply_pass, assert_same, one_node, operators, run_onnxruntime

CROP, HALF = "tf_crop_and_resize", Fraction(1, 2)
COORDINATES = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric", CROP]
ROUNDINGS = {
    "floor": math.floor,
    "ceil": math.ceil,
    "round_prefer_floor": lambda position: math.ceil(position - HALF),
    "round_prefer_ceil": lambda position: math.floor(position + HALF),
}


def position_of(cell, old, new, scale, start, end, mode):
    """The specification's formulas, in exact arithmetic."""
    if mode == CROP:
        return (start + (cell * (end - start) / (new - 1) if new > 1 else (end - start) / 2)) * (old - 1)
    if new == 1 and mode in ("align_corners", "pytorch_half_pixel"):
        return 0
    if mode == "align_corners":
        return Fraction(cell * (old - 1), new - 1)
    offset = old * HALF * (1 - new / (scale * old)) if mode == "half_pixel_symmetric" else 0
    return cell / scale if mode == "asymmetric" else offset + (cell + HALF) / scale - HALF


def weights_at(position, old, scale, *, mode, nearest_mode="", cubic_coeff_a=-0.75, antialias=0, exclude_outside=0):
    row, a = np.zeros(old), cubic_coeff_a
    if mode == "nearest":
        row[min(max(ROUNDINGS[nearest_mode](position), 0), old - 1)] = 1
        return row
    for cell in range(old) if exclude_outside else range(-40, old + 40):
        d = abs(cell - float(position)) * (min(float(scale), 1) if antialias else 1)
        cubic = (a + 2) * d**3 - (a + 3) * d**2 + 1 if d <= 1 else a * (d**3 - 5 * d**2 + 8 * d - 4) * (d < 2)
        row[min(max(cell, 0), old - 1)] += max(1 - d, 0) if mode == "linear" else cubic
    return row / (row.sum() or 1)


def resized(x, axes, scales, lengths, roi, coordinates, **sampling):
    """One dense matrix for each axis."""
    y, outside = x.astype(np.float64), np.zeros([1] * x.ndim, bool)
    for axis, scale, new, start, end in zip(axes, scales, lengths, roi[: len(axes)], roi[len(axes) :], strict=True):
        old = x.shape[axis]
        positions = [position_of(cell, old, new, scale, start, end, coordinates) for cell in range(new)]
        matrix = np.array([weights_at(position, old, scale, **sampling) for position in positions])
        y = np.moveaxis(np.tensordot(matrix, y, (1, axis)), 0, axis)
        beyond = [coordinates == CROP and not 0 <= position <= old - 1 for position in positions]
        outside = outside | np.moveaxis(np.array(beyond, ndmin=x.ndim), -1, axis)
    return np.where(outside, 7, y).astype(x.dtype)


@functools.cache
def random_resize(seed):
    """A model, its feed, the right result, and whether ONNX Runtime has a kernel for it."""
    rng = np.random.default_rng(seed)
    usual = seed % 2 == 0
    rank = 4 if usual else int(rng.integers(1, 6))
    axes = [3, 2] if usual else rng.permutation(rank)[: rng.integers(1, 4)].tolist()
    shape = [int(rng.integers(4, 12)) if axis in axes else 2 for axis in range(rank)]
    x, old = rng.uniform(-1, 1, shape).astype(np.float32), [shape[axis] for axis in axes]
    sampling, coordinates = {"mode": ["nearest", "linear", "cubic"][seed % 3]}, str(rng.choice(COORDINATES))
    if sampling["mode"] == "nearest":
        sampling["nearest_mode"] = str(rng.choice(list(ROUNDINGS)))
    else:
        sampling |= {"antialias": int(rng.integers(2)), "cubic_coeff_a": float(rng.choice([-0.5, -0.75]))}
        sampling["exclude_outside"] = int(rng.integers(2)) * (sampling["antialias"] or sampling["mode"] == "cubic")
    roi = np.array([*rng.choice([0, 0.25, -0.125], len(axes)), *rng.choice([1, 0.75, 1.25], len(axes))], np.float32)
    inputs = {"x": x, "roi": roi if coordinates == CROP else None, "scales": None, "sizes": None}
    policy = str(rng.choice(["scales", "scales", "stretch", "stretch", "not_larger", "not_smaller"]))
    if policy == "scales":
        inputs["scales"] = rng.choice([0.3, 0.5, 0.625, 1.25, 1.5, 2, 2.3], len(axes)).astype(np.float32)
        scales, policy = [Fraction(scale) for scale in inputs["scales"].tolist()], "stretch"
        lengths = [math.floor(length * scale) for length, scale in zip(old, scales, strict=True)]
    else:
        inputs["sizes"] = rng.integers(1 if policy == "stretch" else 3, 14, len(axes))
        scales = [Fraction(size, length) for size, length in zip(inputs["sizes"].tolist(), old, strict=True)]
        if policy != "stretch":
            scales = [(min if policy == "not_larger" else max)(scales)] * len(axes)
        lengths = [math.floor(length * scale + HALF) for length, scale in zip(old, scales, strict=True)]
    expected = resized(x, axes, scales, lengths, list(map(Fraction, roi.tolist())), coordinates, **sampling)
    model, feed = one_node(
        "Resize",
        inputs,
        expected,
        shapes={"x": [dim if axis in axes else f"d{axis}" for axis, dim in enumerate(shape)]},
        axes=[axis - rank * (seed % 4 == 1) for axis in axes],
        coordinate_transformation_mode=coordinates,
        extrapolation_value=7.0,
        keep_aspect_ratio_policy=policy,
        **sampling,
    )
    return model, feed, expected, usual


@pytest.mark.parametrize("first", range(0, 240, 60))
def test_random_nodes_become_tables_that_match_the_specification_and_onnx_runtime(first):
    declined = 0
    for seed in range(first, first + 60):
        model, feed, expected, usual = random_resize(seed)
        lowered, reasons = apply_pass("precompute-resize", model)
        if reasons:
            assert "runtimes disagree" in reasons[0], seed
            declined += 1
            continue
        assert "Resize" not in operators(lowered), seed
        assert_same(run_onnxruntime(lowered, feed), [expected])
        if usual:
            assert_same(run_onnxruntime(lowered, feed), run_onnxruntime(model, feed))
    assert declined < 10


@pytest.mark.parametrize("first", range(0, 60, 15))
def test_sessions_follow_the_specification(first, device):
    for seed in range(first, first + 15):
        model, feed, expected, _ = random_resize(seed)
        assert_same(Session(model, device=device).run(None, feed), [expected])


def resize(shape, scales=None, sizes=None, *, dtype=np.float32, roi=None, **options):
    x = np.random.default_rng(0).uniform(0, 100, shape).astype(dtype)
    scales, roi = (None if values is None else np.array(values, np.float32) for values in (scales, roi))
    return one_node("Resize", {"x": x, "roi": roi, "scales": scales, "sizes": sizes}, x, **options)


@pytest.mark.parametrize(
    ("options", "ops"),
    [
        ({"scales": [1, 1]}, "Identity"),
        ({"scales": [2, 3], "dtype": np.uint8}, "Gather Gather"),
        ({"scales": [0.125, 1]}, "Gather"),
        ({"scales": [1, 2], "mode": "linear"}, "Gather Mul ReduceSum"),
        ({"scales": [1, 2], "mode": "linear", "opset": 11, "roi": []}, "Gather Mul ReduceSum"),
        ({"scales": [], "sizes": [4, 9], "opset": 11, "roi": []}, "Gather"),
        ({"scales": [1, 0.5], "mode": "cubic", "coordinate_transformation_mode": "asymmetric"}, "Gather"),
        (
            {"scales": [1, 2], "coordinate_transformation_mode": "tf_half_pixel_for_nn", "opset": 11, "roi": []},
            "Gather",
        ),
        ({"scales": [1, 2], "coordinate_transformation_mode": CROP, "roi": [0, -1, 1, 1]}, "Gather Where"),
        ({"scales": [1, 2], "mode": "linear", "dtype": np.float16}, "Cast Gather Mul ReduceSum Cast"),
    ],
)
def test_only_the_needed_nodes_are_made(options, ops):
    model, feed = resize((4, 6), **options)
    check("precompute-resize", model, ops=ops.split(), feeds=[feed])


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(
    ("op", "opset", "factor"), [("Upsample", 7, 2.5), ("Upsample", 9, 2.5), ("Resize", 10, 2.5), ("Resize", 10, 0.625)]
)
def test_old_opsets_keep_their_meaning(op, opset, factor, mode, device):
    x, scales = np.random.default_rng(0).random((2, 2, 5, 8), np.float32), [1.0, 1.0, 2.0, factor]
    inputs, attributes = ({}, {"scales": scales}) if opset == 7 else ({"scales": np.array(scales, np.float32)}, {})
    model, feed = one_node(op, {"x": x, **inputs}, x, opset=opset, mode=mode, **attributes)
    assert op not in [node.op for node in check("precompute-resize", model, feeds=[feed]).graph.nodes]
    assert_same(Session(model, device=device).run(None, feed), run_onnxruntime(model, feed))


@pytest.mark.parametrize("antialias", [0, 1])
@pytest.mark.parametrize("coordinates", COORDINATES[:-1])
def test_long_axes_round_their_positions_as_onnx_runtime_does(coordinates, antialias):
    options = {"mode": "linear", "antialias": antialias, "coordinate_transformation_mode": coordinates}
    model, feed = resize((3, 1500), sizes=[5, 2300], **options)
    check("precompute-resize", model, ops=["Gather", "Mul", "ReduceSum"] * 2, feeds=[feed])


def test_sizes_may_take_a_dynamic_batch_from_the_input():
    model = """g (float[N,2,3,4] x) => (float[N,2,7,5] y) <int64[2] target = {7,5}>
        { lead = Shape<end = 2>(x)  sizes = Concat<axis = 0>(lead, target)  y = Resize(x, , , sizes) }"""
    check("precompute-resize", model, ops=["Gather", "Gather"])


def test_the_tables_grow_with_the_sides_and_not_the_area():
    model, _ = resize((1, 1, 1, 1), [1, 1, 2, 2], mode="linear", shapes={"x": (2, 3, 2048, 2048)})
    lowered, reasons = apply_pass("precompute-resize", model)
    assert not reasons
    assert lowered.ByteSize() < 2 * 4096 * 2 * 8 + 1000


@pytest.mark.parametrize(
    ("shape", "options", "reason"),
    [
        ((2, 10), {"scales": [1, 0.7]}, "size depends on rounding"),
        (
            (2, 12),
            {"scales": [1, 1.1], "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"},
            "cells",
        ),
        ((2, 4), {"scales": [1, 2], "mode": "linear", "dtype": np.uint8}, "integers"),
        ((5, 5), {"scales": [1.125, 1.125], "mode": "linear"}, "keeps its length"),
        ((5, 5), {"sizes": [5, 9], "coordinate_transformation_mode": CROP, "roi": [0.5, 0, 1, 1]}, "keeps its length"),
        ((2, 4), {"scales": [1, 2], "shapes": {"x": [2, "W"]}}, "run time"),
        ((2, 4), {"sizes": [2, 8], "shapes": {"x": ["N", 4]}}, "run time"),
        ((2, 4), {"scales": [1, 2], "fed": ["x", "scales"]}, "run time"),
        ((2, 4), {"sizes": [2, 10**12]}, "bytes"),
    ],
)
def test_what_cannot_be_tabled_is_left(shape, options, reason):
    model, _ = resize(shape, **options)
    assert reason in apply_pass("precompute-resize", model)[1][0]
    assert [node.op for node in optimize(model, target="cuda").graph.nodes] == ["Resize"]


def test_a_size_that_depends_on_rounding_is_not_folded(device):
    text = """<ir_version: 10, opset_import: ["": 18]> g (float[2,10] x) => (int64[2] y) <float[2] s = {1,0.7}>
        { small = Resize(x, , s)  y = Shape(small) }"""
    check(None, text, ops=["Resize", "Shape"])
    (shape,) = Session(onnx.parser.parse_model(text), device=device).run(None, {"x": np.ones((2, 10), np.float32)})
    assert shape.tolist() == [2, 6]  # float32's 0.7 is a little less than 0.7


def test_interpolated_integers_are_rounded_and_saturated(device):
    x = np.array([0, 0, 255, 255], np.uint8)
    model, feed = one_node("Resize", {"x": x, "roi": None, "scales": np.float32([2])}, x, mode="cubic")
    exact = resized(x.astype(float), [0], [Fraction(2)], [8], [0, 1], "half_pixel", mode="cubic")
    assert_same(Session(model, device=device).run(None, feed), [np.rint(exact).clip(0, 255).astype(np.uint8)])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scales": [1, -2]}, "positive scales"),
        ({"scales": [2]}, "2 positive scales"),
        ({"sizes": [2, -1]}, "not negative"),
        ({"scales": [1, 2], "sizes": [2, 8]}, "exactly one"),
        ({"scales": [1, 2], "mode": "area"}, "no mode 'area'"),
        ({"scales": [1, 2], "coordinate_transformation_mode": CROP}, "needs a roi"),
    ],
)
def test_bad_parameters_are_named(options, message, device):
    model, feed = resize((2, 4), fed=["x", "scales", "sizes"], **options)
    with pytest.raises(OnnxOptError, match=message):
        Session(model, device=device).run(None, feed)
