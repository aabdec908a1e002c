"""The proof, where it holds and where it must not, and the graph that it allows."""

import functools
import os

import numpy as np
import onnx
import onnx.parser
import pytest

from models.exports import EXPORTS
from onnx_opt import Generator, Session, load
from onnx_opt.generation.decoding import Sampling
from onnx_opt.passes.generate.branches import branch_of, cross_cache_part
from onnx_opt.passes.generate.expressions import UnprovenError
from onnx_opt.passes.generate.step import NEXT, make_step
from onnx_opt.passes.opset import ConvertOpset
from onnx_opt.rewriter import Constant, PassManager
from tests.generating import Judge
from tests.judge import assert_same, onnxruntime_session
from tests.runtime.cuda.plans import launch_names

# One layer of one head. P, L and T are the past, the new and the total length; q and j count queries and keys.
DECODER = """
<ir_version: 11, opset_import: ["": 23]>
g (int64[b,n] input_ids, int64[b,t] attention_mask, float[b,1,p,16] past_key, float[b,1,p,16] past_value)
=> (float[?,?,32] logits, float[b,1,?,16] present_key, float[b,1,?,16] present_value)
<int64 zero = {{0}}, int64 one = {{1}}, int64 two = {{2}}, int64 three = {{3}}, int64[1] first = {{0}},
 int64[1] second = {{1}}, int64[1] last = {{-1}}, int64[1] end = {{9223372036854775807}},
 float open = {{0}}, float weak = {{-2}}, float shut = {{-3e38}}> {{
    cached = Shape(past_key)  P = Gather(cached, two)  given = Shape(input_ids)  L = Gather(given, one)  T = Add(P, L)
    Lv = Unsqueeze(L, first)  Pv = Unsqueeze(P, first)  Tv = Unsqueeze(T, first)  LT = Concat<axis = 0>(Lv, Tv)
    j = Range(zero, T, one)  row = Range(P, T, one)  q = Unsqueeze(row, second)  d = Sub(q, j)
    causal = LessOrEqual(j, q)  embedded = Gather(table, input_ids)
    {x}
    h = Unsqueeze(x, second)  v = Tanh(h)  present_key = Concat<axis = 2>(past_key, h)
    {values}
    {seen}
    {bias}
    keys = Transpose<perm = [0, 1, 3, 2]>(present_key)  scores = MatMul(h, keys)  masked = Add(scores, bias)
    weights = Softmax(masked)  mixed = MatMul(weights, present_value)  y = Squeeze(mixed, second)
    {head}
}}"""
PARTS = {
    "x": "x = Identity(embedded)",
    "values": "present_value = Concat<axis = 2>(past_value, v)",
    "seen": "seen = Identity(causal)",
    "bias": "bias = Where(seen, open, shut)",
    "head": "logits = MatMul(y, head)",
}
# The part that differs, its text, and then the window and whether a mask remains.
PROVEN = {
    "plain": ("x", PARTS["x"], None, False),
    "triangle": ("bias", "all = Expand(shut, LT)  k = Add(P, one)  bias = Trilu(all, k)", None, False),
    "triangle and positions": (
        "bias",
        "all = Expand(shut, LT)  upper = Trilu(all, one)  later = Not(causal)  f = Cast<to = 1>(later)  "
        "bias = Mul(upper, f)",
        None,
        False,
    ),
    "past beside a square": (
        "bias",
        "LL = Concat<axis = 0>(Lv, Lv)  LP = Concat<axis = 0>(Lv, Pv)  all = Expand(shut, LL)  "
        "square = Trilu(all, one)  old = Expand(open, LP)  bias = Concat<axis = 1>(old, square)",
        None,
        False,
    ),
    "assigned row by row": (
        "bias",
        "whole = Where(causal, open, shut)  blank = Expand(open, LT)  i = Range(zero, L, one)  "
        "at = Unsqueeze(i, second)  bias = ScatterND(blank, at, whole)",
        None,
        False,
    ),
    "window": ("seen", "near = Less(d, three)  seen = And(causal, near)", 2, False),
    "blocks": (
        "seen",
        "a = Div(q, three)  c = Div(j, three)  same = Equal(a, c)  seen = And(causal, same)",
        None,
        True,
    ),
    "window and first key": (
        "seen",
        "near = Less(d, three)  sink = Equal(j, zero)  any = Or(near, sink)  seen = And(causal, any)",
        None,
        True,
    ),
    "slope": ("bias", "f = Cast<to = 1>(d)  slope = Neg(f)  bias = Where(causal, slope, shut)", None, True),
    "positions from the mask": (
        "x",
        "sums = CumSum(attention_mask, one)  at = Slice(sums, Pv, end, second)  e = Gather(table, at)  "
        "x = Add(embedded, e)",
        None,
        False,
    ),
    "one scale for all rows": (
        "x",
        "codes, scale, offset = DynamicQuantizeLinear(embedded)  x = DequantizeLinear(codes, scale, offset)",
        None,
        False,
    ),
    "last logits only": ("head", "z = Slice(y, last, end, second)  logits = MatMul(z, head)", None, False),
}
# The part that differs, its text, and the reason that is given.
UNPROVEN = {
    "prompt seen both ways": ("seen", "seen = Less(j, T)", "may see later ones"),
    "one token ahead": ("seen", "ahead = Add(q, one)  seen = LessOrEqual(j, ahead)", "may see later ones"),
    "weak mask": ("bias", "bias = Where(causal, open, weak)", "may see later ones"),
    "window from the end": (
        "seen",
        "start = Sub(T, three)  late = GreaterOrEqual(j, start)  own = Equal(j, q)  any = Or(late, own)  "
        "seen = And(causal, any)",
        "cut into runs",
    ),
    "scaled by the length": ("x", "f = Cast<to = 1>(T)  s = Sin(f)  x = Mul(embedded, s)", "cut into runs"),
    "old values decay": ("values", "old = Tanh(past_value)  present_value = Concat<axis = 2>(old, v)", "not extended"),
    "new rows first": ("values", "present_value = Concat<axis = 2>(v, past_value)", "not extended"),
    "cache read twice": (
        "head",
        "sum = ReduceSum<keepdims = 0>(past_key)  z = Mul(y, sum)  w = Add(z, y)  logits = MatMul(w, head)",
        "for something other than attention",
    ),
}
PROMPTS = [[5, 8, 17, 2, 3, 30, 11], [7], [12, 11]]


def decoder(part, text):
    model = onnx.parser.parse_model(DECODER.format(**PARTS | {part: text}))
    rng = np.random.default_rng(0)
    for name, shape in (("table", (32, 16)), ("head", (16, 32))):
        model.graph.initializer.append(onnx.numpy_helper.from_array(rng.standard_normal(shape, np.float32) / 3, name))
    return model


def assert_generates(model, folder):
    onnx.save(model, folder / "model.onnx")
    completions = Generator(folder).generate(PROMPTS, max_new_tokens=6, logprobs=True)
    for prompt, completion in zip(PROMPTS, completions, strict=True):
        Judge(folder).assert_greedy(prompt, completion)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", PROVEN)
def test_masks_and_positions_that_follow_from_a_tokens_place(name, tmp_path):
    *change, window, has_mask = PROVEN[name]
    (node,) = (node for node in make_step(load(decoder(*change)), "cpu").model.graph.nodes if node.op == "Attention")
    assert (node.attrs.get("left_window_size"), bool(node.input(3))) == (window, has_mask)
    assert_generates(decoder(*change), tmp_path)


@pytest.mark.parametrize("name", UNPROVEN)
def test_any_other_decoder_is_right_and_said_to_be_slow(name, tmp_path):
    *change, reason = UNPROVEN[name]
    with pytest.warns(UserWarning, match=f"will be slow, because .*{reason}"):
        assert_generates(decoder(*change), tmp_path)


def test_a_recurrent_state_starts_at_zero():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 18]>
        g (int64[b,n] input_ids, float[b,1,4] past_counts) => (float[b,1,4] logits, float[b,1,4] present_counts)
        <int64[1] axis = {1}, int64 depth = {4}, float[2] values = {0, 1}> {
            marks = OneHot(input_ids, depth, values)  new = ReduceSum(marks, axis)
            present_counts = Add(past_counts, new)  logits = Neg(present_counts)
        }""")
    with pytest.warns(UserWarning, match="will be slow"):
        completions = Generator(model).generate([[0, 0, 1], [3]], max_new_tokens=5)
    assert [each.tokens for each in completions] == [[2, 3, 1, 2, 3], [0, 1, 2, 0, 1]]


def random_condition(rng):
    """Text that computes `seen` from comparisons of positions and sizes. A token always sees itself."""
    lines = ["i = Sub(q, P)", "own = Equal(j, q)"]
    for name in "ab":
        x, y = rng.choice(["q", "j", "d", "q", "j", "d", "i", "P", "L", "T"], 2)
        offset = rng.choice(["one", "two", "three"])
        lines.append(f"{name}_term = {rng.choice(['Add', 'Sub', 'Div', 'Mod', 'Min', 'Max'])}({x}, {offset})")
        other = y if rng.random() < 0.6 else rng.choice(["zero", "one", "three"])
        lines.append(f"{name} = {rng.choice(['Less', 'Greater', 'Equal', 'LessOrEqual'])}({name}_term, {other})")
    lines.append(f"both = {rng.choice(['And', 'Or', 'Xor'])}(a, b)")
    lines.append("earlier = And(both, causal)" if rng.random() < 0.8 else "earlier = Identity(both)")
    return "  ".join([*lines, "seen = Or(earlier, own)"])


@pytest.mark.filterwarnings("ignore:generation will be slow")
@pytest.mark.parametrize("seed", range(int(os.environ.get("FUZZ_ROUNDS", 1000)) // 80))
def test_random_masks_give_the_same_text_proven_or_not(seed, tmp_path):
    assert_generates(decoder("seen", random_condition(np.random.default_rng(seed))), tmp_path)


def test_grouped_attention_with_other_lengths_is_not_proven():
    model = load(EXPORTS["genai-llama"]()["model"])
    next(node for node in model.graph.nodes if node.op == "Sub").inputs[1].values = np.array(2)
    with pytest.raises(UnprovenError, match="lengths are not those of its cache"):
        make_step(model, "cpu")


@functools.cache
def step_of(name):
    return make_step(load(EXPORTS[name]()["model"]), "cuda").model


def feed_for(session, length, sampling):
    sizes = {"batch": 2, "length": length, "capacity": 16, "history": 4}
    rng = np.random.default_rng(0)
    feed = sampling.feed() | {"lengths": np.array([9, 2]), "counts": np.array([length, 1]), "slots": np.array([1, 1])}
    for each in session.get_inputs():
        if each.name not in feed:
            values = rng.random([sizes.get(size, size) for size in each.shape])
            kind = each.type.removeprefix("tensor(")[:-1].replace("double", "float64")
            feed[each.name] = (values * 99 if kind == "int64" else values).astype(
                "float32" if kind == "float" else kind
            )
    return feed


@pytest.mark.parametrize("name", ["pytorch-llama", "optimum-gpt2"])
def test_a_step_is_standard_onnx_that_keeps_its_shapes(name):
    source = load(EXPORTS[name]()["model"])
    PassManager([ConvertOpset(24)]).run(source)
    proto = make_step(source, "cuda").model.to_proto()
    onnx.checker.check_model(proto, full_check=True)
    judge, session = onnxruntime_session(proto), Session(proto)
    for length, sampling in ((5, Sampling()), (1, Sampling(0.8, 20, 0.9))):
        feed = feed_for(session, length, sampling)
        results = judge.run(None, feed)
        assert_same(session.run(None, feed), results)
    assert [x.shape for x in results] == [feed[each.name.removeprefix(NEXT)].shape for each in judge.get_outputs()]


@pytest.mark.parametrize("name", ["pytorch-llama", "genai-llama"])
def test_only_one_position_of_a_prompt_reaches_the_head(name):
    graph = step_of(name).graph
    shapes = {tensor.shape for node in graph.nodes for tensor in node.outputs if tensor.shape[-1:] == (260,)}
    assert {len(shape) for shape in shapes} == {2}


@pytest.mark.parametrize("name", ["pytorch-llama", "genai-window"])
@pytest.mark.parametrize("sampling", [Sampling(), Sampling(0.8, 20, 0.9)], ids=["greedy", "sampling"])
def test_a_step_is_one_stage_on_the_gpu(name, sampling, monkeypatch):
    from tests.runtime.cuda.emulator import Planner

    monkeypatch.setattr("onnx_opt.runtime.cuda.execution.engine.open_device", lambda index: Planner())
    session = Session(step_of(name), device="cuda", precision="fp16", keep_io_types=False)
    session.run(None, feed_for(session, 1, sampling))
    assert launch_names(session).count("attention") == 2


def test_the_parts_of_a_merged_decoder_share_its_weights_and_use_each_once():
    merged = load(EXPORTS["optimum-t5"]()["decoder_model_merged"])

    def weights(model):
        constants = {x for node in model.graph.walk() for x in node.inputs if isinstance(x, Constant)}
        return {x.values.ctypes.data for x in constants if x.values.ndim == 2}

    later = weights(branch_of(merged, with_cache=True))
    cross = weights(cross_cache_part(branch_of(merged, with_cache=False)))
    assert later | cross == weights(merged)
    assert len(cross) == 4
    assert not later & cross
