"""float32 products on tensor cores keep float32's accuracy and its range."""

import numpy as np
import pytest

from onnx_opt import Session
from onnx_opt.runtime.cuda.schedule import products, tilings
from tests.judge import one_node
from tests.runtime.cuda.codegen.test_kernels import check_candidates, each_candidate
from tests.runtime.cuda.emulator import Emulator, Planner
from tests.runtime.cuda.graphs import PRODUCTS, build
from tests.runtime.cuda.plans import assert_compiles, launches_of, parse

MATMUL = parse("g (float[40,256] a, float[256,32] b) => (y) { y = MatMul(a, b) }")


@pytest.fixture
def splitting(monkeypatch):
    """The only candidates are those that split, however small the product."""

    def candidates(writer, point, every=products._Writer.candidates):
        return {label: each for label, each in every(writer, point).items() if "splits_floats=True" in label}

    monkeypatch.setattr(tilings, "_LEAST_SPLIT_WORK", 0)
    monkeypatch.setattr("onnx_opt.runtime.cuda.lowering.matmul._ROWS_THAT_REPAY_A_COPY", 0)
    monkeypatch.setattr(products._Writer, "candidates", candidates)


@pytest.fixture
def multiply(splitting, gpu, monkeypatch):
    monkeypatch.setattr(Emulator, "capability", 90)
    session = Session(MATMUL, device=gpu)

    def run(a, b):
        (y,) = session.run(None, {"a": a.astype(np.float32), "b": b.astype(np.float32)})
        assert [launch.arithmetic for launch in launches_of(session) if launch.flops] == ["split float32"]
        return y

    return run


def operands():
    rng = np.random.default_rng(0)
    return (rng.standard_normal(shape, np.float32).astype(np.float64) for shape in ((40, 256), (256, 32)))


@pytest.mark.parametrize(
    ("name", "capability", "is_ranged"),
    [
        ("matmul-heads", 90, False),
        ("matmul-heads", 80, True),
        ("matmul-long", 90, False),
        ("matmul-gelu", 90, True),
        ("conv", 80, False),
        ("dense-block", 90, False),
    ],
)
def test_every_tiling_is_right(name, capability, is_ranged, splitting, gpu, monkeypatch):
    monkeypatch.setattr(Emulator, "capability", capability)
    monkeypatch.setattr(Emulator, "multiprocessors", 132 if "long" in name else 1)
    labels = check_candidates(name, "fp32", gpu, monkeypatch, is_ranged=is_ranged)
    assert any("splits_floats=True" in label for label in labels)


@pytest.mark.parametrize(("a_scale", "b_scale"), [(0, 0), (100, -100), (-90, 60), (-130, 100), (60, -135), (125, -20)])
def test_the_error_is_float32s_at_any_scale(a_scale, b_scale, multiply):
    a, b = (np.ldexp(x, scale).astype(np.float32) for x, scale in zip(operands(), (a_scale, b_scale), strict=True))
    exact = a.astype(np.float64) @ b
    assert np.linalg.norm(multiply(a, b) - exact) < 1e-6 * np.linalg.norm(exact)


def test_the_heads_of_a_batch_are_read_where_they_lie(splitting, planner):
    model, feed = build(PRODUCTS["matmul-heads"])
    session = Session(model, device="cuda")
    session.run(None, feed)
    assert [launch.name for launch in launches_of(session)] == ["product"]


@pytest.mark.parametrize("scale", [0, -135])
def test_a_weight_is_checked_for_tiny_elements_once(scale, splitting, gpu, monkeypatch):
    monkeypatch.setattr(Emulator, "capability", 90)
    a, b = (np.ldexp(x, each).astype(np.float32) for x, each in zip(operands(), (60, scale), strict=True))
    b[0] = 0
    exact = a.astype(np.float64) @ b
    model, feed = one_node("MatMul", {"x": a, "w": b}, a)
    session = Session(model, device=gpu)
    assert np.linalg.norm(session.run(None, feed)[0] - exact) < 1e-6 * np.linalg.norm(exact)
    assert (", true>;" in launches_of(session)[-1].source) == (scale == 0)


def test_infinities_and_nan_reach_only_their_own_results(multiply):
    a, b = operands()
    a[1, 5], a[2, 200], a[3, 7], b[9, 4] = np.inf, np.nan, np.finfo(np.float32).max, -np.inf
    b[5, :2] = 1, 0
    b[7] /= 8
    with np.errstate(invalid="ignore"):
        exact = (a[:, :, None] * b).sum(axis=1)
    np.testing.assert_allclose(multiply(a, b), exact, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(("a_limit", "b_limit"), [(2048, 32), (2**15, 2)])
def test_whole_numbers_stay_exact(a_limit, b_limit, multiply):
    rng = np.random.default_rng(0)
    a = rng.integers(-a_limit, a_limit, (40, 256))
    b = rng.integers(-b_limit, b_limit, (256, 32))
    np.testing.assert_array_equal(multiply(a, b), a @ b)


@pytest.mark.gpu
def test_long_sums_of_one_sign_do_not_shrink(splitting, monkeypatch):
    """The emulator rounds where tensor cores truncate, so only a GPU can show this."""
    model = parse("g (float[1500,8192] a, float[8192,1280] b) => (y) { y = MatMul(a, b) }")
    rng = np.random.default_rng(0)
    feed = {"a": rng.random((1500, 8192), np.float32), "b": rng.random((8192, 1280), np.float32)}
    exact = feed["a"].astype(np.float64) @ feed["b"]
    for taken in each_candidate(monkeypatch):
        errors = Session(model, device="cuda").run(None, feed)[0] / exact - 1
        if "last resort" not in taken:
            assert abs(errors.mean()) < 1e-6, taken
            assert abs(errors).max() < 3e-6, taken


@pytest.mark.parametrize(("precision", "expected"), [(None, True), ("tf32", False), ("fp16", False)])
def test_large_float32_products_have_such_candidates(precision, expected, planner):
    model, feed = build("float[512,256] x | float[256,256] w | y = MatMul(x, w)")
    Session(model, device="cuda", precision=precision).bind(feed)
    assert any(kernel.arithmetic == "split float32" for kernel in planner.kernels.values()) == expected


@pytest.mark.parametrize("capability", [80, 89, 90, 120])
def test_they_compile_and_fit(capability, splitting, monkeypatch):
    pytest.importorskip("cuda.bindings.nvrtc", reason="needs NVRTC, from the dev extra")
    planner = Planner(capability)
    monkeypatch.setattr("onnx_opt.runtime.cuda.execution.engine.open_device", lambda index: planner)
    model, feed = build(PRODUCTS["conv"])
    Session(model, device="cuda").bind(feed)
    assert all(kernel.shared_bytes <= planner.target.shared_bytes for kernel in planner.kernels.values())
    assert_compiles(planner.kernels.values(), capability)
