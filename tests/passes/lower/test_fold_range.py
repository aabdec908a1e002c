import numpy as np
import onnx.parser
import pytest

from onnx_opt import OnnxOptError, Session, load, optimize
from onnx_opt.rewriter.inference import infer_graph
from onnx_opt.testing import check
from tests.judge import apply_pass, assert_same, one_node, operators, run_onnxruntime

BOUNDS = ("start", "limit", "delta")
HEADER = '<ir_version: 10, opset_import: ["": 18]>'


def range_model(dtype, *bounds, fed=(), opset=19):
    inputs = {name: np.array(bound, dtype) for name, bound in zip(BOUNDS, bounds, strict=True)}
    return one_node("Range", inputs, np.zeros(1, dtype), fed=fed, opset=opset)


EXAMPLES = [
    (np.int32, (10, -3, -4), [10, 6, 2, -2]),
    (np.int64, (5, 5, 2), []),
    (np.int64, (5, 2, 1), []),
    (np.int16, (-32768, 32767, 30000), [-32768, -2768, 27232]),
    (np.int64, (2**53 + 1, 2**53 + 4, 1), [2**53 + 1, 2**53 + 2, 2**53 + 3]),
    (np.int64, (0, 2**60 + 1, 2**59), [0, 2**59, 2**60]),
    (np.float32, (0, 0.3, 0.1), [0, 0.1, 0.2, 0.3]),
    (np.float64, (1, -1, -0.75), [1, 0.25, -0.5]),
]


@pytest.mark.parametrize(("dtype", "bounds", "values"), EXAMPLES)
def test_a_constant_range_becomes_a_constant(dtype, bounds, values):
    folded, _ = apply_pass("fold-range", range_model(dtype, *bounds)[0])
    assert "Range" not in operators(folded)
    assert_same(run_onnxruntime(folded, {}), [np.array(values, dtype)])


@pytest.mark.parametrize(("dtype", "bounds", "values"), EXAMPLES)
def test_a_range_that_is_fed_runs(dtype, bounds, values, device):
    model, feed = range_model(dtype, *bounds, fed=BOUNDS)
    assert_same(Session(model, device=device).run(None, feed), [np.array(values, dtype)])


@pytest.mark.parametrize("dtype", [np.int16, np.int32, np.int64, np.float32, np.float64])
def test_random_ranges_match_onnx_runtime(dtype):
    rng = np.random.default_rng(0)
    unit = 0.1 if np.dtype(dtype).kind == "f" else 1
    for _ in range(30):
        model, _ = range_model(dtype, *(rng.integers(-40, 40, 2) * unit), rng.choice([-7, -2, -1, 1, 3, 9]) * unit)
        folded, reasons = apply_pass("fold-range", model)
        assert not reasons
        assert_same(run_onnxruntime(folded, {}), run_onnxruntime(model, {}))


@pytest.mark.parametrize(("length", "ops"), [("6", ["Add"]), ("L", ["Shape", "Gather", "Range", "Add"])])
def test_a_limit_from_a_shape_folds_only_if_the_size_is_fixed(length, ops):
    model = f"""g (int64[N,{length}] x) => (int64[N,{length}] y) <int64 zero = {{0}}, int64 one = {{1}}>
        {{ shape = Shape(x)  n = Gather(shape, one)  r = Range(zero, n, one)  y = Add(x, r) }}"""
    check("fold-range", model, ops=ops)


def test_the_default_pipeline_folds_ranges():
    assert "Range" not in operators(optimize(range_model(np.int64, 0, 1000, 1)[0]).to_proto())


@pytest.mark.parametrize(
    ("dtype", "bounds"),
    [(np.int64, (0, 2**62, 1)), (np.float32, (0, 1e30, 1)), (np.float32, (0, 1000, 0.1)), (np.float32, (0, np.inf, 1))],
)
def test_huge_drifting_and_endless_ranges_are_left(dtype, bounds):
    assert [node.op for node in optimize(range_model(dtype, *bounds)[0]).graph.nodes] == ["Range"]


def test_a_long_float_range_does_not_drift(device):
    model, _ = range_model(np.float32, 0, 1000, 0.1)
    expected = (np.arange(10_000) * float(np.float32(0.1))).astype(np.float32)
    assert_same(Session(model, device=device).run(None, {}), [expected], 1e-7)


def test_a_zero_step_is_an_error(device):
    with pytest.raises(OnnxOptError, match="Range 'y' has a step of zero"):
        optimize(range_model(np.int64, 0, 5, 0)[0])
    model, feed = range_model(np.int64, 0, 5, 0, fed=["delta"])
    with pytest.raises(OnnxOptError, match="step is zero"):
        Session(model, device=device).run(None, feed)


def test_a_zero_step_in_a_branch_is_only_a_warning():
    model = """g (bool c) => (int64[L] y) <int64 zero = {0}, int64 two = {2}> { y = If(c) <
        then_branch = a () => (int64[L] bad) { bad = Range(zero, two, zero) },
        else_branch = b () => (int64[L] good) { good = Range(zero, two, two) }> }"""
    with pytest.warns(UserWarning, match="step of zero"):
        check("fold-range", model, feeds=[{"c": np.array(False)}])


@pytest.mark.parametrize(
    ("bounds", "length"), [("zero, n, one", "N"), ("n, zero, back", "N"), ("n, n, one", "0"), ("n, twice, one", "N")]
)
def test_the_length_is_symbolic(bounds, length):
    text = f"""g (float[N] x) => (int64[L] y) <int64 zero = {{0}}, int64 one = {{1}}, int64 back = {{-1}}>
        {{ shape = Shape(x)  n = Gather(shape, zero)  twice = Add(n, n)  r = Range({bounds})  y = Neg(r) }}"""
    graph = load(onnx.parser.parse_model(HEADER + text)).graph
    infer_graph(graph)
    assert [str(dim) for dim in graph.nodes[-2].outputs[0].shape] == [length]
