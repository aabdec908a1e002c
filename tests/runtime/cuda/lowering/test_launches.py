"""Which kernels a graph becomes, and what they read."""

import numpy as np
import pytest

from onnx_opt import Session
from tests.judge import run_onnxruntime
from tests.runtime.cuda.graphs import PRODUCTS, build
from tests.runtime.cuda.plans import launches_of

NORMALIZED = (
    "float[8,64] x | float[64,64] w, float big = {{1e6}}, float[1] g = {{{gain}}}, int64[1] last = {{-1}}"
    "| s = Mul(x, big) t = Add(s, x) n = {norm}(t, g) "
)


def launches(text):
    model, feed = build(text)
    session = Session(model, device="cuda", precision="fp16", keep_io_types=False)
    session.run(None, {name: x.astype(np.float16) if x.dtype.kind == "f" else x for name, x in feed.items()})
    return launches_of(session)


@pytest.mark.parametrize(
    "node", ["RMSNormalization(t, g)", "LpNormalization(t)", "LpNormalization<p=1>(t)", "LRN<size=3>(t)", "Softmax(t)"]
)
def test_a_product_before_a_normalization_is_computed_once(node, planner):
    found = launches(f"float[2,4,64,64] x | float[64,64] w, float[64] g | m = MatMul(x, w) t = Relu(m) y = {node}")
    assert [launch.name == "product" for launch in found] == [True, False]


def test_a_square_that_ends_a_product_stays_in_its_kernel(planner):
    found = launches("float[64,64] x | float[64,64] w | m = MatMul(x, w) t = Relu(m) s = Mul(t, t) y = MatMul(s, w)")
    assert [bool(launch.flops) for launch in found[:2]] == [True, True]
    assert set(found[0].writes) <= set(found[1].reads)


def test_a_bias_for_each_head_is_not_spread_over_the_batch(planner):
    bias, first, second = launches(PRODUCTS["attention-bias"])[:3]
    (stored,) = bias.writes
    assert stored.size == 2 * 70 * 70
    assert stored in first.reads
    assert stored in second.reads


def test_layers_share_a_mask_that_is_computed(planner):
    found = launches(
        "float[3,2,70,16] q, float[3,1,1,70] m | | s = Neg(m) a = Attention(q, q, q, s) y = Attention(a, q, q, s)"
    )
    assert [launch.name for launch in found[:3]] == ["pointwise", "attention", "attention"]


@pytest.mark.parametrize(("groups", "kernel"), [(3, "window"), (33, "window"), (2, "cudnn"), (32, "cudnn")])
def test_cudnn_gets_no_groups_that_it_would_read_past(groups, kernel, planner):
    planner.prefer = "library"
    found = launches(f"float[1,{4 * groups},6,6] x | float[{4 * groups},4,3,3] w | y = Conv<group={groups}>(x, w)")
    assert [launch.name for launch in found if launch.name != "pointwise"] == [kernel]


@pytest.mark.parametrize("norm", ["LayerNormalization", "RMSNormalization"])
@pytest.mark.parametrize(("gain", "stored"), [(2, np.float16), (1e5, np.float32)])
def test_a_normalization_has_the_range_of_its_weights(norm, gain, stored, planner):
    *_, product, _ = launches(NORMALIZED.format(norm=norm, gain=gain) + "m = MatMul(x, w) r = Add(m, n) y = Softmax(r)")
    assert [buffer.dtype for buffer in product.writes] == [stored]


@pytest.mark.parametrize("gain", [2, 1e5])
def test_large_values_survive_a_normalization(gain, gpu):
    model, feed = build(
        NORMALIZED.format(norm="LayerNormalization", gain=gain)
        + "m = MatMul(x, w) r = Add(m, n) y = ReduceMax(r, last)"
    )
    (result,) = Session(model, device=gpu, precision="fp16").run(None, feed)
    np.testing.assert_allclose(result, run_onnxruntime(model, feed)[0], 2e-3)
