"""The choice of a token, against a sampler that sorts."""

import functools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnx_opt import Session
from onnx_opt.generation.decoding import Sampling
from onnx_opt.passes.generate.step import make_chooser
from tests.judge import onnxruntime_session


@functools.cache
def chooser(kind):
    return onnxruntime_session(make_chooser("cuda")) if kind == "onnxruntime" else Session(make_chooser(kind))


def by_sorting(logits, uniform, sampling):
    weights = np.exp((logits.astype(np.float64) - logits.max()) / sampling.temperature)
    ordered = np.sort(weights)[::-1]
    weights[weights < ordered[: sampling.top_k][-1]] = 0
    if sampling.top_p:
        weights[weights < ordered[np.searchsorted(np.cumsum(ordered), sampling.top_p * weights.sum())]] = 0
    return np.searchsorted(np.cumsum(weights), uniform * weights.sum(), side="right")


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    seed=st.integers(0, 2**32),
    vocabulary=st.sampled_from([1, 2, 17, 256, 1000]),
    sampling=st.builds(
        Sampling,
        st.sampled_from([0.05, 0.7, 1.0, 1e6]),
        st.sampled_from([None, 1, 2, 10, 5000]),
        st.sampled_from([None, 0.013, 0.57, 0.95]),
    ),
    kind=st.sampled_from(["cpu", "cuda", "onnxruntime"]),
)
def test_a_draw_is_that_of_a_sorted_distribution(seed, vocabulary, sampling, kind):
    rng = np.random.default_rng(seed)
    logits = 3 * rng.standard_normal((8, vocabulary), np.float32)
    uniforms = rng.random((8, 1))
    tokens, logprobs = chooser(kind).run(None, {"logits": logits, "uniforms": uniforms, **sampling.feed()})
    assert tokens[:, 0].tolist() == [by_sorting(*row, sampling) for row in zip(logits, uniforms[:, 0], strict=True)]
    scores = logits - np.logaddexp.reduce(logits.astype(np.float64), axis=1, keepdims=True)
    np.testing.assert_allclose(logprobs, np.take_along_axis(scores, tokens, 1), atol=1e-5)


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_the_ends_of_the_interval_and_ties(device, precision):
    session = Session(make_chooser(device), device=device, precision=precision)
    logits = np.float32([[-np.inf, 1, 3, 3, 2, -np.inf]] * 2)
    feed = {"logits": logits, "uniforms": np.array([[0], [1 - 2**-32]])}
    for sampling, expected in [(Sampling(), [2, 2]), (Sampling(1.0), [1, 4]), (Sampling(1.0, 3, 0.1), [2, 3])]:
        assert session.run(None, feed | sampling.feed())[0][:, 0].tolist() == expected
