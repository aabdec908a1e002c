"""What a convolution says of the input's size."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnx_opt import optimize
from onnx_opt.testing import check
from tests.judge import run_onnxruntime
from tests.passes.simplify.shorthand import becomes, build


def test_an_exported_size_is_recognized_as_the_convolutions():
    body = """n = Shape<start=2>(x)  m = Sub(n, {1})  q = Div(m, {2})  size = Add(q, {1})
        c = Conv<strides=[2], pads=[1,1]>(x, W[4,3,3])  t = Concat<axis=0>({1,4}, size)
        y = Reshape<allowzero=1>(c, t)"""
    becomes(None, "float[1,3,N] x", body, "Conv", empty=False)


@pytest.mark.parametrize(("offset", "known"), [(1, True), (2, False)])
def test_a_quotient_is_known_only_if_its_dividend_cannot_be_negative(offset, known):
    body = f"""c = Conv<strides=[2], pads=[1,1]>(x, W[4,3,3])  y = Relu(c)  n = Shape<start=2>(x)
        m = Sub(n, {{{offset}}})  q = Div(m, {{2}})  y2 = Less(q, {{0}})"""
    model, feeds = build("float[1,3,N] x", body, empty=False)
    assert ("Less" not in [node.op for node in check(None, model, feeds=feeds).graph.nodes]) == known


def test_a_convolution_that_may_never_run_bounds_nothing():
    body = """n = Shape<start=2>(x)  y = Greater(n, {0})  y2 = If(y) <
        then_branch = a () => (float[?,?,?] c) { c = Conv(x, W[3,3,1]) },
        else_branch = b () => (float[?,?,?] d) { d = Neg(x) }>"""
    becomes(None, "float[1,3,N] x", body, None)


def test_a_bound_is_dropped_with_its_convolution():
    body = "c = Conv(x, W[4,3,1])  y = Relu(c)  n = Shape<start=2>(x)  y2 = Greater(n, {0})"
    model, _ = build("float[1,3,N] x", body, empty=False)
    cut = optimize(optimize(model, passes=["bound-input-sizes"]), cut_outputs=["y2"])
    assert run_onnxruntime(cut.to_proto(), {"x": np.ones((1, 3, 0), np.float32)})[0].tolist() == [False]


windows = st.tuples(st.integers(1, 5), st.integers(1, 4), st.sampled_from(["0,0", "0,1", "2,2", "SAME_UPPER"]))


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(windows, min_size=1, max_size=3))
def test_the_bound_is_the_least_size_that_onnx_runtime_runs(layers):
    nodes = []
    for at, (kernel, stride, pads) in enumerate(layers):
        padding = f'auto_pad="{pads}"' if pads == "SAME_UPPER" else f"pads=[{pads}]"
        nodes.append(f"x{at + 1} = Conv<strides=[{stride}], {padding}>(x{at}, W[1,1,{kernel}])")
    model, _ = build("float[1,1,200] x0", f"{' '.join(nodes)} y = Neg(x{len(layers)})")
    model.graph.input[0].type.tensor_type.shape.dim[2].dim_param = "N"
    bound = optimize(model, passes=["bound-input-sizes"]).graph.inputs[0].shape[2].atom.bounds[0]
    run_onnxruntime(model, {"x0": np.ones((1, 1, bound), np.float32)})
    if bound:
        with pytest.raises(Exception, match="Conv"):
            run_onnxruntime(model, {"x0": np.ones((1, 1, bound - 1), np.float32)})
