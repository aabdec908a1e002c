import gc
import json
import multiprocessing
import tracemalloc
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import onnx_opt
from onnx_opt import Calibration, OnnxOptError
from tests.quantizing import build, mlp, normal_feeds, residual_cnn, sqnr

FEEDS = [feed for length in (5, 9, 30) for feed in normal_feeds(2, length, 64, count=4, seed=length)]


def quantized(calibration, **options):
    return onnx_opt.quantize(mlp(), calibration=calibration, **options).to_proto()


def test_calibration_computes_nothing_after_the_last_layer_s_input():
    model = build(
        "(float[N,64] x, int64[1] i) => (float[N,1] y) { t = MatMul(x, w) y = Gather<axis=1>(t, i) }",
        w=np.eye(64, dtype=np.float32),
    )
    feeds = [feed | {"i": np.array([64])} for feed in normal_feeds(2, 64, count=1)]  # the Gather would fail
    assert onnx_opt.calibrate(model, feeds).feeds == 1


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
    np.savez(path, header=np.bytes_(json.dumps({"format": "onnx-opt calibration", "version": 3})))
    with pytest.raises(OnnxOptError, match="version 3"):
        Calibration.load(path)


def test_ten_times_the_feeds_take_no_more_memory():
    """Python keeps up to 2,000 freed tuples of each size for reuse, and tracemalloc counts them as held.

    A first run fills those lists, and the collector is off because it would empty them. No garbage is collected either.
    """

    def peak(count):
        tracemalloc.start()
        onnx_opt.calibrate(mlp(), (normal_feeds(4, 64, 64, count=1, seed=seed)[0] for seed in range(count)))
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    gc.disable()
    try:
        peak(400)
        assert peak(320) < 1.03 * peak(32)
    finally:
        gc.enable()


@pytest.mark.parametrize(("scheme", "released_db"), [("int8", 28.5), ("int4", 21.4), ("fp8", 28.5)])
def test_a_file_of_version_1_gives_as_good_a_model(scheme, released_db, tmp_path):
    body = "c = Conv(x, k) r = Relu(c) d = Conv(r, l) f = Flatten(d) y = MatMul(f, w)"
    model = build(f"(float[N,4,6,6] x) => (float[N,8] y) {{ {body} }}", k=(8, 4, 3, 3), l=(2, 8, 1, 1), w=(32, 8))
    old = Calibration.load(Path(__file__).with_name("version_1.calibration"))
    old.save(tmp_path / "again")
    merged = old.merge(onnx_opt.calibrate(model, normal_feeds(8, 4, 6, 6, seed=5)))
    assert (old.feeds, merged.feeds) == (7, 14)
    for calibration in (old, Calibration.load(tmp_path / "again"), merged):
        quantized = onnx_opt.quantize(model, scheme=scheme, calibration=calibration)
        assert sqnr(model, quantized, normal_feeds(1024, 4, 6, 6, count=1, seed=9)[0]) > released_db - 0.5


def test_a_model_that_differs_outside_its_layers_is_another_model():
    def normalized(gain):
        text = "(float[N,L,64] x) => (float[N,L,64] y) { n = LayerNormalization(x, gain) y = MatMul(n, w) }"
        return build(text, gain=np.full(64, gain, np.float32), w=(64, 64))

    calibration = onnx_opt.calibrate(normalized(1), FEEDS)
    assert onnx_opt.quantize(onnx_opt.optimize(normalized(1)), calibration=calibration).report.sqnr_db > 33
    with pytest.raises(OnnxOptError, match="another model"):
        onnx_opt.quantize(normalized(2), calibration=calibration)


def test_a_flipped_bit_is_reported_as_damage(tmp_path):
    path = tmp_path / "saved"
    onnx_opt.calibrate(
        build("(float[N,4] x) => (float[N,4] y) { y = MatMul(x, w) }", w=(4, 4)), normal_feeds(4, 4, count=2)
    ).save(path)
    whole, messages = path.read_bytes(), set()
    for position in range(len(whole) - 150, len(whole)):
        path.write_bytes(whole[:position] + bytes([whole[position] ^ 1]) + whole[position + 1 :])
        try:
            Calibration.load(path)
        except OnnxOptError as error:
            messages.add(str(error))
    assert messages == {f"{str(path)!r} is damaged or is not a saved calibration; calibrate again"}


@pytest.mark.parametrize("scheme", ["int8", "int4"])
def test_nan_at_padded_positions_is_left_out(scheme):
    body = """keys = Transpose<perm=[0,2,1]>(x) scores = MatMul(x, keys) masked = Where(real, scores, lowest)
              p = Softmax(masked) mixed = MatMul(p, x) h = MatMul(mixed, w) y = Where(real, h, zero)"""
    constants = {"w": (64, 64), "lowest": np.float32(-np.inf), "zero": np.float32(0)}
    model = build(f"(float[2,8,64] x, bool[2,8,1] real) => (float[2,8,64] y) {{ {body} }}", **constants)
    feeds = [feed | {"real": np.arange(8)[:, None] < [[[8]], [[5]]]} for feed in normal_feeds(2, 8, 64)]
    quantized = onnx_opt.quantize(model, scheme=scheme, calibration=feeds)
    assert sqnr(model, quantized, feeds[0]) > {"int8": 28, "int4": 18}[scheme]


def test_nan_that_reaches_an_output_is_named():
    model = build("(float[N,64] x) => (float[N,64] y) { r = Sqrt(x) y = MatMul(r, w) }", w=(64, 64))
    with pytest.raises(OnnxOptError, match="feed 0: it makes the tensor 'r' infinite or NaN"):
        onnx_opt.calibrate(model, normal_feeds(4, 64))


def test_an_input_that_never_varied_is_named_and_still_works():
    signature = "(float[N,64] x, float[N,64] state) => (float[N,64] y)"
    model = build(f"{signature} {{ h = MatMul(x, w) k = MatMul(state, v) y = Add(h, k) }}", w=(64, 64), v=(64, 64))
    feeds = [feed | {"state": np.zeros((16, 64), np.float32)} for feed in normal_feeds(16, 64)]
    quantized = onnx_opt.quantize(model, calibration=feeds)
    assert "the input 'state' was always 0 during calibration" in quantized.report.notes[0]
    assert sqnr(model, quantized, feeds[0] | {"state": feeds[1]["x"]}) > 33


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
