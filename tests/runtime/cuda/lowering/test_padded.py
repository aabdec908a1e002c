"""Sizes that depend on data stay on the device, or end the stage where that would be wrong."""

import numpy as np
import pytest

from models.ssd import ssd
from onnx_opt import Session
from onnx_opt.rewriter.errors import OnnxOptError
from tests.judge import assert_same, run_onnxruntime
from tests.runtime.cuda.emulator import Emulator
from tests.runtime.cuda.graphs import build
from tests.runtime.cuda.plans import for_any_size, launch_names, programs_of

ROWS = 12
CONSTANTS = (
    "float z = {0}, int64 first = {0}, int64 step = {1}, int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2},"
    "int64[1] five = {5}, int64[1] last = {-1}, int64[1] end = {9223372036854775807}, float[1] half = {0.2},"
    "int64[2] pairs = {-1,2}, int64[4] images = {-1,1,2,2}, float[4,16] w, float[16,8] v, float[16] b, float[8,1,1,1] f"
)
# `g` is the rows of `x` whose score passes, `p` their scores, `i` their numbers and `n` their count.
SELECTED = (
    "m = Greater(s, z) nz = NonZero(m) i = Squeeze(nz, zero) g = Gather(x, i) p = Gather(s, i) n = Shape<end=1>(g)"
)
SUPPRESSED = (
    "g3 = Unsqueeze(g, zero) p2 = Unsqueeze(p, zero) p3 = Unsqueeze(p2, zero) r = NonMaxSuppression(g3, p3, end, half)"
    "c = Gather<axis=1>(r, two) kept = Squeeze(c, one)"
)
ON_THE_DEVICE = {
    "rows": "t = Transpose(g) e = Exp(t) a = Mul(e, p) y = Concat<axis=0>(a, t)",
    "reshapes": "a = Reshape(g, pairs) c = Flatten<axis=2>(a) y = Slice(c, zero, end, one)",
    "products": "a = Gemm(g, w, b) r = Relu(a) c = MatMul(r, v) o = Softmax(c) y = ArgMax<axis=1>(o)",
    "convolution": "a = Reshape(g, images) c = Conv(a, f) y = GlobalMaxPool(c)",
    "reductions": "a = ReduceMax(g, zero) c = ReduceSum(g, zero) d = ReduceMin(g, zero) y = Concat<axis=0>(a, c, d)",
    "mean": "a = Concat<axis=0>(g, x) y = ReduceMean(a, zero)",
    "top-k": "k = Min(n, five) best, at = TopK(p, k) y = Gather(g, at)",
    "slices": "a = Slice(g, one, last, zero) c = Slice(x, n, end, zero, two) y = Concat<axis=0>(a, c, g)",
    "many-parts": f"y = Concat<axis=0>({', '.join(['p', 's'] * 35)})",
    "split": "a = Concat<axis=0>(g, x) l = Shape<end=1>(x) k = Concat<axis=0>(l, n) c, d = Split(a, k) y = Neg(d)",
    "range": "c = Squeeze(n) r = Range(first, c, step) u = Unsqueeze(r, one) y = ScatterND(x, u, g)",
    "made": "k = Concat<axis=0>(n, two) a = ConstantOfShape(k) c = Cast<to=1>(n) e = Expand(c, k) y = Add(a, e)",
    "gather-nd": "t = Transpose(nz) y = GatherND(x, t)",
    "gather-elements": "a = ArgMax<axis=1>(g) y = GatherElements<axis=1>(g, a)",
    "scatter": "u = Unsqueeze(i, one) k = Shape(g) e = Expand(u, k) a = Neg(g) y = ScatterElements(x, e, a)",
    "twice": "a = Gather<axis=1>(g, first) c = Less(a, z) y = Compress<axis=0>(g, c)",
    "running-sum": "y = CumSum<reverse=1>(g, first)",
    "pad": "l = Sub(five, n) k = Concat<axis=0>(one, zero, l, two) a = Pad(g, k, z) y = Neg(a)",
    "fill-up": "l = Shape<end=1>(x) k = Sub(l, n) a = ConstantOfShape(k) c = Concat<axis=0>(p, a) y = Add(c, s)",
    "resize": "a = Reshape(g, images) k = Concat<axis=0>(n, one, five, five) y = Resize(a, , , k)",
    "count": "y = Size(g)",
    "best-boxes": f"{SUPPRESSED} few = Slice(kept, zero, two) y = Gather(g, few)",
    "if": "e = Size(g) none = Equal(e, first) o = If<then_branch = a () => (float[?] t) { t = Slice(s, zero, two) },"
    "else_branch = c () => (float[?] u) { l = Gather(p, last) u = Mul(p, l) }>(none) y = Neg(o)",
}
THROUGH_THE_HOST = {
    "softmax-over-a-count": "y = Softmax<axis=0>(g)",
    "padding-inside-a-row": "t = Transpose(g) y = Reshape(t, last)",
    "product-over-a-count": "t = Transpose(g) y = MatMul(t, g)",
    "squeeze-of-any-axis": "a = Squeeze(g) y = Shape(a)",
    "backwards": "y = Slice(g, last, zero, zero, last)",
    "counts-that-may-broadcast": "a = Slice(p, zero, one) y = Add(a, p)",
}


def selecting(nodes, rows=ROWS):
    return build(f"float[{rows},4] x, float[{rows}] s | {CONSTANTS} | {SELECTED} {nodes}")[0]


def feed_with(count, rows=ROWS):
    rng = np.random.default_rng(count)
    scores = rng.permutation(count - 0.5 - np.arange(rows)) / rows
    return {"x": rng.uniform(-1, 1, (rows, 4)).astype(np.float32), "s": scores.astype(np.float32)}


@pytest.fixture
def waits(monkeypatch):
    """A list that grows by one whenever the host waits for the emulator's results."""
    found = []
    read = Emulator.read
    monkeypatch.setattr(Emulator, "read", lambda self, arrays: found.append(arrays) or read(self, arrays))
    monkeypatch.setattr("onnx_opt.runtime.cuda.execution.engine.open_device", lambda index: Emulator())
    return found


@pytest.mark.parametrize("name", ON_THE_DEVICE)
def test_one_program_serves_every_count(name, gpu):
    model = selecting(ON_THE_DEVICE[name])
    session = Session(model, device=gpu)
    for count in (7, 0, 1, ROWS):
        # ONNX Runtime refuses some empty tensors.
        want = run_onnxruntime(model, feed_with(count)) if count else Session(model).run(None, feed_with(count))
        assert_same(session.run(None, feed_with(count)), want)
    assert [program.cut for program in programs_of(session)] == [""]


@pytest.mark.parametrize("name", ["top-k", "slices", "best-boxes", "if", "products"])
def test_the_bounds_follow_the_request(name, gpu):
    model = selecting(ON_THE_DEVICE[name], "N")
    session = for_any_size(Session(model, device=gpu))
    for count, rows in (7, 9), (30, 41), (2, 6):
        assert_same(session.run(None, feed_with(count, rows)), run_onnxruntime(model, feed_with(count, rows)))
    assert [program.cut for program in programs_of(session)] == [""]


@pytest.mark.parametrize("name", THROUGH_THE_HOST)
def test_the_stage_ends_where_padding_would_show(name, gpu):
    model = selecting(THROUGH_THE_HOST[name])
    session = Session(model, device=gpu)
    for count in (7, 1):
        assert_same(session.run(None, feed_with(count)), run_onnxruntime(model, feed_with(count)))
    assert "needs on the host" in programs_of(session)[0].cut


@pytest.mark.parametrize("nodes", ["y = Gather(g, five)", "y, at = TopK(p, five)"])
def test_reaching_into_the_padding_is_an_error(nodes, gpu):
    model = selecting(nodes)
    session = Session(model, device=gpu)
    with pytest.raises(OnnxOptError, match="out of range"):
        session.run(None, feed_with(4))
    assert_same(session.run(None, feed_with(6)), run_onnxruntime(model, feed_with(6)))


@pytest.mark.parametrize(
    ("nodes", "room"),
    [
        ("y = Slice(kept, one, five)", 5),
        ("y = Slice(kept, zero, last)", ROWS),
        ("a = Slice(kept, zero, two) l = Shape(kept) y = Concat<axis=0>(a, l)", ROWS),
        (
            "a = Slice(kept, zero, two) e = Greater(n, two)"
            "o = If<then_branch = t () => (int64[?] u) { u = Neg(kept) },"
            "else_branch = h () => (int64[?] q) { q = Neg(a) }>(e) y = Abs(o)",
            ROWS,
        ),
        (
            "e = Greater(n, two) o = If<then_branch = t () => (int64[?] u) { u = Identity(kept) },"
            "else_branch = h () => (int64[?] q) { q = Neg(i) }>(e) y = Slice(o, zero, two)",
            2,
        ),
    ],
)
def test_suppression_stops_at_the_rows_that_are_read(nodes, room, planner):
    session = Session(selecting(f"{SUPPRESSED} {nodes}"), device="cuda")
    session.run(None, feed_with(7))
    listing = [launch for launch in programs_of(session)[0].every_launch() if launch.name == "compact"][-1]
    assert listing.writes[0].size == 3 * room


@pytest.mark.parametrize("rows", [ROWS, "N"])
def test_the_branches_for_each_class_share_their_launches(rows, gpu):
    branch = (
        "s@ = Gather<axis=1>(x, class@) m@ = Greater(s@, z) p@ = Compress(s@, m@) n@ = Shape(p@) k@ = Min(n@, five)"
        "v@, i@ = TopK(p@, k@)"
    )
    classes = ", ".join(f"int64 class{number} = {{{number}}}" for number in range(35))
    nodes = " ".join(branch.replace("@", str(number)) for number in range(35))
    parts = ", ".join(f"v{number}" for number in range(35))
    model, feed = build(f"float[{rows},35] x | {CONSTANTS}, {classes} | {nodes} y = Concat<axis=0>({parts})")
    session = for_any_size(Session(model, device=gpu))
    assert_same(session.run(None, feed), run_onnxruntime(model, feed))
    assert [launch_names(session).count(name) for name in ("compact", "sort")] == [2, 2]


def test_the_extremes_of_a_shape_stay_symbols(gpu):
    """As in torchvision's detectors, which scale an image by its shorter side and cap a TopK by its length."""
    model, _ = build(
        "float[H,W] x | int64[1] cap = {3}, float[1] half = {0.5} | s = Shape(x) a = Concat<axis=0>(s, cap)"
        "k = ReduceMin(a) v, i = TopK(x, k) f = Cast<to=1>(s) h = Mul(f, half) m = ReduceMax(h) c = Ceil(m)"
        "n = Cast<to=7>(c) z = ConstantOfShape(n) w = Flatten<axis=0>(v) t = Transpose(w) y = Add(t, z)"
    )
    session = for_any_size(Session(model, device=gpu))
    for shape in (5, 7), (9, 2), (2, 6):
        feed = {"x": np.random.default_rng(0).random(shape, np.float32)}
        assert_same(session.run(None, feed), run_onnxruntime(model, feed))
    assert [program.cut for program in programs_of(session)] == [""]


def test_a_binding_and_device_arrays_get_the_true_sizes(gpu):
    model = selecting("y = Neg(g)")
    bound = Session(model, device=gpu).bind(feed_with(7))
    for count in (3, 0, 9):
        for name, array in feed_with(count).items():
            bound.inputs[name].set(array)
        bound.run()
        bound.synchronize()
        assert_same([bound.outputs["y"].get()], run_onnxruntime(model, feed_with(count)))


def test_a_detector_with_a_loop_over_its_images_waits_once(waits):
    model, feeds = ssd()
    session = for_any_size(Session(model, device="cuda"))
    results = session.run(None, feeds[1])
    assert len(waits) == 1
    assert_same(results[2:], run_onnxruntime(model, feeds[1])[2:])


def test_results_come_with_their_sizes(waits):
    Session(selecting(ON_THE_DEVICE["best-boxes"]), device="cuda").run(None, feed_with(7))
    assert len(waits) == 1
