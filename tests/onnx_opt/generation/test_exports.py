"""Every style of export gives ONNX Runtime's tokens, on every device."""

import warnings

import numpy as np
import pytest

from models.exports import EXPORTS, START
from models.optimum import FEATURES
from onnx_opt import Generator
from tests.generating import Judge

PROMPTS = [[5, 80, 17, 200, 3, 3, 41, 99, 250], [7], [120, 11, 64]]
SLOW = {"optimum-evicting": "generation will be slow, because", "optimum-merged": "long prompts will be slow"}


def opened(folder, name, **options):
    """Only the exports that are known to be slow may warn."""
    if name in SLOW:
        with pytest.warns(UserWarning, match=SLOW[name]):
            return Generator(folder, **options)
    with warnings.catch_warnings(action="error"):
        return Generator(folder, **options)


def assert_greedy(generator, folder, name, *, count, rounding=0.0):
    judge = Judge(folder)
    prompts, sources, extra = PROMPTS, [None] * len(PROMPTS), {}
    if name == "optimum-whisper":
        features = np.random.default_rng(0).standard_normal((len(PROMPTS), *FEATURES), np.float32)
        prompts = [[START, *prompt[1:3]] for prompt in PROMPTS]
        sources = [{"input_features": row[None]} for row in features]
        extra = {"encoder_inputs": {"input_features": features}}
    completions = generator.generate(prompts, max_new_tokens=count, stop_tokens=(), logprobs=True, **extra)
    for prompt, completion, source in zip(prompts, completions, sources, strict=True):
        assert len(completion.tokens) == count
        judge.assert_greedy(prompt, completion, source, rounding=rounding)
    assert len({token for completion in completions for token in completion.tokens}) > len(prompts)


@pytest.mark.parametrize("name", EXPORTS)
def test_a_batch_of_unequal_prompts_gives_the_greedy_tokens(name, export, device):
    generator = opened(export(name), name, device=device, max_length=64)
    # On the CPU this many make the cache grow.
    assert_greedy(generator, export(name), name, count=40 if device == "cpu" else 7)


@pytest.mark.parametrize("name", ["pytorch-llama", "genai-llama", "optimum-t5"])
def test_fp16_stays_near(name, export, device):
    generator = opened(export(name), name, device=device, precision="fp16", max_length=64)
    assert_greedy(generator, export(name), name, count=7, rounding=0.03)
