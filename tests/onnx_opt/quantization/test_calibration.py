import json
import multiprocessing
import tracemalloc
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

import onnx_opt
from onnx_opt import Calibration, OnnxOptError
from tests.quantizing import build, mlp, normal_feeds, residual_cnn, sqnr

FEEDS = [feed for length in (5, 9, 30) for feed in normal_feeds(2, length, 64, count=4, seed=length)]


def quantized(calibration, **options):
    return onnx_opt.quantize(mlp(), calibration=calibration, **options).to_proto()


def test_a_folder_a_generator_and_a_saved_calibration_give_one_model(tmp_path):
    def refilled():
        buffers = {}
        for feed in FEEDS:
            buffer = buffers.setdefault(feed["x"].shape, np.empty_like(feed["x"]))
            buffer[...] = feed["x"]
            yield {"x": buffer}

    for index, feed in enumerate(FEEDS):
        np.savez(tmp_path / f"{index}.npz", x=feed["x"].astype(np.float64))
    onnx_opt.calibrate(mlp(), refilled()).save(tmp_path / "saved")
    saved = Calibration.load(tmp_path / "saved")
    for options in ({}, {"target": "tensorrt"}, {"scheme": "int4"}, {"scheme": "fp8"}):
        assert quantized(saved, **options) == quantized(tmp_path, **options) == quantized(FEEDS, **options)
    assert onnx_opt.quantize(mlp(), calibration=saved).report == onnx_opt.quantize(mlp(), calibration=FEEDS).report


def test_workers_give_the_result_of_one_process():
    feeds = FEEDS * 4
    processes = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with ThreadPoolExecutor(3) as threads, processes:
        assert quantized(feeds, executor=threads) == quantized(feeds, executor=processes) == quantized(feeds)


def test_merging_covers_both_sets_of_feeds():
    small, large = normal_feeds(4, 30, 64), [{"x": 20 * feed["x"]} for feed in normal_feeds(4, 30, 64, seed=2)]
    first, second = onnx_opt.calibrate(mlp(), small), onnx_opt.calibrate(mlp(), large)
    alone, merged = quantized(first), first.merge(second)
    assert (merged.feeds, quantized(first)) == (14, alone)
    assert sqnr(mlp(), onnx_opt.quantize(mlp(), calibration=first), large[3]) < 10
    assert sqnr(mlp(), onnx_opt.quantize(mlp(), calibration=merged, min_sqnr=0), large[3]) > 30


def test_a_calibration_serves_only_its_model():
    other = onnx_opt.calibrate(residual_cnn(), normal_feeds(1, 3, 8, 8))
    with pytest.raises(OnnxOptError, match="another model"):
        quantized(other)
    with pytest.raises(OnnxOptError, match="different models"):
        other.merge(onnx_opt.calibrate(mlp(), FEEDS))


def test_a_bad_calibration_file_is_refused(tmp_path):
    path = tmp_path / "saved.npz"
    onnx_opt.calibrate(mlp(), FEEDS).save(path)
    whole = path.read_bytes()
    for damaged in (b"", b"text", whole[: len(whole) // 2]):
        path.write_bytes(damaged)
        with pytest.raises(OnnxOptError, match="not a saved calibration"):
            Calibration.load(path)
    np.savez(path, header=np.bytes_(json.dumps({"format": "onnx-opt calibration", "version": 2})))
    with pytest.raises(OnnxOptError, match="version 2"):
        Calibration.load(path)


def test_ten_times_the_feeds_take_no_more_memory():
    def peak(count):
        tracemalloc.start()
        onnx_opt.calibrate(mlp(), (normal_feeds(4, 64, 64, count=1, seed=seed)[0] for seed in range(count)))
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    peak(1)
    assert peak(320) < 1.1 * peak(32)


@pytest.mark.parametrize(("count", "held_out"), [(1, 0), (2, 1), (4, 1), (12, 2), (100, 4)])
def test_some_feeds_are_kept_out(count, held_out):
    report = onnx_opt.quantize(mlp(), calibration=normal_feeds(2, 30, 64, count=count)).report
    assert (report.calibration_feeds, report.check_feeds) == (count - held_out, held_out or 1)
    assert any("flatters" in note for note in report.notes) == (not held_out)


def test_padding_is_left_out():
    signature = "(float[N,L,64] x, int64[N,L] attention_mask) => (float[N,L,32] y)"
    model, mask = build(f"{signature} {{ y = MatMul(x, w) }}", w=(64, 32)), np.arange(40) < np.array([[40], [25]])
    clean = [feed | {"attention_mask": mask.astype(np.int64)} for feed in normal_feeds(2, 40, 64)]
    padded = [feed | {"x": np.where(mask[..., None], feed["x"], np.float32(1e4))} for feed in clean]
    first, second = (onnx_opt.quantize(model, calibration=feeds) for feeds in (clean, padded))
    assert (first.to_proto(), first.report) == (second.to_proto(), second.report)


@pytest.mark.parametrize("position", [0, 3])
@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"z": np.zeros((1, 2, 64), np.float32)}, "no input 'z'"),
        ({"x": np.zeros((1, 2, 64), np.int64)}, "input 'x' must be float32"),
        ({"x": np.zeros((1, 2, 63), np.float32)}, r"input 'x' .* has shape \[1, 2, 63\]"),
        ({"x": np.full((1, 2, 64), np.nan, np.float32)}, "input 'x' holds NaN"),
    ],
)
def test_a_bad_feed_is_named(arrays, message, position, tmp_path):
    for index in range(5):
        np.savez(tmp_path / f"{index}.npz", **(arrays if index == position else FEEDS[index]))
    with pytest.raises(OnnxOptError, match=rf"{position}\.npz.*{message}"):
        quantized(tmp_path)


def test_an_overflow_is_named():
    with pytest.raises(OnnxOptError, match="feed 1: it makes the tensor 'x' infinite"):
        quantized([FEEDS[0], {"x": np.full((1, 2, 64), np.inf, np.float32)}, *FEEDS])


def test_no_feeds(tmp_path):
    for source, message in (
        (None, "needs calibration data"),
        ([], "no feeds"),
        (tmp_path, "no feeds"),
        (3, "is a int"),
    ):
        with pytest.raises(OnnxOptError, match=message):
            quantized(source)
