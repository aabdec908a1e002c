"""Every feed has a batch entry that is all padding."""

import random

import numpy as np
import pytest

from onnx_opt import load
from onnx_opt.passes.prepare.preparation import prepare
from onnx_opt.testing import check
from tests.expressions import SIZES, Builder, counts, only, ops, optimized

LOWEST = float(np.finfo(np.float32).min)
HEADS, SIZE = 4, 2


def split(x, heads=HEADS):
    return x.reshape(0, 0, heads, SIZE).transpose(0, 2, 1, 3)


def merge(y):
    return y.transpose(0, 2, 1, 3).reshape(0, 0, HEADS * SIZE)


def operands(m, length="S"):
    return [split(m.input(name, "B", length, HEADS * SIZE)) for name in "qkv"]


def guarded(m, weights):
    return m.Where(m.IsNaN(weights), 0.0, weights)


def positions(m, start, end):
    return m.Range(m.Squeeze(start), m.Squeeze(end), 1)


def causal(m, queries, keys):
    return m.LessOrEqual(
        positions(m, [0], keys).unsqueeze(0), (positions(m, [0], queries) + (keys - queries)).unsqueeze(1)
    )


def padding(m, length="S"):
    return m.input("mask", "B", length, dtype=np.int64).unsqueeze(1, 2)


def repeated(m, x, heads):
    return m.Expand(x.unsqueeze(2), [1, 1, HEADS // heads, 1, 1]).reshape(0, HEADS, -1, SIZE)


def attend(m, mask=lambda scores, q: scores, length="S"):
    q, k, v = operands(m, length)
    return merge(guarded(m, m.Softmax(mask(q @ k.transpose(0, 1, 3, 2) * 0.7, q))) @ v)


def for_runtime(m, y):
    model = load(m.model(y, feed=m.feed(SIZES[0])))
    prepare(model, "cuda")
    return only(model, "Attention")


@pytest.mark.parametrize(
    "scores",
    [
        lambda m, q, k: q @ k.transpose(0, 1, 3, 2) / 2.0,
        lambda m, q, k: (q * 0.5) @ k.transpose(0, 1, 3, 2),
        lambda m, q, k: (q * 2.0) @ (k.transpose(0, 1, 3, 2) * 0.25),
        lambda m, q, k: m.Einsum(q, k, equation="bhid,bhjd->bhij") * 0.5,
        lambda m, q, k: m.Einsum(k * 0.5, q.transpose(0, 2, 1, 3), equation="...hjd,...ihd->...hij"),
    ],
)
def test_scale_split_and_merge_are_absorbed(scores):
    m = Builder()
    q, k, v = operands(m)
    model = optimized(m, merge(m.Softmax(scores(m, q, k)) @ v))
    assert ops(model) == ["Attention"]
    assert only(model, "Attention").attrs == {"scale": 0.5, "q_num_heads": HEADS, "kv_num_heads": HEADS}


def test_heads_that_are_folded_into_the_batch():
    m = Builder()
    q, k, v = (x.reshape(-1, 3, SIZE) for x in operands(m, 3))
    scores = (q @ k.transpose(0, 2, 1)).reshape(-1, HEADS, 3, 3) + m.input("bias", "B", 1, 3, 3)
    model = optimized(m, merge((m.Softmax(scores.reshape(-1, 3, 3)) @ v).reshape(-1, HEADS, 3, SIZE)))
    assert only(model, "Attention").attrs["q_num_heads"] == HEADS


def test_operands_that_are_cut_from_one_product():
    m = Builder()
    stacked = m.input("x", "B", "S", 3 * HEADS * SIZE).reshape(0, 0, 3, HEADS, SIZE).transpose(2, 0, 3, 1, 4)
    q, k, v = (m.Gather(stacked, index) for index in range(3))
    assert ops(optimized(m, merge(m.Softmax(q @ k.transpose(0, 1, 3, 2)) @ v))) == ["Split", "Attention"]


@pytest.mark.parametrize("leading", [(), ("B",), ("B", 2), ("B", 2, 3)])
def test_any_number_of_leading_axes(leading):
    m = Builder()
    q, k, v = m.input("q", *leading, "S", 4), m.input("k", *leading, 4, "T"), m.input("v", *leading, "T", 6)
    assert counts(optimized(m, m.Softmax(q @ k + m.input("bias", "T")) @ v))["Attention"] == 1


def test_operands_that_broadcast_over_the_batch():
    m = Builder()
    q, k, v = m.input("q", 1, 2, "S", 4), m.input("k", "B", 1, 4, "T"), m.input("v", "B", 1, "T", 6)
    sizes = [*SIZES, SIZES[0] | {"B": 1, "N": 3}]
    model = optimized(m, m.Softmax(q @ k + m.input("bias", "N", 1, 1, "T")) @ v, sizes=sizes)
    assert counts(model)["Attention"] == 1


@pytest.mark.parametrize("dtype", [np.float32, bool])
@pytest.mark.parametrize("axes", [(1, 2, 1), (2, 1), ("B", 1, 1), ("B", 1, HEADS), (1, 2, HEADS), ("B", 2, 1)])
def test_a_mask_for_each_window(axes, dtype):
    m = Builder()
    q, k, v = (split(m.input(name, "B", 6, HEADS * SIZE).reshape(-1, 3, HEADS * SIZE)) for name in "qkv")
    scores = (q @ k.transpose(0, 1, 3, 2) + m.weight(HEADS, 3, 3)).reshape(-1, 2, HEADS, 3, 3)
    mask = m.input("mask", *axes, 3, 3, dtype=dtype)
    scores = m.Where(mask, scores, LOWEST) if dtype is bool else scores + mask
    model = optimized(m, merge(m.Softmax(scores.reshape(-1, HEADS, 3, 3)) @ v))
    assert only(model, "Attention").attrs["q_num_heads"] == HEADS


@pytest.mark.parametrize("seed", range(40))
def test_random_broadcasts_over_several_batch_axes(seed):
    m, choose = Builder(seed=seed), random.Random(seed)
    leading = choose.choice([("B", 2, 2), (2, "B", 3), ("B", "T", 2), ("B", 2, 3, 2), (2, 2, 2), ("B", 2, 1)])

    def some_axes():
        return [choose.choice([1, size]) for size in leading][choose.randrange(2) :]

    shared = choose.choice([leading, leading, some_axes()])
    scores = m.input("q", *leading, "S", 4) @ m.input("k", *shared, 4, "P")
    for index in range(choose.randrange(1, 3)):
        scores += m.input(f"m{index}", *some_axes(), choose.choice([1, "S"]), "P")
    model = optimized(m, m.Softmax(scores) @ m.input("v", *shared, "P", 4), passes=["fuse-attention"])
    assert counts(model)["Attention"] == 1 or shared is not leading


@pytest.mark.parametrize("heads", [1, 2])
def test_grouped_heads_and_cache(heads):
    m = Builder()
    q = split(m.input("q", "B", "S", HEADS * SIZE))
    k, v = (
        m.Concat(
            m.input(f"past_{name}", "B", heads, "P", SIZE), split(m.input(name, "B", "S", heads * SIZE), heads), axis=2
        )
        for name in "kv"
    )
    scores = m.Where(causal(m, q.size(2), k.size(2)), q @ repeated(m, k, heads).transpose(0, 1, 3, 2), -np.inf)
    sizes = [*SIZES, SIZES[0] | {"S": 1}, SIZES[0] | {"P": 0}]
    model = optimized(m, merge(m.Softmax(scores) @ repeated(m, v, heads)), k, v, sizes=sizes)
    assert ops(model) == ["Attention"]
    assert only(model, "Attention").attrs == {"scale": 1, "is_causal": 1, "q_num_heads": HEADS, "kv_num_heads": heads}


def test_a_cache_that_the_mask_reads_stays_outside():
    m = Builder()
    q, k, v = operands(m)
    k, v = (m.Concat(m.input(name, "B", HEADS, "P", SIZE), new, axis=2) for name, new in (("a", k), ("b", v)))
    bias = m.ReduceSum(k, [3]).transpose(0, 1, 3, 2)
    model = optimized(m, m.Softmax(q @ k.transpose(0, 1, 3, 2) + bias) @ v, k, v)
    assert len(only(model, "Attention").outputs) == 1


MASKS = {
    "boolean": lambda m, s, q: s + m.Where(padding(m).cast(bool), 0.0, -np.inf),
    "lowest": lambda m, s, q: s + m.Where(padding(m).cast(bool), 0.0, LOWEST),
    "product": lambda m, s, q: (1.0 - padding(m).cast(np.float32)) * LOWEST + s,
    "subtracted": lambda m, s, q: s - (1.0 - padding(m).cast(np.float32)) * 30.0,
    "filled": lambda m, s, q: m.Where(m.Equal(padding(m), 0), LOWEST, s),
    "filled with -1e9": lambda m, s, q: m.Where(m.Equal(padding(m), 0), -1e9, s * 100.0),
    "scaled after": lambda m, s, q: (s + m.input("bias", HEADS, "S", "S")) * 0.5,
    "capped": lambda m, s, q: m.Tanh(s / 1.5) * 1.5 + m.input("bias", "S", "S"),
    "clamped": lambda m, s, q: m.Max(s + m.Where(padding(m).cast(bool), 0.0, -np.inf), LOWEST),
    "causal, boolean": lambda m, s, q: m.Where(
        m.And(causal(m, q.size(2), q.size(2)), padding(m).cast(bool)), s, -np.inf
    ),
    "causal, lowest": lambda m, s, q: m.Where(m.And(causal(m, q.size(2), q.size(2)), padding(m).cast(bool)), s, LOWEST),
    "causal, then padding": lambda m, s, q: (
        m.Where(causal(m, q.size(2), q.size(2)), s, LOWEST) + (1.0 - padding(m).cast(np.float32)) * LOWEST
    ),
    "strictly causal": lambda m, s, q: m.Where(m.Not(causal(m, q.size(2), q.size(2)).transpose(1, 0)), s, LOWEST),
}


@pytest.mark.parametrize("name", MASKS)
def test_masks_keep_their_meaning_on_rows_without_keys(name):
    m = Builder()
    node = only(optimized(m, attend(m, lambda scores, q: MASKS[name](m, scores, q))), "Attention")
    assert node.attrs.get("is_causal", 0) == (name == "causal, boolean")
    assert (node.inputs[3].dtype == bool) == name.endswith("boolean")


def test_a_mask_input_may_hold_the_lowest_float():
    m = Builder()
    y = attend(m, lambda scores, q: scores + m.input("bias", "B", 1, 1, "S"))
    feed = m.feed
    m.feed = lambda sizes: feed(sizes) | {"bias": np.full((sizes["B"], 1, 1, sizes["S"]), LOWEST, np.float32)}
    assert counts(optimized(m, y))["Attention"] == 1


TRIANGLE = np.tri(5, dtype=bool)


@pytest.mark.parametrize(
    ("length", "mask"),
    [
        ("S", lambda m, s, q: s + m.Where(causal(m, q.size(2), q.size(2)), 0.0, LOWEST)),
        ("S", lambda m, s, q: s + m.Trilu(m.Expand(-np.inf, m.Concat(q.size(2), q.size(2), axis=0)), 1)),
        ("S", lambda m, s, q: m.Where(m.Slice(TRIANGLE, [0, 0], m.Concat(q.size(2), q.size(2), axis=0)), s, -1e4)),
        (5, lambda m, s, q: s + np.where(TRIANGLE, 0, LOWEST)[None, None]),
        (5, lambda m, s, q: m.Where(~TRIANGLE, -np.inf, s)),
    ],
)
def test_causal_masks_become_the_attribute(length, mask):
    m = Builder()
    model = optimized(m, attend(m, lambda scores, q: mask(m, scores, q), length))
    assert ops(model) == ["Attention"]
    assert only(model, "Attention").attrs["is_causal"] == 1


@pytest.mark.parametrize("bias", [np.where(np.tri(5, k=1), 0, LOWEST), np.where(TRIANGLE, 0, -3.0), -9e9 * TRIANGLE])
def test_other_triangles_stay_masks(bias):
    m = Builder()
    assert "is_causal" not in only(optimized(m, attend(m, lambda scores, q: scores + bias, 5)), "Attention").attrs


def pick(m, table, rows, columns):
    shape = m.Shape(rows + columns)
    return m.GatherND(table, m.Concat(*(m.Expand(index, shape).unsqueeze(-1) for index in (rows, columns)), axis=-1))


@pytest.mark.parametrize(("before_first", "is_causal"), [(1, True), (2, False)])
def test_positions_that_are_gathered_and_tested_for_packed_sequences(before_first, is_causal):
    def mask(scores, q):
        index, rows = positions(m, [0], q.size(2)), positions(m, [0], q.size(0)).unsqueeze(1, 2, 3)
        ids = m.Expand(index, m.Concat(q.size(0), [1], axis=0))
        padded = m.Concat(ids.slice(0, 1) - before_first, ids, axis=1)
        steps = padded.slice(1, 99) - m.Slice(padded, [0], q.size(2), [1])
        sequence = m.CumSum(m.Not(m.Equal(steps, 1)).cast(np.int64), -1)
        query, key = index.unsqueeze(0, 1, 3), index.unsqueeze(0, 1, 2)
        earlier = m.LessOrEqual(pick(m, ids, rows, key), pick(m, ids, rows, query))
        together = m.Equal(pick(m, sequence, rows, key), pick(m, sequence, rows, query))
        return scores + m.Where(m.And(earlier, together), 0.0, LOWEST)

    m = Builder()
    q, k, v = (m.input(name, "B", 2, 5, 4) for name in "qkv")
    model = optimized(m, m.Softmax(mask(q @ k.transpose(0, 1, 3, 2), q)) @ v, passes=["fuse-attention"])
    assert ("is_causal" in only(model, "Attention").attrs) == is_causal


def test_attention_and_its_cache_inside_a_branch():
    text = """<ir_version: 11, opset_import: ["": 23]>
    g (float[B,2,S,4] x, float[B,2,P,4] a, float[B,2,P,4] b, bool c) => (float[?,?,?,?] y, float[?,?,?,?] z) {
        y, z = If(c) <
            then_branch = t () => (float[?,?,?,?] o, float[?,?,?,?] k) {
                k = Concat<axis=2>(a, x) v = Concat<axis=2>(b, x) kt = Transpose<perm=[0,1,3,2]>(k)
                s = MatMul(x, kt) p = Softmax(s) o = MatMul(p, v) },
            else_branch = e () => (float[?,?,?,?] n, float[?,?,?,?] r) { n = Neg(x) r = Relu(a) }> }"""
    rng = np.random.default_rng(0)
    feed = {
        name: rng.normal(size=(2, 2, length, 4)).astype(np.float32)
        for name, length in zip("xab", (3, 5, 5), strict=True)
    }
    model = check(None, text, feeds=[feed | {"c": np.array(c)} for c in (True, False)])
    assert [node.op for node in only(model, "If").attrs["then_branch"].nodes] == ["Attention"]


def test_a_mask_that_hides_nothing_is_dropped():
    m = Builder()
    y = attend(m, lambda s, q: m.Where(m.GreaterOrEqual(positions(m, [0], q.size(2)), 0), s, LOWEST))
    assert len(only(optimized(m, y), "Attention").inputs) == 3


def test_a_session_fuses_at_any_opset_and_keeps_the_mask_small():
    m = Builder(14)
    y = attend(m, lambda s, q: s + m.Where(m.Expand(padding(m).cast(bool), m.Shape(s)), 0.0, -np.inf))
    mask = for_runtime(m, y).inputs[3]
    assert mask.dtype == bool
    assert mask.shape[1:3] == (1, 1)
    assert not counts(optimized(m, y))["Attention"]


def test_an_existing_node_takes_over_the_head_split():
    m = Builder()
    assert ops(optimized(m, merge(m.Attention(*operands(m), is_causal=1)))) == ["Attention"]


def test_a_float32_softmax_in_a_float16_model():
    m = Builder(dtype=np.float16)
    q, k, v = operands(m)
    weights = m.Softmax((q @ k.transpose(0, 1, 3, 2)).cast(np.float32)).cast(np.float16)
    assert only(optimized(m, merge(weights @ v), tolerance=5e-3), "Attention").attrs["softmax_precision"] == 1


@pytest.mark.parametrize(
    "outputs",
    [
        lambda m, s, v: [m.Softmax(s, axis=2) @ v],
        lambda m, s, v: [(weights := m.Softmax(s)) @ v, weights],
        lambda m, s, v: [m.Softmax(s) @ v, s],
        lambda m, s, v: [m.Softmax(s * -1.0) @ v],
        lambda m, s, v: [m.Softmax(s * m.weight(HEADS, 1, 1)) @ v],
        lambda m, s, v: [m.Softmax(m.Where(m.Equal(padding(m), 0), -2.0, s)) @ v],
        lambda m, s, v: [m.Where(m.Equal(padding(m), 0), 0.0, m.Softmax(s)) @ v],
        lambda m, s, v: [m.Softmax(m.Tanh(s + m.input("bias", "S"))) @ v],
        lambda m, s, v: [m.Softmax(s.transpose(0, 1, 3, 2) + m.input("bias", 2, 1, 1, 1, "S")) @ v],
    ],
)
def test_near_misses_stay(outputs):
    m = Builder()
    q, k, v = operands(m)
    model = optimized(m, *outputs(m, q @ k.transpose(0, 1, 3, 2), v), passes=["fuse-attention"])
    assert not counts(model)["Attention"]


def scrambled(m, choose, name):
    """[B, 2, 4, 4] by a random chain of reshapes and transposes, few of which are a head split."""
    x = m.input(name, "B", *choose.choice([(4, 8), (2, 4, 4), (4, 2, 4)]))
    for _ in range(choose.randrange(3)):
        shape = choose.choice([(4, 2, 4), (4, 4, 2), (2, 4, 4), (2, 2, 2, 4), (8, 4)])
        x = x.reshape(0, *shape).transpose(0, *choose.sample(range(1, len(shape) + 1), len(shape)))
    if choose.random() < 0.3:
        x = m.Expand(x.reshape(0, 2, 4, 4).slice(1, 2, axis=1), [1, 2, 1, 1])
    return (x * choose.choice([1.0, 0.5, -1.0])).reshape(0, 2, 4, 4)


@pytest.mark.parametrize("seed", range(60))
def test_random_layouts_and_masks(seed):
    m, choose = Builder(seed=seed), random.Random(seed)
    q, k, v = (scrambled(m, choose, name) for name in "qkv")
    scores = q @ k
    for index in range(choose.randrange(3)):
        shape = choose.choice([(4,), (4, 4), (4, 1), (2, 1, 4), ("B", 1, 1, 4), ("B", 2, 4, 4)])
        keep = choose.choice(
            [m.input(f"m{index}", *shape, dtype=bool), np.tri(4, k=choose.randrange(-1, 2), dtype=bool)]
        )
        fill = choose.choice([-np.inf, LOWEST])
        scores = choose.choice(
            [m.Where(keep, scores, fill), m.Where(m.Not(keep), fill, scores), scores + m.Where(keep, 0.0, fill)]
        )
    assert counts(optimized(m, guarded(m, m.Softmax(scores)) @ v, passes=["fuse-attention"]))["Attention"] == 1
