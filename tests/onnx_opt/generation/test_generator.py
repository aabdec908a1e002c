import functools
import json
import shutil
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from models import BUILDERS
from models.exports import END, START
from models.llama import LlamaSize, llama
from models.optimum import FEATURES, POSITIONS, VOCABULARY
from onnx_opt import Generator, OnnxOptError, load, optimize, quantize, save
from tests.generating import Judge

PROMPTS = [[5, 80, 17, 200, 3, 3, 41], [7], [120, 11, 64]]


@pytest.fixture(scope="module")
def shared(export):
    """One Generator on the CPU for each export, so that the tests also show that no call affects the next."""
    return functools.cache(lambda name="pytorch-llama": Generator(export(name), max_length=48))


def tokens(generator, prompts=PROMPTS, **options):
    options = {"max_new_tokens": 12, "stop_tokens": ()} | options
    return [completion.tokens for completion in generator.generate(prompts, **options)]


def test_calls_of_every_kind_follow_one_another(export, shared, device, monkeypatch):
    # With so little room at first, the cache grows on the GPU too.
    monkeypatch.setattr("onnx_opt.generation.fixed_cache._SMALLEST_BOUND", 1)
    monkeypatch.setattr("onnx_opt.generation.fixed_cache._MOST_RESERVED", 1)
    generator = Generator(export("pytorch-llama"), device=device, max_length=48)
    expected = tokens(shared())
    stop = expected[0][3]
    stopped = generator.generate(PROMPTS, max_new_tokens=12, stop_tokens=[stop])
    assert [each.tokens for each in stopped] == [row[: row.index(stop) + 1] if stop in row else row for row in expected]
    assert [each.finish_reason for each in stopped] == ["stop" if stop in row else "length" for row in expected]
    assert {each.finish_reason for each in stopped} == {"stop", "length"}
    assert tokens(generator, PROMPTS[::-1]) == expected[::-1]
    sampling = {"temperature": 1.5, "top_k": 40, "top_p": 0.9, "seed": 3, "max_new_tokens": 4}
    assert tokens(generator, **sampling) == tokens(shared(), **sampling) != [row[:4] for row in expected]
    assert tokens(generator, max_new_tokens=3) == [row[:3] for row in expected]


def test_a_row_that_reaches_the_end_of_the_position_table_does_not_stop_the_others(export, device):
    generator = Generator(export("optimum-gpt2"), device=device, max_length=4096)
    prompts = [list(range(POSITIONS - 2)), [9, 8], list(range(POSITIONS))]
    completions = generator.generate(prompts, max_new_tokens=6, stop_tokens=(), logprobs=True)
    assert [len(each.tokens) for each in completions] == [2, 6, 0]
    assert {each.finish_reason for each in completions} == {"length"}
    for prompt, completion in zip(prompts[:2], completions, strict=False):
        Judge(export("optimum-gpt2")).assert_greedy(prompt, completion)
    with pytest.raises(OnnxOptError, match=f"max_length is {POSITIONS}"):
        generator.generate([[1] * (POSITIONS + 1)])


def test_a_long_prompt_is_read_in_pieces(export, shared, monkeypatch):
    monkeypatch.setattr("onnx_opt.generation.fixed_cache._LONGEST_RUN", 2)
    assert tokens(Generator(export("optimum-window"))) == tokens(shared("optimum-window"))


def test_a_short_text_takes_no_memory_for_a_long_one(export, shared):
    assert tokens(Generator(export("pytorch-llama"), max_length=10**12), max_new_tokens=3) == tokens(
        shared(), max_new_tokens=3
    )


def test_sampling_follows_its_seed_and_not_the_other_rows(shared):
    first, again, other = (tokens(shared(), temperature=1.0, seed=seed) for seed in (1, 1, 2))
    assert first == again != other
    assert tokens(shared(), PROMPTS[:1], temperature=1.0, seed=1) == first[:1]
    twice = tokens(shared(), [[7], [7]], temperature=1.0, seed=1)
    assert twice[0] != twice[1]
    assert tokens(shared(), temperature=1.0) != tokens(shared(), temperature=1.0)
    assert (
        tokens(shared(), temperature=9.0, top_k=1) == tokens(shared(), temperature=9.0, top_p=1e-9) == tokens(shared())
    )


@pytest.mark.filterwarnings("ignore:generation will be slow")
@pytest.mark.parametrize("name", ["optimum-window", "optimum-evicting"])
def test_log_probabilities_are_the_models_own_when_sampling(name, export, shared):
    (completion,) = shared(name).generate([[4, 5]], max_new_tokens=9, temperature=3.0, top_k=5, seed=0, logprobs=True)
    scores = Judge(export(name)).logits([4, 5], completion.tokens)
    chosen = scores[np.arange(len(scores)), completion.tokens]
    np.testing.assert_allclose(completion.logprobs, chosen, atol=1e-4)
    assert 0 < (scores > chosen[:, None]).sum(axis=1).max() < 5
    assert shared(name).generate([[4, 5]], max_new_tokens=1)[0].logprobs is None


def test_threads_share_a_generator(shared):
    with ThreadPoolExecutor(3) as pool:
        assert [rows[0] for rows in pool.map(lambda prompt: tokens(shared(), [prompt]), PROMPTS)] == tokens(shared())


def test_arrays_and_empty_requests(shared):
    assert tokens(shared(), np.array([[7, 9]], np.int32)) == tokens(shared(), [(np.int64(7), 9)])
    assert shared().generate([]) == []
    assert tokens(shared(), max_new_tokens=0) == [[], [], []]


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([[1], []], {}, "prompt 1 is empty"),
        ([""], {}, "the prompt is empty"),
        ([[1, VOCABULARY]], {}, f"token {VOCABULARY}, which is outside the vocabulary"),
        ([[-1]], {}, "outside the vocabulary"),
        ([[1.5]], {}, "no token id"),
        ([[True]], {}, "no token id"),
        ([[1] * 49], {}, "49 tokens, and max_length is 48"),
        ([1, 2], {}, "pass a list of token ids"),
        ("text", {}, "pass a list, even for one prompt"),
        ([[{"content": "x"}]], {}, "without a role"),
        ([[1]], {"max_new_tokens": -1}, "max_new_tokens is -1"),
        ([[1]], {"stop_tokens": 2}, "stop_tokens is of type int"),
        ([[1]], {"temperature": -1}, "temperature is -1"),
        ([[1]], {"temperature": float("nan")}, "temperature is nan"),
        ([[1]], {"top_k": 0}, "top_k is 0"),
        ([[1]], {"top_p": 1.5}, "top_p is 1.5"),
        ([[1]], {"seed": "x"}, "seed is 'x'"),
        ([[1]], {"encoder_inputs": {}}, "has no encoder"),
    ],
)
def test_bad_input_is_named_and_the_generator_works_on(shared, prompts, options, message):
    before = tokens(shared(), max_new_tokens=2)
    with pytest.raises(OnnxOptError, match=message):
        shared().generate(prompts, **options)
    assert tokens(shared(), max_new_tokens=2) == before


def test_an_encoder_takes_its_own_inputs(shared):
    whisper, t5 = shared("optimum-whisper"), shared("optimum-t5")
    features = {"input_features": np.ones((1, *FEATURES))}
    assert tokens(whisper, [[]], encoder_inputs=features) == tokens(whisper, [[START]], encoder_inputs=features)
    assert tokens(whisper, [[9]], encoder_inputs=features) == tokens(whisper, [[START, 9]], encoder_inputs=features)
    assert tokens(t5, [[]], encoder_inputs={"input_ids": PROMPTS[:1]}) == tokens(t5, PROMPTS[:1])
    for prompts, inputs, message in [
        ([[1]], None, "pass 'input_features' in encoder_inputs"),
        ([[1], [2]], features, "one row for each prompt"),
        ([[1]], {"features": np.ones((1, *FEATURES))}, "did you mean 'input_features'"),
    ]:
        with pytest.raises(OnnxOptError, match=message):
            whisper.generate(prompts, encoder_inputs=inputs)


@pytest.mark.parametrize("name", ["optimum-t5", "optimum-whisper", "optimum-merged"])
def test_the_slow_way_gives_the_same_tokens(name, export, shared, monkeypatch):
    options = {"encoder_inputs": {"input_features": np.ones((3, *FEATURES))}} if name == "optimum-whisper" else {}
    with warnings.catch_warnings(action="ignore"):
        expected = tokens(shared(name), **options)
    monkeypatch.setattr("onnx_opt.passes.generate.step.FUSE", [])
    with pytest.warns(UserWarning, match="generation will be slow, because 'past_key_values.0"):
        assert tokens(Generator(export(name)), **options) == expected


def test_what_is_no_decoder_is_refused(export, tmp_path):
    for source, message in [
        (BUILDERS["sample"]().model, "no decoder .* no input named 'input_ids'"),
        (export("optimum-t5") / "encoder_model.onnx", "no decoder .* no cache"),
        (load(export("optimum-t5") / "decoder_model_merged.onnx"), "from an encoder, and none was found"),
        (tmp_path, "holds no .onnx file"),
        (tmp_path / "missing", "check the path"),
    ]:
        with pytest.raises(OnnxOptError, match=message):
            Generator(source)
    for options, message in [({"max_length": 0}, "max_length is 0"), ({"device": "tpu"}, "unknown device")]:
        with pytest.raises(OnnxOptError, match=message):
            Generator(export("pytorch-llama"), **options)


def test_logits_that_are_not_finite_are_an_error():
    model = load(llama(LlamaSize(layers=1)).model)
    head = model.graph.outputs[0].producer.inputs[0].producer.inputs[1]
    head.values = np.full(head.shape, np.nan, np.float32)
    for temperature in (0, 1):
        with pytest.raises(OnnxOptError, match="not finite"):
            Generator(model).generate([[1]], temperature=temperature)


def test_a_model_in_memory_with_a_batch_of_one_and_unnamed_outputs(export, shared):
    model = optimize(export("pytorch-llama") / "model.onnx", dims={"batch": 1})
    for index, tensor in enumerate(model.graph.outputs):
        tensor.name = f"result{index}"
    generator = Generator(model)
    assert tokens(generator) == tokens(shared())
    assert generator.generate([[1]], max_new_tokens=1)[0].text is None
    with pytest.raises(OnnxOptError, match=r"needs a tokenizer\.json"):
        generator.generate(["text"])


@pytest.mark.filterwarnings("error")
def test_our_int4_keeps_the_fixed_cache(export, tmp_path):
    save(quantize(export("pytorch-llama") / "model.onnx", scheme="int4"), tmp_path / "model.onnx")
    (completion,) = Generator(tmp_path).generate(PROMPTS[:1], max_new_tokens=8, logprobs=True)
    Judge(tmp_path).assert_greedy(PROMPTS[0], completion)


def test_folders_as_people_have_them(export, shared, tmp_path, monkeypatch):
    """The Hub's layout, a file with a byte order mark, several stop tokens, and no library for text."""
    expected = tokens(shared("optimum-t5"))[0]
    shutil.copytree(export("optimum-t5"), tmp_path, dirs_exist_ok=True)
    (tmp_path / "onnx").mkdir()
    for path in tmp_path.glob("*.onnx"):
        path.rename(tmp_path / "onnx" / f"{path.stem}_int8.onnx")
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [END, expected[0]]}), "utf-8-sig")
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    generator = Generator(tmp_path / "onnx" / "decoder_model_merged_int8.onnx")
    (completion,) = generator.generate(PROMPTS[:1])
    assert (completion.tokens, completion.text, completion.finish_reason) == (expected[:1], None, "stop")
    with pytest.raises(OnnxOptError, match=r"install onnx-opt\[text\]"):
        generator.stream([1])
    with pytest.raises(OnnxOptError, match="name the decoder's file"):
        Generator(tmp_path)
    for content, message in [("{", "cannot read"), ("[]", "no JSON object"), ('{"eos_token_id": "x"}', "whole number")]:
        (tmp_path / "generation_config.json").write_text(content)
        with pytest.raises(OnnxOptError, match=message):
            Generator(tmp_path / "onnx" / "decoder_model_merged_int8.onnx")
