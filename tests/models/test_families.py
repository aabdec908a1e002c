import functools
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from models import BUILDERS
from models.llama import SMALL, llama, step_feed
from onnx_opt import Session, optimize
from tests.judge import assert_same, onnxruntime_session, operators, run_onnxruntime

TOLERANCE = 1e-4
# Each dynamically quantized layer can turn a last-bit difference into a whole level.
QUANTIZATION_NOISE = {"unet": 0.05}

each_model = pytest.mark.parametrize("name", BUILDERS)


@functools.cache
def example(name):
    """The model, and each feed with ONNX Runtime's outputs."""
    model, feeds = BUILDERS[name]()
    judge = onnxruntime_session(model)
    return model, [(feed, judge.run(None, feed)) for feed in feeds]


def assert_runs_alike(runner, name):
    for feed, expected in example(name)[1]:
        assert_same(runner.run(None, feed), expected, QUANTIZATION_NOISE.get(name, TOLERANCE))


@each_model
def test_a_builder_gives_one_valid_model_and_two_shapes(name):
    model, runs = example(name)
    onnx.checker.check_model(model, full_check=True)
    assert model == BUILDERS[name]().model
    first, second = ([array.shape for array in feed.values()] for feed, _ in runs)
    assert first != second
    assert all(np.isfinite(output).all() and output.any() for _, outputs in runs for output in outputs)


@each_model
@pytest.mark.parametrize("target", ["portable", "cuda"])
def test_optimizing_keeps_the_outputs(name, target):
    optimized = optimize(example(name)[0], target=target).to_proto()
    onnx.checker.check_model(optimized, full_check=True)
    assert_runs_alike(onnxruntime_session(optimized), name)


@each_model
def test_a_session_matches_onnx_runtime(name, device):
    assert_runs_alike(Session(example(name)[0], device=device), name)


def test_the_sample_shows_each_lowering():
    model = example("sample")[0]
    lowered = optimize(model, target="cuda").to_proto()
    assert {"Range", "ConvInteger", "Resize"} <= set(operators(model))
    assert not {"Range", "Resize"} & set(operators(lowered))
    assert {len(node.input) for node in lowered.graph.node if node.op_type == "ConvInteger"} == {2}


def test_the_detector_finds_a_number_of_boxes_that_depends_on_the_image(device):
    model, [_, (feed, expected)] = example("ssd")
    assert len(set(expected[-1])) == len(feed["images"])
    session = Session(model, device=device)
    for images in feed["images"], feed["images"][::-1].copy(), np.full_like(feed["images"], 128):
        assert_same(session.run(None, {"images": images}), run_onnxruntime(model, {"images": images}), TOLERANCE)


def test_generating_from_the_cache_matches_one_run_over_the_whole_text(device):
    model = example("llama")[0]
    session, text = Session(model, device=device), np.array([[5, 80, 17], [200, 3, 3]])
    tokens, cache, steps = text, [], []
    for _ in range(12):
        logits, *cache = session.run(None, step_feed(SMALL, tokens, cache))
        steps.append(logits)
        tokens = logits[:, -1:].argmax(axis=-1)
        text = np.concatenate([text, tokens], axis=1)
    expected = run_onnxruntime(model, step_feed(SMALL, text[:, :-1]))
    assert_same([np.concatenate(steps, axis=1), *cache], expected, TOLERANCE)


def test_the_decoder_can_keep_its_weights_in_a_file(tmp_path):
    onnx.save(llama(data_file=tmp_path / "weights").model, tmp_path / "model.onnx")
    assert (tmp_path / "model.onnx").stat().st_size < (tmp_path / "weights").stat().st_size / 10
    assert_runs_alike(Session(tmp_path / "model.onnx"), "llama")


def test_the_command_writes_a_model_and_its_inputs(tmp_path):
    subprocess.run([sys.executable, "-m", "models", "sample", tmp_path], check=True, cwd=Path(__file__).parents[2])
    for index, (_, expected) in enumerate(example("sample")[1]):
        with np.load(tmp_path / f"inputs_{index}.npz") as feed:
            assert_same(run_onnxruntime(tmp_path / "model.onnx", dict(feed)), expected)
