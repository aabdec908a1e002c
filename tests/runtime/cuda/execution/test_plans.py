"""What is planned, compiled, uploaded and kept as shapes change."""

import gc
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest

from models import BUILDERS
from onnx_opt import OnnxOptError, Session
from onnx_opt.runtime import arena
from onnx_opt.runtime.cuda.driver.collector import collector_paused
from onnx_opt.runtime.cuda.execution import plans
from onnx_opt.runtime.cuda.ir.sizes import Point
from onnx_opt.runtime.cuda.lowering import stages
from onnx_opt.runtime.cuda.planning.memory import Lifetimes
from onnx_opt.runtime.cuda.schedule import budget
from tests.judge import assert_same, run_onnxruntime
from tests.runtime.cuda import networks
from tests.runtime.cuda.graphs import build, random_feed
from tests.runtime.cuda.plans import for_any_size, launches_of, parse, programs_of

each_network = pytest.mark.parametrize("name", ["encoder", "decoder", "resnet", "segformer"])
ROWS = "g (float[N,8] x) => (float[N,8] y) <float[8] b = {1,2,3,4,5,6,7,8}> { t = Add(x, b) y = Softmax(t) }"


def forbid_compiling(planner, monkeypatch):
    monkeypatch.setattr(plans, "lower", lambda *_: pytest.fail("it was lowered again"))
    for name in ("load", "upload", "microseconds"):
        monkeypatch.setattr(planner, name, lambda *_, name=name: pytest.fail(f"a request waited for {name}"))


@each_network
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_after_the_first_request_no_size_compiles_uploads_or_tunes(name, precision, planner, monkeypatch):
    model, feed = getattr(networks, name)()
    session = Session(model, device="cuda", precision=precision)
    session.run(None, feed(16))
    forbid_compiling(planner, monkeypatch)
    for size in (1, 2, 3, 7, 8, 17, 20, 23, 32, 45, 64, 71, 100, 128, 150):
        session.run(None, feed(size))


@pytest.mark.parametrize("is_enabled", [True, False])
def test_only_the_request_that_compiles_pays_for_a_full_collection(is_enabled, planner, monkeypatch):
    session = Session(parse(ROWS), device="cuda")
    collections = []
    monkeypatch.setattr(gc, "collect", lambda: collections.append(rows))
    with nullcontext() if is_enabled else collector_paused():
        for rows in (3, 3, 5, 700):
            session.run(None, {"x": np.ones((rows, 8), np.float32)})
    assert collections == ([3] if is_enabled else [])


def test_the_first_shape_has_a_program_of_its_own(planner):
    model, _ = build("float[N,8,6,6] x | float[8,8,3,3] w | y = Conv(x, w)")
    session = Session(model, device="cuda")
    session.run(None, {"x": np.ones((2, 8, 6, 6), np.float32)})
    exact, general = programs_of(session)
    assert (len(exact.signature.variables), len(general.signature.variables)) == (0, 1)
    assert any(launch.name == "cudnn" for launch in exact.every_launch())


def test_each_range_of_sizes_gets_what_is_fastest_there(planner, monkeypatch):
    def microseconds(replay):
        """The library wins from 1,000 rows on."""
        launch = replay.actions[0].launch
        return 2 if launch.name == "product" else 1 if launch.call.rows >= 1000 else 3

    monkeypatch.setattr(planner, "microseconds", microseconds)
    model, _ = build("float[N,64] x | float[64,64] w | y = MatMul(x, w)")
    session = for_any_size(Session(model, device="cuda", precision="fp16", keep_io_types=False))
    for rows, name in ((9, "product"), (700, "product"), (1100, "cublaslt"), (500_000, "cublaslt"), (1, "product")):
        invocations = []
        session._engine._plans.observe = invocations.append
        session.run(None, {"x": np.ones((rows, 64), np.float16)})
        (action,) = invocations[0].replay.actions
        assert action.launch.name == name
        assert name == "product" or rows <= action.launch.call.rows <= 1.25 * rows


def test_a_large_model_times_fewer_candidates_for_its_small_layers(planner, monkeypatch):
    monkeypatch.setattr(budget, "MOST_CANDIDATES", 7)
    model, feed = build(
        "float[2048,1024] x, float[96,64] z | float[1024,4096] w, float[64,64] v"
        "| a = MatMul(x, w) b = MatMul(z, v) s = ReduceMax(b) y = Mul(a, s)"
    )
    Session(model, device="cuda", precision="fp16").bind(feed)
    flops = Counter(kernel.flops for kernel in planner.kernels.values() if kernel.flops)
    assert flops[2 * 96 * 64 * 64] == 1
    assert flops[2 * 2048 * 1024 * 4096] >= 3


def test_neighbouring_kernels_run_through_their_tensors_in_opposite_directions(planner):
    model, feed = build(
        "float[256,64] x | float[64,64] w | a = MatMul(x, w) b = Softmax(a) c = MatMul(b, w) y = Softmax(c)"
    )
    session = Session(model, device="cuda", precision="fp16", keep_io_types=False)
    session.run(None, {"x": feed["x"].astype(np.float16)})
    assert [launch.arguments[launch.direction] for launch in launches_of(session)] == [True, False, True, False]


def test_after_a_warm_up_no_request_in_its_ranges_captures_or_allocates(planner, monkeypatch):
    model, _ = networks.encoder(depth=1)
    session = Session(model, device="cuda", precision="fp16")
    session.warm_up({"batch": (1, 48), "length": (4, 500)})
    forbid_compiling(planner, monkeypatch)
    monkeypatch.setattr(planner, "allocate", lambda size: pytest.fail("the arena moved"))
    captures = []
    capture = planner.capture
    monkeypatch.setattr(planner, "capture", lambda *arguments: captures.append(1) or capture(*arguments))
    rng = np.random.default_rng(0)
    for _ in range(200):
        ids = np.ones((rng.integers(1, 49), rng.integers(4, 501)), np.int64)
        session.run(None, {"ids": ids, "mask": ids})
    assert not captures


def test_a_warm_up_reaches_each_variant_and_passes_over_invalid_sizes(planner, monkeypatch):
    model = parse("""g (float[N] x) => (float[?] y) <int64[1] ten = {10}, int64[2] pairs = {-1,2}> {
        n = Shape(x)  long = Greater(n, ten)  r = Reshape(x, pairs)
        y = If<then_branch = a () => (float[?,2] p) { p = Neg(r) },
            else_branch = b () => (float[?,2] q) { q = Abs(r) }>(long) }""")
    session = Session(model, device="cuda")
    session.warm_up({"N": (1, 20)})
    forbid_compiling(planner, monkeypatch)
    assert [session.run(None, {"x": np.ones(n, np.float32)})[0].shape for n in (2, 12)] == [(1, 2), (6, 2)]


def test_a_warm_up_takes_values_and_other_sizes_from_an_example(gpu):
    model = parse("""g (float[N,?] x, float["N + 1"] r, int64[1] k) => (float[?,?] y, float[?] z) {
        y, i = TopK(x, k)  z = Neg(r) }""")
    session = Session(model, device=gpu)
    example = {"x": np.ones((1, 5), np.float32), "k": np.array([3])}
    session.warm_up({"N": (2, 3)}, example=example)
    compiled = len(programs_of(session))
    y, z = session.run(None, example | {"x": np.ones((2, 5), np.float32), "r": np.ones(3, np.float32)})
    assert (y.shape, z.tolist(), len(programs_of(session))) == ((2, 3), [-1] * 3, compiled)


@pytest.mark.parametrize(
    ("ranges", "message"),
    [
        ({"M": 4}, "no dimension 'M'"),
        ({}, "give a range for 'N'"),
        ({"N": (4, 2)}, "the least and the greatest"),
        ({"N": "4"}, "the least and the greatest"),
        ([("N", 4)], "must be a dict"),
    ],
)
def test_a_warm_up_refuses_bad_ranges(ranges, message, device):
    with pytest.raises(OnnxOptError, match=message):
        Session(parse(ROWS), device=device).warm_up(ranges)


def test_a_bug_in_a_lowering_is_raised(planner, monkeypatch):
    monkeypatch.setattr(stages.operations, "apply", lambda *_: {}["bug"])
    with pytest.raises(KeyError, match="bug"):
        Session(parse(ROWS), device="cuda").run(None, {"x": np.ones((2, 8), np.float32)})


def test_indices_past_32_bits_get_a_variant(planner, monkeypatch):
    monkeypatch.setattr("onnx_opt.runtime.cuda.lowering.reductions._FEW_BLOCKS", 0)  # so that one loop counts all
    model, _ = build("uint8[N,1] x, uint8[M] r | | s = Add(x, r) y = ReduceMax(s)")
    session = for_any_size(Session(model, device="cuda"))
    for n, m in ((5, 9), (40_000, 50_000), (70_000, 70_000), (80_000, 90_000)):
        session.run(None, random_feed(model, {"N": n, "M": m}, np.random.default_rng(0)))
    sources = [next(program.every_launch()).source for program in programs_of(session)]
    assert [source.splitlines()[0] for source in sources] == [f"#define INDEX_BITS {bits}" for bits in (32, 64)]


@pytest.mark.parametrize("name", [name for name in BUILDERS if name != "ssd"])
def test_a_model_of_each_family_is_one_stage(name, planner):
    model, feeds = BUILDERS[name]()
    session = Session(model, device="cuda", precision="fp16")
    session.run(None, feeds[0])
    assert programs_of(session)[0].stop == len(session._graph.nodes)
    assert not any(program.cut for program in programs_of(session))


@each_network
def test_the_arena_is_close_to_the_most_that_is_live(name, planner):
    model, feed = getattr(networks, name)()
    session = Session(model, device="cuda", precision="fp16")
    session.run(None, feed(128))
    for program, slack in zip(programs_of(session), (1.15, 1.5), strict=True):
        numbers = programs_of(session)[0].signature.numbers
        point = Point({atom: numbers[position] // step for atom, position, step in program.signature.variables})
        uses = enumerate([*step.reads, *step.writes] for step in program.steps)
        ends = ([view.buffer for view in views.values()] for views in (program.inputs, program.results))
        assert program.layout.offsets(point)[1] <= slack * arena.peak(Lifetimes.of(uses, *ends).at(point))


def test_a_slice_of_a_weight_is_not_uploaded_for_each_length(planner, monkeypatch):
    model, _ = build(
        "float[N,64] x | float[512,64] table, int64[1] zero = {0}"
        "| n = Shape<end=1>(x) rows = Slice(table, zero, n) y = Gemm<transB=1>(x, rows)"
    )
    session = Session(model, device="cuda", precision="fp16")
    session.run(None, {"x": np.ones((20, 64), np.float32)})
    monkeypatch.setattr(planner, "upload", lambda data: pytest.fail("a weight was uploaded again"))
    assert session.run(None, {"x": np.ones((33, 64), np.float32)})[0].shape == (33, 33)


def test_memory_is_flat_over_many_shapes(planner, monkeypatch):
    monkeypatch.setattr(plans, "MOST_INVOCATIONS", 100)
    blocks = weakref.WeakSet()
    allocate = planner.allocate
    monkeypatch.setattr(planner, "allocate", lambda size: blocks.add(block := allocate(size)) or block)
    session = Session(parse(ROWS), device="cuda")
    rng = np.random.default_rng(0)

    def held_after(runs):
        for rows in rng.integers(1, 2001, runs):
            session.run(None, {"x": np.ones((rows, 8), np.float32)})
        gc.collect()
        return len(gc.get_objects()), sum(block.size for block in blocks)

    objects, size = held_after(1000)
    later_objects, later_size = held_after(4000)
    assert later_objects < objects + 200
    assert later_size == size


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("fp16", 1e-2)])
def test_repeated_layers_keep_their_own_weights(precision, tolerance, gpu):
    model, feed = networks.encoder()
    session = Session(model, device=gpu, precision=precision)
    for length in (9, 12):
        assert_same(session.run(None, feed(length)), Session(model).run(None, feed(length)), tolerance)


def test_layers_that_differ_in_a_number_are_not_confused(gpu):
    layer = "a{0} = Mul(x{0}, w{0}) b{0} = Sub(a{0}, s{0}) c{0} = Softmax(b{0}) "
    layer += "d{0} = Mul(c{0}, k{0}) x{1} = Add(d{0}, x{0})"
    numbers = [("1,2", "1,2", 2), ("1,2", "1,2", 2), ("3,-1", "1,2", 2), ("1,2", "4,0", 2), ("1,2", "1,2", 3)] * 2
    weights = (
        f"float[2] w{n} = {{{w}}}, float[2] s{n} = {{{s}}}, float k{n} = {{{k}}}" for n, (w, s, k) in enumerate(numbers)
    )
    nodes = " ".join(layer.format(n, n + 1) for n in range(10))
    model = parse(f"g (float[N,2] x0) => (float[N,2] x10) <{', '.join(weights)}> {{ {nodes} }}")
    session = Session(model, device=gpu)
    for rows in (3, 4):
        feed = {"x0": np.linspace(-1, 1, 2 * rows, dtype=np.float32).reshape(rows, 2)}
        assert_same(session.run(None, feed), run_onnxruntime(model, feed))


def test_eight_threads_give_the_results_of_one(gpu):
    session = Session(parse(ROWS), device=gpu)
    feeds = [{"x": np.random.default_rng(n).random((2 + n % 7, 8), np.float32)} for n in range(200)]
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(lambda feed: session.run(None, feed)[0], feeds))
    for feed, result in zip(feeds, together, strict=True):
        np.testing.assert_array_equal(result, session.run(None, feed)[0])


def test_data_that_also_decides_a_size_gets_no_program_for_each_value(gpu):
    model = parse("""g (int64[4] ids) => (float[?] y) <int64[1] zero = {0}, float[9] table = {1,2,3,4,5,6,7,8,9}> {
        real = Sign(ids)  count = ReduceSum(real)  rows = Gather(table, ids)  y = Slice(rows, zero, count) }""")
    session = Session(model, device=gpu)
    for last in range(1, 9):
        assert session.run(None, {"ids": np.array([2, 1, last, 0])})[0].tolist() == [3, 2, last + 1]
    assert len(programs_of(session)) == 2


def test_a_size_that_is_also_a_number_ends_no_later_stage(gpu):
    model = parse("""g (float[N] x) => (float[?] y) <int64[1] one = {1}, float half = {0.5}> {
        n = Shape(x)  f = Cast<to=1>(n)  u = Unique(x)  best, at = TopK(u, one)
        h = Mul(f, half)  m = Cast<to=7>(h)  t = Mul(best, f)  y = Expand(t, m) }""")
    session = for_any_size(Session(model, device=gpu))
    assert session.run(None, {"x": np.arange(4, dtype=np.float32)})[0].tolist() == [12, 12]
    assert len(programs_of(session)) == 2
