"""A product's kernel takes over the windows before it, and a normalization or its statistics after it."""

import numpy as np
import pytest

from onnx_opt import Session
from onnx_opt.runtime.cuda.codegen.pipeline import Pipelining
from onnx_opt.runtime.cuda.codegen.products import Tiling
from onnx_opt.runtime.cuda.schedule import fused_products, neighbours, pipelinings
from onnx_opt.runtime.cuda.schedule.products import Site
from onnx_opt.runtime.cuda.schedule.tuning import Tuner
from tests.judge import run_onnxruntime
from tests.runtime.cuda.codegen.test_kernels import assert_close, each_candidate
from tests.runtime.cuda.graphs import build
from tests.runtime.cuda.plans import launch_names, launches_of


def separable(batch, channels, size, filters, window="3,3", attributes="pads=[1,1,1,1]"):
    return (
        f"float[{batch},8,{size}] x | float[{channels},8,1,1] e, float[{channels},1,{window}] d, float[{channels}] b,"
        f"float[{filters},{channels},1,1] w | t = Conv(x, e) s = Conv<group={channels}, {attributes}>(t, d, b)"
        "a = Relu(s) y = Conv(a, w)"
    )


def normalized(batch, size, channels, groups, window="3,3", pads="1,1,1,1"):
    return (
        f"float[{batch},8,{size}] x | float[{channels},8,{window}] w, float[{channels}] b, float[{channels}] s |"
        f"t = Conv<pads=[{pads}]>(x, w, b) y = GroupNormalization<num_groups={groups}>(t, s, b)"
    )


def launches_when_fused(text, device, monkeypatch, precision="fp16"):
    """The tuner takes its first candidate, which is a fusion if there is one."""
    monkeypatch.setattr(Tuner, "_recorded", lambda *_: None)
    monkeypatch.setattr(Tuner, "_all_launches", lambda *_: ())
    model, feed = build(text)
    session = Session(model, device=device, precision=precision)
    assert_close(session.run(None, feed), run_onnxruntime(model, feed), precision)
    return launches_of(session)


def has_windows(launches):
    return any(launch.name == "window" for launch in launches)


def only(plan, monkeypatch):
    """For every product that it is possible for."""

    def plans(site, point):
        possible = isinstance(plan, Tiling) or plan in pipelinings._possible(site.product.operands, site.options.target)
        return [plan if possible else Tiling(64, 32)]

    monkeypatch.setattr(Site, "plans", plans)


SEPARABLE = [
    separable(2, 16, "9,12", 8),
    separable(1, 24, "7,7", 40),
    separable(3, 72, "10,6", 24),
    separable(1, 200, "15,16", 136, attributes="pads=[1,1,1,1], strides=[2,2]"),
    separable(2, 64, "9,8", 32, "5,5", "pads=[4,2,4,2], dilations=[2,1]"),
]


@pytest.mark.parametrize("text", SEPARABLE)
def test_a_depthwise_convolution_joins_the_pointwise_one_after_it(text, gpu, monkeypatch):
    model, feed = build(text)
    expected = run_onnxruntime(model, feed)
    is_fused = set()
    for _ in each_candidate(monkeypatch):
        session = Session(model, device=gpu, precision="fp16")
        assert_close(session.run(None, feed), expected, "fp16")
        is_fused.add("window" not in launch_names(session))
    assert is_fused == {True, False}


def test_the_blocks_of_a_cluster_share_the_windows(hopper, monkeypatch):
    monkeypatch.setattr(fused_products, "tilings", lambda *_: [Tiling(64, 32, split_k=2)])
    assert not has_windows(launches_when_fused(separable(1, 392, "7,7", 40), hopper, monkeypatch))


@pytest.mark.parametrize("reader", ["z = Add(y, a)", "m = GlobalAveragePool(a) z = Mul(y, m)"])
def test_windows_that_are_read_again_are_stored(reader, gpu, monkeypatch):
    assert has_windows(launches_when_fused(f"{separable(2, 16, '9,12', 16)} {reader}", gpu, monkeypatch))


SUMMED = [
    (normalized(2, "16,16", 40, 40), Tiling(64, 32)),
    (normalized(1, "33,27", 40, 4), Tiling(128, 64)),
    (normalized(2, "32,32", 64, 8, "1,1", "0,0,0,0"), Tiling(64, 64)),
    (normalized(1, "47,45", 64, 16), Tiling(64, 32, split_k=2)),
    (normalized(3, "17,19", 40, 40), Pipelining(2, 32, patches=(1, 1, 2))),
    (normalized(2, "30,29", 40, 4), Pipelining(1, 64, team=2, patches=(1, 2, 1))),
    (normalized(1, "47,45", 64, 16), Pipelining(4, 32, patches=(2, 1, 2))),
    (normalized(2, "32,16", 128, 8, "1,1", "0,0,0,0"), Pipelining(2, 64, team=2, teams=1, cluster=2)),
    (normalized(2, "5,9,10", 16, 16, "2,3,3", "1,1,1,0,1,1"), Pipelining(2, 32, patches=(2, 1, 1))),
]


@pytest.mark.parametrize(("text", "plan"), SUMMED, ids=repr)
def test_a_product_sums_for_the_normalization_after_it(text, plan, hopper, monkeypatch):
    only(plan, monkeypatch)
    text = text.replace(",8,", ",72,")  # deep enough to split
    launches = launches_when_fused(text, hopper, monkeypatch)
    assert launches[1].name == ("product" if isinstance(plan, Tiling) else "pipeline")
    assert len(launches) == 4  # the layout, the product, the sums' totals, the normalization


def test_the_sums_need_no_warpgroups(gpu, monkeypatch):
    assert len(launches_when_fused(normalized(2, "16,16", 40, 40), gpu, monkeypatch, "bf16")) == 4


@pytest.mark.parametrize("plan", [Tiling(64, 32), Pipelining(1, 32), Pipelining(2, 32, patches=(2, 1, 1))], ids=repr)
def test_a_tile_with_rows_of_two_images_sums_nothing(plan, hopper, monkeypatch):
    only(plan, monkeypatch)
    assert len(launches_when_fused(normalized(3, "17,19", 40, 40), hopper, monkeypatch)) > 4


@pytest.mark.parametrize(("mean", "deviation"), [(1000.3, 0), (100, 1), (3e4, 1e4)])
def test_the_sums_lose_no_more_than_the_storage(mean, deviation, gpu, monkeypatch):
    monkeypatch.setattr(Tuner, "_all_launches", lambda *_: ())
    model, feed = build(
        "float[1,8,40,40] x, float[1,8,40,40] r | float[8,8,3,3] w, float[8] s |"
        "c = Conv<pads=[1,1,1,1]>(x, w) t = Add(c, r) y = InstanceNormalization(t, s, s)"
    )
    feed = {"x": 0 * feed["x"], "r": np.float32(mean + deviation * feed["r"])}
    expected = Session(model).run(None, feed | {"r": np.float32(np.float16(feed["r"]))})
    session = Session(model, device=gpu, precision="fp16")
    assert_close(session.run(None, feed), expected, "fp16")
    assert launch_names(session).count("reduce") == 1


def by_rows(columns, sequel, rows="3,70"):
    return (
        f"float[{rows},72] x, float[{rows},{columns}] r | float[72,{columns}] w, float[{columns}] s,"
        f"float[{columns}] b, float[{columns},8] v, float step = {{0.03}}, int8 zero = {{0}} |"
        f"t = MatMul(x, w) u = Add(t, r) {sequel}"
    )


LAYER_NORM = "y = LayerNormalization(u, s, b)"
BY_ROWS = [
    (by_rows(96, LAYER_NORM), Pipelining(1, 96, abreast=1)),
    (by_rows(128, LAYER_NORM), Pipelining(2, 64, abreast=2)),
    (by_rows(192, LAYER_NORM), Pipelining(1, 32, team=2, abreast=6)),
    (by_rows(192, "y = RMSNormalization(u, s)", "400"), Pipelining(1, 64, team=2, teams=1, abreast=3)),
    (by_rows(128, "y = Softmax(u)"), Pipelining(1, 32, abreast=4)),
    (by_rows(128, f"{LAYER_NORM} m = MatMul(y, v) n = MatMul(u, v) z = Add(m, n)"), Pipelining(1, 64, abreast=2)),
]


def normalizing_launches(text, plan, device, monkeypatch):
    monkeypatch.setattr(fused_products, "normalizing", lambda *_: [plan])
    launches = launches_when_fused(text, device, monkeypatch)
    return [launch for launch in launches if "RowTotals" in getattr(launch, "source", "")], launches


@pytest.mark.parametrize(("text", "plan"), BY_ROWS, ids=repr)
def test_a_product_normalizes_its_rows(text, plan, hopper, monkeypatch):
    (fused,), launches = normalizing_launches(text, plan, hopper, monkeypatch)
    assert "normalize" not in [launch.name for launch in launches]
    assert len(fused.writes) == 1 + ("MatMul(u" in text)


@pytest.mark.parametrize(
    "sequel",
    [
        "p = Transpose<perm=[0,2,1]>(u) y = Softmax(p)",
        "y = Softmax<axis=1>(u)",
        "p = Transpose<perm=[1,0,2]>(u) m = ReduceMean(p, last) y = Sub(u, m)",
        "m = ReduceMean(u, last) p = Transpose<perm=[1,0,2]>(m) y = Sub(u, p)",
    ],
)
def test_other_reductions_stay_apart(sequel, hopper, monkeypatch):
    text = by_rows(128, sequel, "40,40").replace("float step", "int64[1] last = {-1}, float step")
    assert normalizing_launches(text, Pipelining(1, 64, abreast=2), hopper, monkeypatch)[0] == []


def test_a_product_quantizes_the_rows_that_it_normalizes(hopper, monkeypatch):
    monkeypatch.setattr(fused_products, "normalizing", lambda *_: [Pipelining(1, 64, abreast=2)])
    monkeypatch.setattr(Tuner, "_recorded", lambda *_: None)
    monkeypatch.setattr(Tuner, "_all_launches", lambda *_: ())
    model, feed = build(by_rows(128, f"{LAYER_NORM} q = QuantizeLinear(y, step, zero)"))
    model.graph.output.insert(0, next(info for info in model.graph.value_info if info.name == "y"))
    session = Session(model, device=hopper, precision="fp16")
    (y, codes), expected = session.run(None, feed), run_onnxruntime(model, feed)
    assert_close([y], expected[:1], "fp16")
    assert np.abs(codes - np.clip(y / np.float32(0.03), -128, 127)).max() <= 0.5 + 1e-3
    assert launch_names(session)[-1] == "pipeline"


def test_the_usual_plans_normalize_a_large_product(planner, monkeypatch):
    monkeypatch.setattr(Tuner, "_all_launches", lambda *_: ())
    model, feed = build(by_rows(768, LAYER_NORM, "8192"))
    session = Session(model, device="cuda", precision="fp16")
    session.run(None, feed)
    assert launch_names(session)[-1] == "pipeline"


def test_only_the_most_promising_kinds_of_fusion_are_timed(planner, monkeypatch):
    monkeypatch.setattr(Tuner, "_all_launches", lambda *_: ())
    monkeypatch.setattr(neighbours, "_MOST_KINDS", 1)
    model, feed = build(
        "float[8192,256] x | float[256,256] w, float[256] s, float[256,512] v, float[512] b |"
        "t = MatMul(x, w) n = LayerNormalization(t, s) u = MatMul(n, v) y = LayerNormalization(u, b)"
    )
    session = Session(model, device="cuda", precision="fp16")
    session.run(None, feed)
    assert launch_names(session)[-2:] == ["normalize", "pipeline"]
