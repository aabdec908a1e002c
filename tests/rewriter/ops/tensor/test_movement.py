"""Shape, Reshape, Slice, Gather and the other operators that only move elements."""

import itertools

import numpy as np
import pytest

from onnx_opt import OnnxOptError
from tests.rewriter.ops.differential import agree, floats, run

X = floats(2, 3, 4)
END = 2**63 - 1


def ints(*values):
    return np.array(values, np.int64)


@pytest.mark.parametrize(
    ("op", "inputs", "options"),
    [
        ("Shape", [X], {"start": -2, "end": 9}),
        ("Size", [X], {}),
        ("ConstantOfShape", [ints()], {}),
        ("ConstantOfShape", [ints(2, 0)], {}),
        ("Dropout", [X, np.float32(0), np.True_], {"outputs": 2}),
        ("Reshape", [X, ints(0, -1, 2)], {}),
        ("Reshape", [X[:0], ints(3, 0)], {"allowzero": 1}),
        ("Flatten", [X], {"axis": -1}),
        ("Flatten", [X], {"axis": 3}),
        ("Squeeze", [X[:1, :, :1]], {}),
        ("Squeeze", [X[:1, :, :1]], {"axes": [-1], "opset": 11}),
        ("Unsqueeze", [X, ints(-1, 1)], {}),
        ("Transpose", [X], {}),
        ("Expand", [X[:, :1], ints(2, 1, 5, 1)], {}),
        ("Tile", [X, ints(2, 0, 3)], {}),
        ("Tile", [X, ints(2, 1, 3)], {}),
        ("DepthToSpace", [floats(2, 8, 2, 3)], {"blocksize": 2, "mode": "CRD"}),
        ("DepthToSpace", [floats(2, 8, 2, 3)], {"blocksize": 2}),
        ("SpaceToDepth", [floats(2, 3, 4, 6)], {"blocksize": 2}),
        ("Slice", [X], {"starts": [1, -3], "ends": [9, -1], "axes": [0, 2], "opset": 9}),
        ("Split", [floats(7)], {"outputs": 3, "num_outputs": 3}),
        ("Split", [X], {"outputs": 2, "axis": -1, "opset": 13}),
        ("Split", [X], {"outputs": 2, "axis": 1, "split": [0, 3], "opset": 11}),
        ("Concat", [X, X[:, :0], X[:, :1]], {"axis": -2}),
        ("Pad", [X], {"pads": [0, 1, 0, 0, 0, 2], "value": 1.5, "opset": 10}),
        ("Pad", [X, ints(-1, 2, 1, -1), np.float32(3), ints(-1, 1)], {}),
        *(("Pad", [X, ints(0, 2, 1, 1, 0, 3)], {"mode": mode, "opset": 19}) for mode in ("reflect", "edge", "wrap")),
        ("Trilu", [X, np.int64(-1)], {}),
        ("Trilu", [X], {"upper": 0}),
        ("Gather", [X, np.int64(-1)], {"axis": 1}),
        ("Gather", [X, ints([0, -1], [1, 1])], {"axis": -1}),
        ("GatherElements", [X, ints([[0, -1]], [[2, 1]])], {"axis": 1}),
        ("GatherND", [X, ints([1, -1], [0, 2])], {}),
        ("GatherND", [X, ints([[1], [-1]], [[0], [2]])], {"batch_dims": 1}),
    ],
)
def test_agrees_with_onnx_runtime(op, inputs, options):
    agree(op, *inputs, **options)


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_slice_clamps_its_bounds(step):
    for start, end in itertools.product([-END, -5, -1, 0, 2, 4, END], [-END, -5, -2, 0, 3, 9]):
        agree("Slice", X, ints(start), ints(end), ints(-1), ints(step))


def test_going_backwards_to_the_largest_integer_takes_nothing_as_specified():
    assert run("Slice", floats(4), ints(-1), ints(END), ints(0), ints(-1))[0].shape == (0,)


def test_one_gathered_string_is_still_an_array():
    (y,) = run("Gather", np.array(["a", "b"], object), np.int64(1))
    np.testing.assert_array_equal(y, np.array("b", object), strict=True)


def test_dropout_in_training_scales_what_it_keeps():
    y, mask = run("Dropout", np.ones(1000, "f"), np.float32(0.75), np.True_, outputs=2, seed=1)
    assert 200 < mask.sum() < 300
    np.testing.assert_array_equal(y, 4 * mask)


@pytest.mark.parametrize(
    ("op", "inputs", "options"),
    [
        ("Reshape", [X, ints(5, -1)], {}),
        ("Reshape", [X, ints(-2, 4)], {}),
        ("Squeeze", [X, ints(0)], {}),
        ("Unsqueeze", [X, ints(0, 0)], {}),
        ("Transpose", [X], {"perm": [0, 0, 1]}),
        ("Slice", [X, ints(0), ints(1), ints(0), ints(0)], {}),
        ("Split", [X, ints(1, 2)], {"outputs": 2}),
        ("Pad", [X, ints(-3, 0, 0, 0, 0, 0)], {}),
        ("Gather", [X, ints(2)], {}),
        ("GatherND", [X, ints([0, 3])], {}),
    ],
)
def test_inputs_that_do_not_fit_are_refused(op, inputs, options):
    with pytest.raises(OnnxOptError, match=op):
        run(op, *inputs, **options)
