"""NVRTC compiles the generated kernels, which needs no GPU."""

import pytest

from onnx_opt import OnnxOptError, Session
from onnx_opt.runtime.cuda.driver.compiler import Compiler
from tests.runtime.cuda.emulator import Planner
from tests.runtime.cuda.graphs import OTHERS, PRODUCTS, build
from tests.runtime.cuda.plans import assert_compiles

pytest.importorskip("cuda.bindings.nvrtc", reason="needs NVRTC, from the dev extra")

GRAPHS = PRODUCTS | OTHERS
ON_OTHER_GPUS = ("conv", "matmul-integer", "attention", "layer-norm")


@pytest.mark.parametrize(
    ("name", "capability"), [*((name, 90) for name in GRAPHS), *((n, c) for n in ON_OTHER_GPUS for c in (80, 89, 120))]
)
def test_every_candidate_compiles(name, capability, monkeypatch):
    planner = Planner(capability)
    monkeypatch.setattr("onnx_opt.runtime.cuda.execution.engine.open_device", lambda index: planner)
    model, feed = build(GRAPHS[name])
    Session(model, device="cuda", precision="fp16").bind(feed)
    assert_compiles(planner.kernels.values(), capability)


def test_kernels_that_wait_share_a_module_and_are_found_again(planner, monkeypatch, tmp_path):
    monkeypatch.setenv("ONNX_OPT_CACHE", str(tmp_path))
    monkeypatch.setattr("os.cpu_count", lambda: 1)
    model, feed = build(GRAPHS["conv-residual"])
    Session(model, device="cuda", precision="fp16").bind(feed)
    binaries = assert_compiles(planner.kernels.values(), 90)
    assert len({binary.code for binary in binaries.values()}) < len(set(binaries.values())) == len(planner.kernels)
    monkeypatch.delattr(Compiler, "_compile")
    assert Compiler(90).compile_all(planner.kernels.values()) == binaries


def test_the_pipeline_compiles_with_and_without_a_halo(planner):
    model, feed = build(
        "float[8,64,64,64] x | float[64,64,3,3] w, float[256,64,1,1] v | t = Conv<pads=[1,1,1,1]>(x, w) y = Conv(t, v)"
    )
    Session(model, device="cuda", precision="fp16").bind(feed)
    pipelines = [kernel for kernel in planner.kernels.values() if kernel.name == "pipeline"]
    assert {", 3, 3, 1, 1>;" in kernel.source for kernel in pipelines} == {False, True}
    assert_compiles(pipelines, 90)


def test_the_kernels_of_detectors_compile(planner):
    model, feed = build(
        "float[1,9000,4] b, float[1,2,9000] s, double[5000] d, float[1,8,9,9] x, int64[99,1] i, int64[99] u"
        "| int64[1] k = {7}, int64[1] zero = {0}, int64[1] one = {1}, int64 first = {0}, int64 third = {2},"
        "float[1] o = {0.5}"
        "| r = NonMaxSuppression(b, s, k, o, o) m = Gather<axis=1>(r, first) n = Gather<axis=1>(r, third)"
        "a = Squeeze(b, zero) g = Gather(a, n) p = RoiAlign(x, g, m) z = NonZero(s) v, at = TopK(d, k)"
        'e = ScatterND<reduction="max">(at, i, u) f = ScatterND<reduction="add">(e, i, u) h = ScatterND(f, i, u)'
        "q = Gather(s, first) w = Gather(q, first) w1 = Slice(q, one, k) w2 = Squeeze(w1, zero) n1, a1 = TopK(w, k)"
        "n2, a2 = TopK(w2, k) l = Gather(z, third) j = Concat<axis=0>(n, l, h, a1, a2)"
        "t = ReduceSum(p) c = Cast<to=1>(j) y = Mul(c, t)"
    )
    Session(model, device="cuda").run(None, feed)
    names = {kernel.name for kernel in planner.kernels.values()}
    assert names >= {"sort", "merge", "suppress", "tally", "compact", "roi_align", "scatter", "offsets", "join"}
    assert any("copy ==" in source for source in planner.kernels)
    assert_compiles(planner.kernels.values(), 90)


@pytest.mark.parametrize(("head", "causal"), [(64, 0), (128, 1)])
def test_the_attention_pipeline_compiles(head, causal, planner):
    model, feed = build(
        f"float16[2,32,512,{head}] q, float16[2,1,1,512] m | | y = Attention<is_causal={causal}>(q, q, q, m)"
    )
    Session(model, device="cuda").bind(feed)
    assert_compiles([kernel for kernel in planner.kernels.values() if kernel.name == "attention_pipeline"], 90)


def test_a_product_that_normalizes_its_rows_compiles(planner):
    model, feed = build(
        "float[4096,256] x | float[256,768] w, float[768] s | t = MatMul(x, w) y = LayerNormalization(t, s)"
    )
    Session(model, device="cuda", precision="fp16").bind(feed)
    assert_compiles([kernel for kernel in planner.kernels.values() if "RowTotals" in kernel.source], 90)


def test_weights_that_are_unpacked_first_can_take_the_pipeline(planner):
    model, feed = build(
        "float[4096,512] x | int8[512,512] q, float[512] s | w = DequantizeLinear(q, s) y = MatMul(x, w)"
    )
    Session(model, device="cuda", precision="fp16").bind(feed)
    assert_compiles([kernel for kernel in planner.kernels.values() if kernel.name == "pipeline"], 90)


def test_a_failure_shows_its_error_and_no_warnings():
    unused = "".join(f"int unused_{number};\n" for number in range(50))
    with pytest.raises(OnnxOptError, match='"missing" is undefined') as raised:
        Compiler(90)._compile(f"__global__ void first() {{ {unused} }}\n__global__ void second() {{ missing(); }}")
    assert "unused" not in str(raised.value)
    assert "\0" not in str(raised.value)
