"""One program, run at random sizes, gives what the CPU gives."""

import zlib

import numpy as np
import pytest

from onnx_opt import OnnxOptError, Session
from tests.judge import assert_same
from tests.runtime.cuda import networks
from tests.runtime.cuda.emulator import Emulator
from tests.runtime.cuda.graphs import OTHERS, PRODUCTS, build, random_feed, with_unknown_sizes
from tests.runtime.cuda.plans import for_any_size, programs_of

IMAGE = "float[N,8,H,W] x"
SHAPE = "int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] back = {-1}"
RESIZED = "float[1,2,H,W] x, float[1,1,M,L] r | int64[2] c = {1,2} | s = Shape<start=2>(r) z = Concat<axis=0>(c, s)"
# As in graphs.py, with named sizes.
GRAPHS = {
    "linear": "float[N,L,24] x | float[24,40] w, float[40] b | t = MatMul(x, w) u = Add(t, b) y = Gelu(u)",
    "linear-residual": "float[N,L,16] x | float[16,16] w, float[16] g"
    "| r = Relu(x) t = MatMul(r, w) u = Add(t, r) y = LayerNormalization(u, g)",
    "batched": "float[N,L,M] x, float[N,M,H] k | | y = MatMul(x, k)",
    "scores": "float[N,2,L,16] x | | t = Transpose<perm=[0,1,3,2]>(x) s = MatMul(x, t) p = Softmax(s) y = MatMul(p, x)",
    "integers": "uint8[N,L,20] x | int8[20,12] w, uint8 z = {3} | y = MatMulInteger(x, w, z)",
    "doubles": "double[N,L,12] x | double[12,9] w | y = MatMul(x, w)",
    "int4": "float[L,64] x | int4[64,40] w, float[2,40] s, float[40] b"
    "| d = DequantizeLinear<axis=0, block_size=32>(w, s) t = MatMul(x, d) y = Add(t, b)",
    "einsum": 'float[N,L,8] x, float[N,M,8] k | | y = Einsum<equation="bld,bmd->blm">(x, k)',
    "attention": "float[N,L,32] q, float[N,M,32] k, bool[N,1,1,M] m |"
    "| y = Attention<q_num_heads=2, kv_num_heads=2>(q, k, k, m)",
    "cache": "float[N,2,L,16] q, float[N,1,L,16] k, float[N,1,M,16] p | "
    "| y, nk, nv = Attention<is_causal=1>(q, k, k, , p, p)",
    "stem": "float[N,3,H,W] x | float[16,3,3,3] w | t = Conv<pads=[1,1,1,1], strides=[2,2]>(x, w) u = Relu(t)"
    "y = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(u)",
    "same": f'{IMAGE} | float[8,8,3,2] w | y = Conv<auto_pad="SAME_LOWER", strides=[2,2]>(x, w)',
    "grouped": f"{IMAGE} | float[8,2,3,3] w | y = Conv<group=4, pads=[1,1,1,1]>(x, w)",
    "mobile": f"{IMAGE} | float[8,1,3,3] d, float[8,8,1,1] s, float[16,8,1,1] p"
    "| u = Conv<group=8, pads=[1,1,1,1]>(x, d) r = Relu(u) g = GlobalAveragePool(r) k = Conv(g, s)"
    "q = HardSigmoid(k) m = Mul(r, q) y = Conv(m, p)",
    "transposed": f"{IMAGE} | float[8,4,4,3] w | y = ConvTranspose<strides=[2,2], pads=[1,1,1,0]>(x, w)",
    "joined": f"{IMAGE} | float[8,8,1,1] w, float[8,8,3,3] v | a = Conv(x, w) b = Conv<pads=[1,1,1,1]>(x, v)"
    "c = Concat<axis=1>(a, b) y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], strides=[2,2], ceil_mode=1>(c)",
    "group-norm": f"{IMAGE} | float[8] g | y = GroupNormalization<num_groups=2>(x, g, g)",
    "means": "float[N,L,8] x | int64[1] a = {1} | m = ReduceMean(x, a) d = Sub(x, m) y = ArgMax<axis=1>(d)",
    "linear-resize": f'{RESIZED} y = Resize<mode="linear">(x, , , z)',
    "corners": f'{RESIZED} y = Resize<mode="linear", coordinate_transformation_mode="align_corners">(x, , , z)',
    "cubic-resize": f'{RESIZED} y = Resize<mode="cubic", exclude_outside=1, '
    'coordinate_transformation_mode="pytorch_half_pixel">(x, , , z)',
    "nearest-resize": f"{RESIZED} y = Resize(x, , , z)",
    "scaled": f'{IMAGE} | float[4] s = {{1,1,2,1.7}} | y = Resize<nearest_mode="floor">(x, , s)',
    "computed-scales": "float[1,2,H,W] x, float[1,2,M,L] r | float[4] more = {0,0,0.5,0.5} | a = Shape(x) b = Shape(r)"
    'c = Cast<to=1>(a) d = Cast<to=1>(b) e = Add(d, more) s = Div(e, c) y = Resize<mode="linear">(x, , s)',
    "halved": "float[H] x | float f = {0.75} | s = Shape(x) c = Cast<to=1>(s) m = Mul(c, f) u = Ceil(m)"
    "n = Cast<to=7>(u) o = ConstantOfShape(n) y = Add(o, m)",
    "positions": f"float[N,L,8] x | float[64,8] table, {SHAPE}, int64 a = {{0}}, int64 d = {{1}} | s = Shape(x)"
    "n = Gather(s, d) r = Range(a, n, d) p = Gather(table, r) l = Slice(s, one, two) q = Slice(table, zero, l)"
    "t = Add(x, p) y = Mul(t, q)",
    "first-few": f"float[N,L] x | {SHAPE}, int64[1] k = {{5}}, int64[1] j = {{-3}}, int64[1] end = {{{2**63 - 1}}}"
    "| a = Slice(x, zero, k, one) b = Slice(x, j, end, one) y = Concat<axis=1>(a, b)",
    "backwards": f"float[N,L] x | {SHAPE}, int64[1] first = {{-9223372036854775807}}, int64[1] step = {{-2}}"
    "| y = Slice(x, back, first, one, step)",
    "reflected": f'{IMAGE} | int64[8] p = {{0,0,2,1,0,0,1,3}} | t = Pad<mode="reflect">(x, p)'
    'y = Pad<mode="edge">(t, p)',
    "windows": f"float[L,8] x | {SHAPE}, int64[1] n = {{4}}, int64[3] z = {{-1,4,8}} | s = Shape<end=1>(x)"
    "m = Mod(s, n) d = Sub(n, m) e = Mod(d, n) p = Concat<axis=0>(zero, zero, e, zero) t = Pad(x, p)"
    "r = Reshape(t, z) y = Softmax<axis=1>(r)",
    "repeated": f"float[N,L] x, float[M] r | {SHAPE} | m = Shape(r) c = Concat<axis=0>(two, m) t = Tile(x, c)"
    "y = Trilu<upper=0>(t, m)",
    "running": "int32[N,L] x | int64 a = {1} | y = CumSum(x, a)",
    "flattened": f"{IMAGE} | | t = Transpose<perm=[0,2,1,3]>(x) f = Flatten<axis=2>(t) y = Softmax(f)",
    "its-shape": f"{IMAGE} | | n = Neg(x) y = Shape(n)",
}
TOLERANCES = {"fp32": 1e-4, "fp16": 1e-2}


def assert_matches(results, expected, precision):
    for got, want in zip(results, expected, strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        largest = np.abs(want).max(initial=1) if want.dtype.kind == "f" else 0
        np.testing.assert_allclose(got, want, 0, TOLERANCES[precision] * largest)


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("name", GRAPHS)
def test_one_program_serves_random_sizes(name, precision, gpu, monkeypatch):
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    monkeypatch.setattr(Emulator, "prefer", "library" if precision == "fp32" and "linear" in name else "own")
    model, _ = build(GRAPHS[name])
    judge = Session(model)
    session = for_any_size(Session(model, device=gpu, precision=precision))
    # The first request has sizes that are all 1, which would hide every dependence on them.
    for largest in (1, 4, 4, 30, 30):
        sizes = dict(zip("HWLM", rng.integers(1, largest + 1, 4), strict=True), N=rng.integers(1, min(largest, 3) + 1))
        feed = random_feed(model, sizes, rng)
        assert_matches(session.run(None, feed), judge.run(None, feed), precision)
    (program,) = programs_of(session)
    assert not program.cut


@pytest.mark.parametrize("name", PRODUCTS | OTHERS)
def test_a_graph_is_right_when_no_size_of_its_inputs_is_known(name, gpu):
    model, feed = build((PRODUCTS | OTHERS)[name])
    session = for_any_size(Session(with_unknown_sizes(model), device=gpu))
    assert_same(session.run(None, feed), Session(model).run(None, feed))


@pytest.mark.parametrize("name", ["encoder", "decoder", "resnet", "segformer"])
def test_one_program_serves_a_network(name, gpu, monkeypatch):
    monkeypatch.setattr(Emulator, "prefer", "library")
    model, feed = getattr(networks, name)()
    judge = Session(model)
    session = for_any_size(Session(model, device=gpu, precision="fp16"))
    for size in (3, 2, 5):
        assert_matches(session.run(None, feed(size)), judge.run(None, feed(size)), "fp16")
    assert len(programs_of(session)) == 1


def test_a_library_pads_its_rows_far_past_the_sizes_that_were_tuned(gpu, monkeypatch):
    monkeypatch.setattr(Emulator, "prefer", "library")
    model, _ = build("float[N,16] x | float[16,8] w | t = MatMul(x, w) y = Relu(t)")
    session = Session(model, device=gpu)
    session.warm_up({"N": (1, 5)})
    for rows in (4, 5, 6, 7, 1000, 1001, 3, 20_000):
        feed = random_feed(model, {"N": rows}, np.random.default_rng(rows))
        assert_same(session.run(None, feed), Session(model).run(None, feed))
    assert len(programs_of(session)) == 1


# A graph, sizes that it takes, and sizes that it must refuse although a program exists by then.
INVALID = {
    "broadcast": ("float[N] x, float[M] r | | y = Add(x, r)", {"N": 4, "M": 4}, {"N": 4, "M": 5}),
    "inner": ("float[2,N] x, float[M,2] r | | y = MatMul(x, r)", {"N": 9, "M": 9}, {"N": 9, "M": 10}),
    "concat": ("float[2,N] x, float[2,M] r | | y = Concat<axis=0>(x, r)", {"N": 4, "M": 4}, {"N": 4, "M": 3}),
    "reshape": ("float[N] x | int64[2] s = {-1,4} | t = Reshape(x, s) y = Neg(t)", {"N": 8}, {"N": 9}),
    "split": ("float[N] x | int64[2] s = {1,3} | a, y = Split(x, s)", {"N": 4}, {"N": 5}),
    "window": ("float[1,1,N] x | | y = MaxPool<kernel_shape=[4]>(x)", {"N": 4}, {"N": 3}),
    "channels": ("float[1,N,4] x | float[2,8,1] w | y = Conv(x, w)", {"N": 8}, {"N": 9}),
    "index": ("float[N] x | int64 i = {5} | y = Gather(x, i)", {"N": 6}, {"N": 5}),
    "squeeze": ("float[N,2] x | int64[1] a = {0} | t = Squeeze(x, a) y = Neg(t)", {"N": 1}, {"N": 2}),
    "positions": (GRAPHS["positions"], {"L": 64}, {"L": 65}),
}


@pytest.mark.parametrize("name", INVALID)
def test_the_guards_let_no_invalid_request_through(name, gpu):
    text, good, bad = INVALID[name]
    model, _ = build(text)
    rng = np.random.default_rng(0)
    session = for_any_size(Session(model, device=gpu))
    for _ in range(2):
        feed = random_feed(model, good, rng)
        assert_same(session.run(None, feed), Session(model).run(None, feed))
        with pytest.raises(OnnxOptError, match="cannot take its inputs"):
            session.run(None, random_feed(model, bad, rng))


def test_a_size_that_broadcasts_or_is_zero_gets_a_variant(gpu):
    model, _ = build("float[N,4] x, float[M,4] r | | y = Add(x, r)")
    session = for_any_size(Session(model, device=gpu))
    for n, m in ((3, 3), (5, 5), (1, 1), (5, 1), (7, 1), (1, 6), (0, 0), (0, 1), (2, 2)):
        feed = random_feed(model, {"N": n, "M": m}, np.random.default_rng(n))
        assert_same(session.run(None, feed), [feed["x"] + feed["r"]])
    assert len(programs_of(session)) == 5


def test_only_a_layer_that_runs_step_by_step_is_compiled_for_each_length(gpu):
    model, _ = build(
        "double[L,N,8] x | double[1,24,8] w, double[1,24,8] r"
        "| t = Tanh(x) h = GRU<hidden_size=8>(t, w, r) y = Softmax(h)"
    )
    session = for_any_size(Session(model, device=gpu))
    for length, batch in ((3, 2), (3, 5), (4, 1)):
        feed = random_feed(model, {"L": length, "N": batch}, np.random.default_rng(0))
        assert_same(session.run(None, feed), Session(model).run(None, feed))
    assert sorted(program.start for program in programs_of(session)) == [0, 1, 1, 2]
