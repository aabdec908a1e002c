"""What is planned, compiled, uploaded and kept as shapes change."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from models import BUILDERS
from onnx_opt import Session
from onnx_opt.runtime import arena
from onnx_opt.runtime.cuda import program
from onnx_opt.runtime.cuda.stages import StageTracer
from tests.judge import assert_same, run_onnxruntime
from tests.runtime.cuda import networks
from tests.runtime.cuda.graphs import build
from tests.runtime.cuda.plans import launch_names, parse, plans_of

each_network = pytest.mark.parametrize("name", ["encoder", "decoder", "resnet", "segformer"])
ROWS = "g (float[N,8] x) => (float[N,8] y) <float[8] b = {1,2,3,4,5,6,7,8}> { t = Add(x, b) y = Softmax(t) }"


@each_network
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_new_size_compiles_and_uploads_nothing_once_warm(name, precision, planner, monkeypatch):
    model, feed = getattr(networks, name)()
    session = Session(model, device="cuda", precision=precision)
    for size in (16, 19, 70, 133):
        session.run(None, feed(size))
    compiled = set(planner.kernels)
    if name != "segformer":  # its Resize has a table for each size
        monkeypatch.setattr(planner, "upload", lambda data: pytest.fail("a weight was uploaded again"))
    monkeypatch.setattr(planner, "microseconds", lambda action: pytest.fail("a new size was tuned"))
    for size in (17, 20, 23, 32, 45, 64, 71, 100, 128, 150):
        session.run(None, feed(size))
        assert [planner.kernels[source].name for source in set(planner.kernels) - compiled] == [], size


@pytest.mark.parametrize("rows", [9, 128, 8192])
def test_a_dynamic_model_runs_what_tuning_found_fastest(rows, planner):
    model, _ = build("float[N,768] x | float[768,3072] w | y = MatMul(x, w)")
    session = Session(model, device="cuda", precision="fp16", keep_io_types=False)
    session.run(None, {"x": np.ones((rows, 768), np.float16)})
    assert launch_names(session) == ["product"]  # this device times our kernels faster; the default is the library


@pytest.mark.parametrize("name", [name for name in BUILDERS if name != "ssd"])
def test_a_model_of_each_family_is_one_stage(name, planner):
    model, feeds = BUILDERS[name]()
    session = Session(model, device="cuda", precision="fp16")
    session.run(None, feeds[0])
    assert launch_names(session)
    assert plans_of(session)[0].stage.stop == len(session._graph.nodes)


@each_network
def test_the_arena_is_close_to_the_most_that_is_live(name, planner):
    model, feed = getattr(networks, name)()
    session = Session(model, device="cuda", precision="fp16")
    session.run(None, feed(128))
    (plan,) = plans_of(session)
    assert plan.placement.size <= 1.15 * arena.peak(plan.placement.lifetimes)


def test_a_slice_of_a_weight_is_not_uploaded_for_each_length(planner, monkeypatch):
    model, _ = build(
        "float[N,64] x | float[512,64] table, int64[1] zero = {0}"
        "| n = Shape<end=1>(x) rows = Slice(table, zero, n) y = Gemm<transB=1>(x, rows)"
    )
    session = Session(model, device="cuda", precision="fp16")
    session.run(None, {"x": np.ones((20, 64), np.float32)})
    monkeypatch.setattr(planner, "upload", lambda data: pytest.fail("a weight was uploaded again"))
    assert session.run(None, {"x": np.ones((33, 64), np.float32)})[0].shape == (33, 33)


def test_rows_of_a_small_table_are_not_gathered_on_the_host(planner, monkeypatch):
    model, _ = build(
        "float[N,512] x | float[2,512] table, int64[1] zero = {0}, int64[24] kinds = {" + "0,1," * 11 + "1,0}"
        "| n = Shape<end=1>(x) some = Slice(kinds, zero, n) rows = Gather(table, some) y = Add(x, rows)"
    )
    session, sizes, upload = Session(model, device="cuda"), [], planner.upload
    session.run(None, {"x": np.ones((20, 512), np.float32)})
    monkeypatch.setattr(planner, "upload", lambda data: sizes.append(data.nbytes) or upload(data))
    session.run(None, {"x": np.ones((23, 512), np.float32)})
    assert sizes == [23 * 4]  # the indices


def test_a_shape_seen_before_reuses_its_plan(planner, monkeypatch):
    session = Session(parse(ROWS), device="cuda")
    feeds = [{"x": np.ones((rows, 8), np.float32)} for rows in (3, 5, 1)]
    for feed in feeds:
        session.run(None, feed)
    monkeypatch.setattr(StageTracer, "trace", lambda *_: pytest.fail("it was planned again"))
    assert [session.run(None, feed)[0].shape for feed in feeds] == [(3, 8), (5, 8), (1, 8)]


def test_memory_is_flat_once_the_cache_is_full(planner, monkeypatch):
    monkeypatch.setattr(program, "MOST_PLANS", 190)
    blocks, allocate = weakref.WeakSet(), planner.allocate
    monkeypatch.setattr(planner, "allocate", lambda size: blocks.add(block := allocate(size)) or block)
    session, rng = Session(parse(ROWS), device="cuda"), np.random.default_rng(0)

    def held_after(runs):
        for rows in rng.integers(2, 202, runs):
            session.run(None, {"x": np.ones((rows, 8), np.float32)})
        gc.collect()
        return len(gc.get_objects()), sum(block.size for block in blocks)

    (objects, size), (later_objects, later_size) = held_after(2000), held_after(8000)
    assert len(plans_of(session)) == 190
    assert later_objects < objects + 200
    assert later_size <= size


def test_a_new_length_traces_few_of_the_layers(planner, monkeypatch):
    model, feed = networks.encoder(depth=12)
    session, traced, trace_node = Session(model, device="cuda", precision="fp16"), [], StageTracer._trace_node
    session.run(None, feed(16))
    session.run(None, feed(17))
    monkeypatch.setattr(StageTracer, "_trace_node", lambda self, call: traced.append(call) or trace_node(self, call))
    session.run(None, feed(21))
    _, first, second = plans_of(session)
    assert len(traced) < len(session._graph.nodes) / 3
    assert len(first.replay.actions) == len(second.replay.actions)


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


def test_data_that_also_decides_a_size_gets_no_plan_for_each_value(gpu):
    model = parse("""g (int64[4] ids) => (float[?] y) <int64[1] zero = {0}, float[9] table = {1,2,3,4,5,6,7,8,9}> {
        real = Sign(ids)  count = ReduceSum(real)  rows = Gather(table, ids)  y = Slice(rows, zero, count) }""")
    session = Session(model, device=gpu)
    for last in range(1, 9):
        assert session.run(None, {"ids": np.array([2, 1, last, 0])})[0].tolist() == [3, 2, last + 1]
    assert len(plans_of(session)) == 2


def test_a_size_that_is_also_a_number_ends_no_later_stage(gpu):
    model = parse("""g (float[N] x) => (float[?] y) <int64[1] one = {1}, float half = {0.5}> {
        n = Shape(x)  f = Cast<to=1>(n)  best, at = TopK(x, one)
        h = Mul(f, half)  m = Cast<to=7>(h)  t = Mul(best, f)  y = Expand(t, m) }""")
    session = Session(model, device=gpu)
    assert session.run(None, {"x": np.arange(4, dtype=np.float32)})[0].tolist() == [12, 12]
    assert len(plans_of(session)) == 2
