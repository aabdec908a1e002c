import itertools

import numpy as np
import pytest

from onnx_opt import Session, optimize
from tests.judge import apply_pass, assert_same, one_node, operators, run_onnxruntime

MIXES = list(itertools.product([np.uint8, np.int8], repeat=2))


def noise(rng, shape, dtype):
    return np.asarray(rng.integers(0, 256, shape)).astype(dtype)


def some(rng, names):
    return [name for name in names if rng.random() < 0.4]


def pick(rng, options):
    return options[rng.integers(len(options))]


def convolve(x, w, x_zero, w_zero, *, group=1, strides=None, dilations=None, pads=None, auto_pad="NOTSET"):
    """The definition, one output cell at a time."""
    rank = x.ndim - 2
    strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank
    x = x.astype(np.int64) - (0 if x_zero is None else x_zero)
    w = w.astype(np.int64) - (0 if w_zero is None else w_zero.reshape(-1, 1, *[1] * rank))
    spans = (np.array(w.shape[2:]) - 1) * dilations + 1
    if auto_pad.startswith("SAME"):
        total = np.maximum((np.ceil(np.divide(x.shape[2:], strides)) - 1) * strides + spans - x.shape[2:], 0)
        before = (total + (auto_pad == "SAME_LOWER")) // 2
        pads = np.concatenate([before, total - before]).astype(int)
    x = np.pad(x, [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)])
    y = np.zeros((len(x), len(w), *((x.shape[2:] - spans) // strides + 1)), np.int64)
    for cell in np.ndindex(y.shape[2:]):
        window = [slice(i * s, i * s + span, d) for i, s, span, d in zip(cell, strides, spans, dilations, strict=True)]
        patches = x[..., *window].reshape(len(x), group, -1)
        y[..., *cell] = np.einsum("ngk,gmk->ngm", patches, w.reshape(group, len(w) // group, -1)).reshape(len(x), -1)
    return y.astype(np.int32)


def multiply(a, b, a_zero, b_zero):
    a_zero = 0 if a_zero is None else a_zero[:, None] if a_zero.ndim == 1 < a.ndim else a_zero
    return np.asarray((a.astype(np.int64) - a_zero) @ (b.astype(np.int64) - (0 if b_zero is None else b_zero))).astype(
        np.int32
    )


def random_convolution(seed):
    rng = np.random.default_rng(seed)
    (x_type, w_type), rank, group = MIXES[seed % 4], pick(rng, [1, 2, 2, 3]), pick(rng, [1, 1, 2, 3])
    kernel, strides, dilations = (rng.integers(1, top, rank).tolist() for top in (5, 4, 3))
    attributes = {"group": group, "strides": strides}
    if rng.random() < 0.6:
        attributes |= {"pads": rng.integers(0, 3, 2 * rank).tolist(), "dilations": dilations}
    else:
        attributes["auto_pad"] = pick(rng, ["SAME_UPPER", "SAME_LOWER", "VALID"])
        kernel = [max(size, stride - 1) for size, stride in zip(kernel, strides, strict=True)]
    w = noise(rng, (group * rng.integers(1, 4), rng.integers(1, 4), *kernel), w_type)
    xs = [noise(rng, (batch, group * w.shape[1], *rng.integers(7, 11, rank)), x_type) for batch in (2, 1)]
    x_zero = pick(rng, [None, np.zeros((), x_type), *(noise(rng, shape, x_type) for shape in ((), (), (), (1,)))])
    w_zero = pick(rng, [None, np.zeros((), w_type), *(noise(rng, shape, w_type) for shape in ((), (1,), len(w)))])
    dynamic, rest = rng.random() < 0.5, {"w": w, "x_zero": x_zero, "w_zero": w_zero}
    expected = [convolve(x, *rest.values(), **attributes) for x in xs[: 1 + dynamic]]
    model, feed = one_node(
        "ConvInteger",
        {"x": xs[0], **rest},
        expected[0],
        fed=["x", *some(rng, rest)],
        shapes={"x": ["N", xs[0].shape[1], *"DHW"[:rank]]} if dynamic else None,
        opset=pick(rng, [10, 11, 13, 21]),
        **attributes,
    )
    return model, [(feed | {"x": x}, y) for x, y in zip(xs, expected, strict=False)]


def random_product(seed):
    rng = np.random.default_rng(seed)
    (a_type, b_type), (rows, depth, columns) = MIXES[seed % 4], rng.integers(1, 6, 3).tolist()
    a_shape = pick(rng, [(depth,), (rows, depth), (rows, depth), (3, rows, depth), (2, 1, rows, depth)])
    b_shape = pick(rng, [(depth,), (depth, columns), (depth, columns), (3, depth, columns)])
    a_zeros, b_zeros = [None, (), ()], [None, (), ()]
    if len(a_shape) > 1 and len(b_shape) > 1:
        a_zeros += [(1,), (rows,) if len(a_shape) == 2 else (*a_shape[:-1], 1)]
        b_zeros += [(1,), (columns,) if len(b_shape) == 2 else (3, 1, columns)]
    shapes = {"a": a_shape, "b": b_shape, "a_zero": pick(rng, a_zeros), "b_zero": pick(rng, b_zeros)}
    inputs = {
        name: None if shape is None else noise(rng, shape, a_type if name[0] == "a" else b_type)
        for name, shape in shapes.items()
    }
    expected = multiply(*inputs.values())
    hidden = {name: [None] * len(shapes[name]) for name in some(rng, "ab")}
    fed, opset = [pick(rng, "aab"), *some(rng, inputs)], pick(rng, [10, 13, 21])
    model, feed = one_node("MatMulInteger", inputs, expected, fed=fed, shapes=hidden, opset=opset)
    return model, [(feed, expected)]


RANDOM = [("decompose-conv-integer", random_convolution), ("decompose-matmul-integer", random_product)]


@pytest.mark.parametrize("seeds", [range(start, start + 40) for start in range(0, 160, 40)])
@pytest.mark.parametrize(("name", "make"), RANDOM)
def test_random_nodes_lose_their_zero_points_and_stay_exact(name, make, seeds):
    for seed in seeds:
        model, runs = make(seed)
        lowered, reasons = apply_pass(name, model)
        assert not reasons, seed
        assert not any(any(node.input[2:]) for node in lowered.graph.node if "Integer" in node.op_type), seed
        for feed, expected in runs:
            assert_same(run_onnxruntime(lowered, feed), [expected])


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.parametrize("make", [random_convolution, random_product])
def test_sessions_are_exact_before_and_after_lowering(make, seed, device):
    model, runs = make(seed)
    for session in Session(model, device=device), Session(optimize(model, target="cuda"), device=device):
        for feed, expected in runs:
            assert_same(session.run(None, feed), [expected])


def convolution(x_zero, w_zero, *, x_shape=(2, 3, 10, 10), w_shape=(4, 3, 3, 3), **options):
    rng = np.random.default_rng(0)
    inputs = {"x": noise(rng, x_shape, np.uint8), "w": noise(rng, w_shape, np.uint8)}
    inputs |= {name: None if z is None else np.array(z, np.uint8) for name, z in (("xz", x_zero), ("wz", w_zero))}
    return one_node("ConvInteger", inputs, np.zeros(x_shape, np.int32), **options)


@pytest.mark.parametrize(
    ("x_zero", "w_zero", "options", "ops"),
    [
        (0, 0, {"pads": [1] * 4}, "ConvInteger"),
        (9, None, {}, "ConvInteger Sub"),
        (9, 0, {"pads": [1] * 4}, "Pad ConvInteger Sub"),
        (9, 0, {"auto_pad": "SAME_UPPER", "shapes": {"x": "NCHW"}}, "Pad ConvInteger Sub"),
        (None, 7, {"pads": [1] * 4}, "ConvInteger ConvInteger Mul Sub"),
        (9, 7, {}, "ConvInteger Sub ConvInteger Mul Sub"),
        (9, None, {"fed": ["x", "xz"]}, "ConvInteger Cast Mul Sub"),
        (9, None, {"pads": [1] * 4, "opset": 10}, "Cast Pad Cast ConvInteger Sub"),
        (9, None, {"auto_pad": "SAME_UPPER", "strides": [4, 4], "w_shape": (4, 3, 1, 1)}, "ConvInteger Sub"),
    ],
)
def test_only_the_needed_corrections_are_made(x_zero, w_zero, options, ops):
    model, feed = convolution(x_zero, w_zero, **options)
    lowered, _ = apply_pass("decompose-conv-integer", model)
    assert operators(lowered) == ops.split()
    assert_same(run_onnxruntime(lowered, feed), run_onnxruntime(model, feed))


def test_the_weights_zero_point_costs_one_filter_for_each_group():
    model, _ = convolution(None, 7, x_shape=(1, 6, 5, 5), w_shape=(64, 3, 3, 3), group=2)
    lowered, _ = apply_pass("decompose-conv-integer", model)
    filters = {tensor.name: tensor.dims[:1] for tensor in lowered.graph.initializer}
    assert [filters[node.input[1]] for node in lowered.graph.node if node.op_type == "ConvInteger"] == [[64], [2]]


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER"])
def test_auto_pad_follows_every_remainder_of_a_dynamic_size(auto_pad):
    model, _ = convolution(200, 3, w_shape=(4, 3, 5, 2), auto_pad=auto_pad, strides=[4, 3], shapes={"x": "NCHW"})
    lowered, _ = apply_pass("decompose-conv-integer", model)
    for size in range(1, 13):
        feed = {"x": noise(np.random.default_rng(size), (1, 3, size, size), np.uint8)}
        assert_same(run_onnxruntime(lowered, feed), run_onnxruntime(model, feed))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"auto_pad": "SAME_UPPER", "strides": [5, 5]}, "runtimes disagree"),
        ({"fed": ["x", "w"], "shapes": {"w": ["M", 3, 3, 3]}}, "shape of the weights"),
        ({"fed": ["x", "xz"], "shapes": {"xz": ["Z"]}}, "single number"),
    ],
)
def test_convolutions_that_cannot_be_shown_equal_are_left(options, reason):
    lowered, reasons = apply_pass("decompose-conv-integer", convolution([9], 7, **options)[0])
    assert operators(lowered) == ["ConvInteger"]
    assert reason in reasons[0]


def test_zero_points_by_row_and_column_store_no_outer_product():
    rng, side = np.random.default_rng(0), 256
    shapes = {"x": (side, 4), "b": (4, side), "a_zero": side, "b_zero": side}
    inputs = {name: noise(rng, shape, np.uint8) for name, shape in shapes.items()}
    expected = multiply(*inputs.values())
    model, feed = one_node("MatMulInteger", inputs, expected)
    lowered = optimize(model, target="cuda").to_proto()
    assert lowered.ByteSize() < 8 * model.ByteSize()
    assert_same(run_onnxruntime(lowered, feed), [expected])


def test_terms_that_overflow_int32_cancel():
    depth = 40_000
    full = np.array(255, np.uint8)
    inputs = {"x": np.full((2, depth), 254, np.uint8), "b": np.full((depth, 3), 253, np.uint8), "az": full, "bz": full}
    expected = np.full((2, 3), 2 * depth, np.int32)
    model, feed = one_node("MatMulInteger", inputs, expected)
    assert_same(run_onnxruntime(apply_pass("decompose-matmul-integer", model)[0], feed), [expected])
