"""Changes of the interface that the user asked for are verified, and not blamed."""

import numpy as np
import pytest

from onnx_opt import MismatchError, optimize
from tests.judge import run_onnxruntime
from tests.small_models import parse

MODEL = """g (float[N,4] x, float[N,4] z) => (float[N,4] y, float[N,4] w)
    { same = Identity(x)  hidden = Relu(same)  y = Add(hidden, z)  w = Neg(x) }"""
X = np.float32([[1, -2, 3, -4]])


def expose(graph):
    graph.outputs.append(graph.tensors()["hidden"])


def drop(graph):
    graph.outputs.pop()


def rename(graph):
    graph.inputs[0].name = "image"


def names(tensors):
    return [tensor.name for tensor in tensors]


def test_a_script_may_add_drop_or_rename():
    with pytest.warns(UserWarning, match="output 'hidden' comes from the pass 'expose'"):
        result = optimize(parse(MODEL), passes=[expose, "default"], verify=True)
    assert names(result.graph.outputs) == ["y", "w", "hidden"]
    assert names(optimize(parse(MODEL), passes=["default", drop], verify=True).graph.outputs) == ["y"]
    with pytest.warns(UserWarning, match="'rename' changed the model's interface"):
        result = optimize(parse(MODEL), passes=[rename, "default"], verify=True, feeds=[{"x": X, "z": X}])
    assert names(result.graph.inputs) == ["image", "z"]


def test_a_script_that_also_breaks_an_output_is_blamed():
    def careless(graph):
        expose(graph)
        graph.tensors()["hidden"].inputs[0].op = "Abs"

    with pytest.raises(MismatchError, match=r"'careless' went wrong.*output 'y'"):
        optimize(parse(MODEL), passes=[careless], verify=True)


@pytest.mark.parametrize("first", [False, True])
def test_the_passes_around_a_surgery_are_still_verified(first):
    def wrong(graph):
        graph.tensors()["hidden"].inputs[0].op = "Abs"

    with pytest.raises(MismatchError, match="'wrong' went wrong"):
        optimize(parse(MODEL), passes=[wrong, rename] if first else [rename, wrong], verify=True)


def test_a_cut_takes_the_feeds_of_the_whole_model():
    feeds = [{"x": X, "z": X}]
    front = optimize(parse(MODEL), cut_outputs=["hidden"], verify=True, feeds=feeds)
    np.testing.assert_array_equal(run_onnxruntime(front, {"x": X})[0], np.maximum(X, 0))
    back = optimize(parse(MODEL), cut_inputs=["hidden"], cut_outputs=["y"], verify=True, feeds=feeds)
    assert names(back.graph.inputs) == ["z", "hidden"]
