"""Wrong models that look right at first, and right ones that look wrong."""

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from models import BUILDERS
from onnx_opt import MismatchError, NotVerifiedError, load, optimize, verify
from onnx_opt.rewriter import Constant, Node, Variable
from onnx_opt.rewriter.io import spill
from onnx_opt.verification import engines
from onnx_opt.verification.difference import difference
from tests.judge import run_onnxruntime
from tests.small_models import parse, weighted

ENGINES = pytest.mark.parametrize("engine", ["onnxruntime", "builtin"])


def build(text, **weights):
    model = parse(text, opset=18)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), k) for k, v in weights.items())
    return model


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


@pytest.mark.parametrize("precision", [None, "fp16"])
@pytest.mark.parametrize(("rows", "layout"), [(50, "0, 1, 2"), (50, "0, 2, 1"), (1, "0, 1, 2")])
def test_wrong_scores_show_beside_boxes(rows, layout, precision):
    def detector(gain):
        body = f"p = Sigmoid(x) t = Mul(p, gains) y = Transpose<perm = [{layout}]>(t)"
        return build(f"g (float[1,{rows},5] x) => (float[1,?,?] y) {{ {body} }}", gains=np.float32([640] * 4 + [gain]))

    assert verify(detector(1), optimize(detector(1), precision=precision))
    with pytest.raises(MismatchError):
        verify(detector(1), optimize(detector(0.95), precision=precision))


def test_wrong_scores_show_beside_several_masks():
    scores, masks = normal(4, 4), np.triu(np.full((4, 4), -1e9, np.float32), 1) + np.float32([0, 0, 0, -1e9])
    assert difference(masks - scores, masks + scores).exceeds(0.1)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.integers(-2, 5), min_size=2, max_size=6), st.booleans(), st.data())
def test_each_column_has_its_own_scale(exponents, transposed, data):
    scales = np.float32(10) ** np.float32(exponents)
    want = normal(40, len(scales)) * scales
    rounded = want + normal(len(scales), 40).T * scales * 1e-6
    wrong = want.copy()
    wrong[:, data.draw(st.integers(0, len(scales) - 1))] *= 1.01
    turn = np.transpose if transposed else np.asarray
    assert not difference(turn(rounded), turn(want)).exceeds(1e-4)
    assert difference(turn(wrong), turn(want)).exceeds(1e-4)


def test_a_channel_that_is_nearly_dead_has_no_scale_of_its_own():
    want = normal(40, 3)
    want[:, 0] = 0
    want[3, 0] = 1e-5
    assert not difference(want + np.float32(1e-6), want).exceeds(1e-4)


def test_the_logits_behind_a_saturated_sigmoid_are_compared():
    def heat_map(shift):
        return build("g (float[9] x) => (float[9] y) { t = Tanh(x) l = Sub(t, k) y = Sigmoid(l) }", k=np.float32(shift))

    assert verify(heat_map(20), heat_map(20.000002))
    with pytest.raises(MismatchError, match="before its Sigmoid"):
        verify(heat_map(20), heat_map(21))


@ENGINES
@pytest.mark.parametrize("inside_branch", [False, True])
def test_float16_is_really_computed(engine, inside_branch):
    def product(kind, dtype):
        body = "p = Abs(h) a = MatMul(p, up) b = MatMul(a, up) c = MatMul(b, down)"
        if inside_branch:
            branch = f"() => ({kind}[4,8] c) {{ {body} }}"
            body = f"d = If(yes) <then_branch = t {branch}, else_branch = e {branch}>"
        to = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        text = f"h = Cast<to = {to}>(x) {body} y = Cast<to = 1>({'d' if inside_branch else 'c'})"
        weights = {"up": np.full((8, 8), 200, dtype), "down": np.full((8, 8), 0.001, dtype), "yes": True}
        return build(f"g (float[4,8] x) => (float[4,8] y) {{ {text} }}", **weights)

    with pytest.raises(MismatchError, match="has inf"):
        verify(product("float", np.float32), product("float16", np.float16), engine=engine)


def test_a_special_token_shows_the_overflow_of_t5():
    model = BUILDERS["t5"]().model
    assert verify(model, optimize(model, precision="fp16"))
    rounded = load(model)
    stream = [node for node in rounded.graph.nodes if node.op == "Add" and node.inputs[1].producer][-1]
    half, back = (Variable(name) for name in ("half", "back"))
    rounded.graph.nodes += [
        Node("Cast", attrs={"to": 10}, inputs=stream.inputs[:1], outputs=[half]),
        Node("Cast", attrs={"to": 1}, inputs=[half], outputs=[back]),
    ]
    stream.set_input(0, back)
    with pytest.raises(MismatchError, match="nan"):
        verify(model, rounded)


def test_an_index_that_was_narrowed_is_neither_noise_nor_a_tie():
    def look_up(cast):
        return build(
            f"""g (float[64] x) => (float[64] y) <float rate = {{4000}}> {{ a = Abs(x) t = Mul(a, rate)
                h = Cast<to = {cast}>(t) w = Cast<to = 1>(h) r = Round(w) i = Cast<to = 7>(r)
                y = Gather(table, i) }}""",
            table=np.arange(4001, dtype=np.float32) % 16,
        )

    with pytest.raises(MismatchError):
        verify(look_up(1), look_up(10))


@pytest.mark.parametrize(("shape", "axis", "last"), [("B,T,4", 1, 127), ("B,T,4", 1, 1500), ("time,4", 0, 127)])
def test_long_sequences_are_tried(shape, axis, last):
    def encoder(last):
        return build(
            f"""g (float[{shape}] x) => (float[{shape}] y) <int64 zero = {{0}}, int64 one = {{1}}> {{
                shape = Shape(x)  length = Gather(shape, axis)  positions = Range(zero, length, one)
                bounded = Min(positions, last)  rows = Gather(table, bounded)  y = Add(x, rows) }}""",
            table=normal(2048, 4),
            last=np.int64(last),
            axis=np.int64(axis),
        )

    with pytest.raises(MismatchError):
        verify(encoder(4000), encoder(last))


def test_large_values_are_tried():
    def clipped(high):
        return build('g (float[N,4] x) => (float[N,4] y) { y = Clip(x, "", high) }', high=np.float32(high))

    with pytest.raises(MismatchError):
        verify(clipped(6), clipped(7))


def test_an_output_that_was_always_empty_or_constant_is_named():
    model = build("""g (float[20] x) => (float[K] y, bool[20] keep) <float threshold = {1e4}> {
        keep = Greater(x, threshold)  y = Compress(x, keep) }""")
    assert verify(model, model).uncovered == ["output 'y' was always empty", "output 'keep' was always False"]
    with pytest.warns(UserWarning, match="verified, but output 'y' was always empty"):
        optimize(model, verify=True)


@ENGINES
def test_branches_are_reached_or_named(engine):
    def limiter(op, limit):
        return build(f"""g (float[8] x) => (float[8] y) <float limit = {{{limit}}}> {{
            peak = ReduceMax<keepdims = 0>(x)  loud = Greater(peak, limit)
            y = If(loud) <then_branch = scale () => (float[8] a) {{ a = {op}(x, peak) }},
                          else_branch = leave () => (float[8] b) {{ b = Identity(x) }}> }}""")

    with pytest.raises(MismatchError):
        verify(limiter("Div", 100), limiter("Mul", 100), engine=engine)
    assert not verify(limiter("Div", 100), limiter("Div", 100), engine=engine).uncovered
    result = verify(limiter("Div", 1e4), limiter("Mul", 1e4), engine=engine)
    assert result.uncovered == ["the then branch of If 'y' never ran"]


def test_a_dimension_that_took_one_size_is_named():
    model = build("g (float[N,4] x) => (float[4] y) <int64[1] s = {4}> { y = Reshape(x, s) }")
    assert verify(model, model).uncovered == ["dimension 'N' was only ever 1"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("r = Reshape(x, fixed) y = Relu(r)", "fails at another size of the freed dimension 'N'"),
        ("r = Reshape(x, flat) y = Relu(r)", r"is float32\[1, 8\] instead of float32\[2, 4\]"),
        ("r = Slice(x, zero, one) y = Relu(r)", "at another size"),
        ("r = ReduceMax(x, zero) m = Max(x, r) y = Relu(m)", "at another size"),
    ],
)
def test_a_freed_batch_is_tried_at_other_sizes(body, message):
    def model(batch, body):
        sizes = "<int64[2] fixed = {1,4}, int64[2] flat = {1,-1}, int64[1] zero = {0}, int64[1] one = {1}>"
        return build(f"g (float[{batch},4] x) => (float[?,?] y) {sizes} {{ {body} }}")

    assert verify(model(1, body), model("N", "y = Relu(x)"))
    with pytest.raises(MismatchError, match=message):
        verify(model(1, body), model("N", body))


def detector(op, constant, *, most=10, reverse=False):
    return build(
        f"""g (float[1,3,4] boxes, float[1,1,3] votes) => (float[K,4] y, float[K] z)
            <int64[1] most = {{{most}}}, float[1] overlap = {{0.5}}, int64 box = {{2}}, int64[1] first = {{0}},
             int64[1] all = {{-1}}, int64[1] start = {{{-1 if reverse else 0}}},
             int64[1] end = {{{-9 if reverse else 9}}}, int64[1] step = {{{-1 if reverse else 1}}}> {{
            scores = {op}(votes, constant)  selected = NonMaxSuppression(boxes, scores, most, overlap)
            column = Gather<axis = 1>(selected, box)  indices = Slice(column, start, end, first, step)
            rows = Squeeze(boxes, first)  y = Gather(rows, indices)
            flat = Reshape(scores, all)  z = Gather(flat, {"column" if reverse == "boxes" else "indices"}) }}""",
        constant=np.float32(constant),
    )


def test_the_same_detections_may_come_in_another_order():
    boxes = np.float32([[[0, 0, 9, 9], [20, 20, 29, 29], [40, 40, 49, 49]]])
    feeds = [{"boxes": boxes, "votes": np.float32([[[0.9, 0.90000004, 0.3]]])}]
    original = detector("Div", 3)
    assert verify(original, detector("Mul", 1 / 3), feeds=feeds).accepted == ["a near tie is decided the other way"]
    result = verify(original, detector("Div", 3, reverse=True), feeds=feeds)
    assert result.accepted == ["detections come in another order"]
    for wrong in detector("Mul", 1 / 3, most=2), detector("Div", 3, reverse="boxes"):
        with pytest.raises(MismatchError):
            verify(original, wrong, feeds=feeds)


@ENGINES
def test_a_near_tie_is_accepted_and_another_choice_is_not(engine):
    def classifier(op, constant, choice="ArgMax"):
        text = f"g (float[3] x) => (int64[1] y) {{ s = {op}(x, k) y = {choice}(s) }}"
        return build(text, k=np.float32(constant))

    feeds = [{"x": np.float32([0.9, 0.90000004, 0.3])}]
    original, candidate = classifier("Div", 3), classifier("Mul", 1 / 3)
    assert run_onnxruntime(original, feeds[0]) != run_onnxruntime(candidate, feeds[0])
    assert verify(original, candidate, feeds=feeds, engine=engine).accepted
    for wrong in classifier("Div", 3, "ArgMin"), classifier("Div", -3):
        with pytest.raises(MismatchError):
            verify(original, wrong, feeds=feeds, engine=engine)


@pytest.mark.parametrize("step", ["Equal(mean, one)", "GreaterOrEqual(mean, one)", "Cast<to = 7>(mean)"])
def test_values_that_lie_on_a_threshold_by_design_are_no_near_tie(step):
    def erosion(weight, area):
        kind = "int64" if "Cast" in step else "bool"
        body = f"total = Conv(x, w)  mean = Div(total, area)  y = {step}"
        weights = {"w": np.full((1, 1, 5, 5), weight, np.float32), "area": np.float32(area), "one": np.float32(1)}
        return build(f"g (float[1,1,9,9] x) => ({kind}[1,1,5,5] y) {{ {body} }}", **weights)

    with pytest.raises(MismatchError):
        verify(erosion(1, 25), erosion(1, 25.000002), feeds=[{"x": np.ones((1, 1, 9, 9), np.float32)}])


def test_the_noise_of_quantization_hides_no_fault():
    model, feeds = BUILDERS["unet"]()
    result = verify(model, optimize(model), feeds=feeds)
    assert max(error for feed in result.feeds for error in feed.errors.values()) < result.tolerance
    wrong = load(model)
    next(node for node in wrong.graph.nodes if node.op == "Sigmoid").op = "HardSigmoid"
    with pytest.raises(MismatchError):
        verify(model, wrong, feeds=feeds)


def test_avoiding_an_overflow_is_no_fault_but_hiding_a_nan_is():
    softplus = build("""g (float[N,4] x) => (float[N,4] y) <float gain = {200}, float one = {1}> {
        large = Mul(x, gain)  power = Exp(large)  total = Add(power, one)  y = Log(total) }""")
    assert "overflows" in verify(softplus, optimize(softplus)).accepted[0]
    root, guarded = (
        build(f"g (float[N,4] x) => (float[N,4] y) {{ t = {op}(x) y = Sqrt(t) }}") for op in ("Neg", "Abs")
    )
    with pytest.raises(MismatchError):
        verify(root, guarded)


@pytest.mark.parametrize("body", ["y = Acosh(a)", "t = Acosh(a) u = Asin(b) s = Add(t, u) y = ReduceSum(s)"])
def test_a_model_that_needs_other_inputs_gets_them(body):
    model = build(f"g (float[N,4] a, float[N,4] b) => (float[?,?] y) {{ {body} }}")
    assert sum(feed.informative for feed in verify(model, model).feeds) >= 1


def test_one_model_is_open_at_a_time(monkeypatch):
    held, most = set(), []

    class Counted(engines.Builtin):
        def __init__(self, model):
            super().__init__(model)
            held.add(self)
            most.append(len(held))

        def close(self):
            held.remove(self)
            return super().close()

    monkeypatch.setitem(engines._BACKENDS, "builtin", Counted)
    with pytest.raises(MismatchError):
        verify(weighted(1.5), weighted(2.5), engine="builtin")
    assert len(most) > 3 and max(most) == 1 and not held


def test_weights_wait_in_files(monkeypatch):
    monkeypatch.setattr("onnx_opt.rewriter.io.spill._WORTH_PAGING_OUT", 0)
    result = optimize(weighted(3, side=256), verify=True)
    (weight,) = (x for x in result.graph.nodes[0].inputs if isinstance(x, Constant))
    assert (weight.values == 3).all() and spill._mapping(weight.values) is not None


def test_a_version_whose_attention_is_wrong_is_no_judge(monkeypatch):
    model = parse("g (float[1,2,3,4] x) => (float[1,2,3,4] y) { y = Attention(x, x, x) }", opset=23)
    monkeypatch.setattr(onnxruntime, "__version__", "1.23.0")
    assert verify(model, model).engine == "builtin"
    with pytest.raises(NotVerifiedError, match="upgrade onnxruntime"):
        verify(model, model, engine="onnxruntime")
