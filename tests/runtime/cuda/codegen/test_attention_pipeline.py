"""Hopper's kernel for large attention, in each way to share the work out."""

import numpy as np
import pytest

from onnx_opt import Session
from onnx_opt.runtime.cuda.codegen import attention_pipeline
from onnx_opt.runtime.cuda.codegen.attention_pipeline import Teams
from onnx_opt.runtime.cuda.schedule import attention
from tests.judge import run_onnxruntime
from tests.runtime.cuda.codegen.test_kernels import assert_close
from tests.runtime.cuda.graphs import PRODUCTS, build
from tests.runtime.cuda.plans import launch_names

GRAPHS = PRODUCTS | {
    "grouped": "float[3,140,80] q, float[3,150,40] k | float[80] b |"
    "t = Attention<q_num_heads=2, kv_num_heads=1>(q, k, k) y = Add(t, b)",
    "causal": "float[1,3,400,16] q, float[1,1,400,16] k | | y = Attention<is_causal=1>(q, k, k)",
    "causal-rotary": "float[1,5,210,16] q, float[1,1,210,16] k, float[1,210,8] c, float[1,210,8] s |"
    "| r = RotaryEmbedding(q, c, s) y = Attention<is_causal=1>(r, k, k)",
    "two-panels": "float[3,1,70,72] q, float[3,1,300,72] k, float[3,1,300,104] v | | y = Attention(q, k, v)",
}
PLANS = [Teams(1, 4, 64), Teams(4, 1, 64), Teams(2, 1, 128), Teams(1, 3, 64)]
CASES = [(name, plan) for name in ("grouped", "causal", "causal-rotary") for plan in PLANS]
CASES += [(name, PLANS[0]) for name in ("attention", "attention-bias", "attention-cache", "attention-odd-heads")]
CASES += [("two-panels", Teams(2, 1, 128)), ("two-panels", Teams(2, 1, 64)), ("attention-rotary", Teams(2, 1, 64))]


def run_with(plan, model, feed, device, monkeypatch, precision="fp16"):
    """With the shortest rings, so that they go round."""
    monkeypatch.setattr(attention_pipeline, "_MOST_STAGES", 2)
    monkeypatch.setattr(attention, "_teams", lambda *_: [plan])
    monkeypatch.setattr(attention, "_splits", lambda *_: [])
    session = Session(model, device=device, precision=precision)
    results = session.run(None, feed)
    assert "attention_pipeline" in launch_names(session)
    return results


@pytest.mark.parametrize(("name", "plan"), CASES, ids=repr)
def test_each_way_is_right(name, plan, hopper, monkeypatch):
    model, feed = build(GRAPHS[name])
    assert_close(run_with(plan, model, feed, hopper, monkeypatch), run_onnxruntime(model, feed), "fp16")


def test_it_takes_bfloat16(hopper, monkeypatch):
    model, feed = build(GRAPHS["grouped"])
    assert_close(run_with(PLANS[1], model, feed, hopper, monkeypatch, "bf16"), run_onnxruntime(model, feed), "bf16")


@pytest.mark.parametrize("masked", [-np.inf, np.finfo(np.float32).min, -2.0])
@pytest.mark.parametrize(("causal", "plan"), [(0, PLANS[0]), (1, PLANS[1]), (0, PLANS[2])], ids=repr)
def test_a_padding_mask_counts_from_its_first_masked_key(masked, causal, plan, hopper, monkeypatch):
    model, feed = build(f"float[7,1,201,16] q, float[7,1,1,201] m | | y = Attention<is_causal={causal}>(q, q, q, m)")
    keys = np.arange(201)
    is_used = [keys < 1, keys < 65, keys % 200 == 0, keys < 128, keys < 201, keys != 127, keys < (masked == -np.inf)]
    feed["m"] = np.where(is_used, 0, masked).astype(np.float32).reshape(7, 1, 1, 201)
    assert_close(run_with(plan, model, feed, hopper, monkeypatch), Session(model).run(None, feed), "fp16")


def test_scores_that_keep_growing_rescale_the_sums(hopper, monkeypatch):
    model, feed = build("float[1,1,70,16] q, float[1,1,330,16] k, float[1,1,330,16] v | | y = Attention(q, k, v)")
    feed["q"] = np.float32(np.float16(np.abs(feed["q"])))
    feed["k"] = np.float32(np.float16(feed["k"] + np.linspace(-20, 20, 330)[:, None]))
    assert_close(run_with(PLANS[0], model, feed, hopper, monkeypatch), run_onnxruntime(model, feed), "fp16")


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("gpu", ["emulated"], indirect=True)
def test_random_sizes_masks_and_caches_are_right(seed, hopper, monkeypatch):
    rng = np.random.default_rng(seed)
    batch, heads, queries, past = rng.integers([1, 1, 2, 1], [4, 4, 280, 200])
    new = queries if rng.integers(2) else rng.integers(1, 200)
    head = rng.choice([8, 24, 64])
    mask = rng.choice(["", "m"])
    causal = rng.integers(2)
    model, feed = build(
        f"float[{batch},{heads},{queries},{head}] q, float[{batch},1,{new},{head}] k, float[{batch},1,{past},{head}] p,"
        f"bool[{batch},1,1,{past + new}] m | | y, nk, nv = Attention<is_causal={causal}>(q, k, k, {mask}, p, p)"
    )
    feed["m"] = np.arange(past + new) < rng.integers(1, past + new + 1, (batch, 1, 1, 1))
    results = run_with(PLANS[seed % len(PLANS)], model, feed, hopper, monkeypatch)
    assert_close(results, Session(model).run(None, feed), "fp16")
