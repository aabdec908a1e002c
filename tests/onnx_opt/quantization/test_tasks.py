"""The check in each task's own terms, the caller's metric, and the measured speed."""

import numpy as np
import pytest

import onnx_opt
from models import BUILDERS
from models.llama import SMALL, llama, step_feed
from onnx_opt.quantization.checking import speed
from onnx_opt.quantization.checking.score import Score, Verdict
from tests.judge import run_onnxruntime
from tests.quantizing import build, decibels, mlp, normal_feeds, precisions

ROWS = normal_feeds(200, 64)


def metrics(quantized):
    return {metric.name: metric for metric in quantized.report.task_metrics}


def classifier(last="logits = MatMul(t, v)"):
    return build(
        f"(float[N,64] x) => (float[N,10] logits) {{ [first] h = MatMul(x, w) t = Tanh(h) {last} }}",
        w=(64, 64),
        v=(64, 10),
    )


@pytest.mark.parametrize("softmax", [False, True])
def test_a_classifier_gets_its_top_1_agreement(softmax):
    model = classifier("s = MatMul(t, v) logits = Softmax(s)") if softmax else classifier()
    quantized = onnx_opt.quantize(model, scheme="int4", calibration=ROWS)
    (want,), (got,) = run_onnxruntime(model, ROWS[3]), run_onnxruntime(quantized, ROWS[3])
    p, q = (y if softmax else np.exp(y) / np.exp(y).sum(1, keepdims=True) for y in (want, got))
    found = metrics(quantized)
    assert found["top-1 agreement"].value == (want.argmax(1) == got.argmax(1)).mean() < 1
    assert found["top-1 agreement"].samples == 200
    assert found["KL divergence"].value == pytest.approx((p * np.log(p / q)).sum(1).mean(), rel=0.01)


def test_a_decoder_gets_its_divergence_and_agreement():
    feeds = [step_feed(SMALL, np.random.default_rng(seed).integers(0, 90, (1, 48))) for seed in range(8)]
    found = metrics(onnx_opt.quantize(llama(SMALL).model, scheme="int4", calibration=feeds))
    assert [(metric.output, metric.samples) for metric in found.values()] == [("logits", 48)] * 2
    assert 0 < found["KL divergence"].value < 0.1
    assert found["top-1 agreement"].value > 0.6


def test_other_outputs_and_made_up_feeds_get_no_task_metric():
    assert not onnx_opt.quantize(mlp(), calibration=normal_feeds(4, 30, 64)).report.task_metrics
    assert not onnx_opt.quantize(classifier(), scheme="int4").report.task_metrics


def test_an_output_that_no_quantized_layer_reaches_gets_no_score():
    body = "h = MatMul(x, w) label = ArgMax<axis=1, keepdims=0>(h) norm = ReduceL2<axes=[1]>(x)"
    quantized = onnx_opt.quantize(
        build(f"(float[N,64] x) => (int64[N] label, float[N,1] norm) {{ {body} }}", w=(64, 64)), calibration=ROWS
    )
    assert (quantized.report.sqnr_db, quantized.report.output_sqnr_db) == (None, {"norm": None})
    assert 0.9 < metrics(quantized)["label agreement"].value <= 1


def test_a_branch_that_the_check_never_takes_gets_no_score():
    text = """(float[N,64] x, bool c) => (float[N,64] y) { y = If(c) <
        then_branch = t () => (float[N,64] a) { a = MatMul(x, w) },
        else_branch = e () => (float[N,64] b) { b = Neg(x) }> }"""
    report = onnx_opt.quantize(
        build(text, w=(64, 64)), calibration=[feed | {"c": np.array(False)} for feed in ROWS]
    ).report
    assert report.sqnr_db is None
    assert "not checked" in report.notes[0]


def top_k_detector(ending, outputs):
    corners = np.random.default_rng(0).uniform(0, 400, (1, 200, 2))
    body = """h = MatMul(x, w) t = Tanh(h) offsets = MatMul(t, to_box) all = Add(offsets, anchors)
        logits = MatMul(t, to_class) p = Sigmoid(logits) best = ReduceMax<axes=[2], keepdims=0>(p)
        scores, i = TopK(best, k) u = Unsqueeze(i, last) e = Expand(u, shape) boxes = GatherElements<axis=1>(all, e)"""
    constants = {"k": np.int64([50]), "last": np.int64([2]), "shape": np.int64([1, 50, 4])}
    weights = {"w": (64, 64), "to_box": (64, 4), "to_class": (64, 8)}
    anchors = np.concatenate([corners, corners + 30], 2, dtype=np.float32)
    return build(f"(float[1,200,64] x) => ({outputs}) {{ {body} {ending} }}", **weights, **constants, anchors=anchors)


@pytest.mark.parametrize(
    ("ending", "outputs"),
    [
        ("", "float[1,50,4] boxes, float[1,50] scores"),
        ("s = Unsqueeze(scores, last) y = Concat<axis=2>(boxes, s)", "float[1,50,5] y"),
        ("s = Unsqueeze(scores, last) y = Concat<axis=2>(s, boxes)", "float[1,50,5] y"),
    ],
)
def test_detections_are_matched_in_any_order(ending, outputs):
    quantized = onnx_opt.quantize(top_k_detector(ending, outputs), calibration=normal_feeds(1, 200, 64))
    assert set(precisions(quantized).values()) == {"int8"}
    assert (metrics(quantized)["matched detections"].samples, quantized.report.notes) == (50, ())
    assert metrics(quantized)["matched detections"].value > 0.9
    assert 35 < quantized.report.sqnr_db < 70


def test_a_classifier_s_best_five_are_no_detections():
    body = "h = MatMul(x, w) best, label = TopK(h, k) y = Softmax(best)"
    model = build(f"(float[N,64] x) => (float[N,5] y, int64[N,5] label) {{ {body} }}", w=(64, 10), k=np.int64([5]))
    assert list(metrics(onnx_opt.quantize(model, calibration=ROWS))) == ["label agreement"]


def test_lost_detections_count_against_a_budget():
    model = top_k_detector("", "float[1,50,4] boxes, float[1,50] scores")
    feeds = normal_feeds(1, 200, 64, count=32)
    plain, strict = (onnx_opt.quantize(model, scheme="int4", calibration=feeds, max_loss=loss) for loss in (None, 0.01))
    assert metrics(plain)["matched detections"].value < 0.99 <= metrics(strict)["matched detections"].value


@pytest.mark.parametrize("target", ["portable", "cuda"])
def test_the_yolo_detector_keeps_its_detections(target):
    model, _ = BUILDERS["yolo"]()
    feeds = [{"image": feed["x"]} for feed in normal_feeds(2, 3, 64, 64, count=12)]
    assert metrics(onnx_opt.quantize(model, calibration=feeds, target=target))["matched detections"].value > 0.9


@pytest.mark.parametrize("joined", [False, True])
def test_each_part_of_a_mixed_output_is_kept_and_judged_on_its_own_scale(joined):
    head = np.random.default_rng(0).standard_normal((12, 8, 1, 1), np.float32) / 3
    head[:4] *= 300
    ending = "boxes, logits = Split<axis=1>(both, sizes) scores = Sigmoid(logits) y = Concat<axis=1>(boxes, scores)"
    body = f"h = Conv<pads=[1,1,1,1]>(x, w) r = Relu(h) both = Conv(r, head) {ending if joined else 'y = Neg(both)'}"
    model = build(
        f"(float[1,8,12,12] x) => (float[1,12,12,12] y) {{ {body} }}", w=(8, 8, 3, 3), head=head, sizes=np.int64([4, 8])
    )
    feeds = normal_feeds(1, 8, 12, 12)
    quantized = onnx_opt.quantize(model, calibration=feeds)
    (want,), (got,) = run_onnxruntime(model, feeds[3]), run_onnxruntime(quantized, feeds[3])
    parts = [decibels(want[:, part], got[:, part]) for part in (slice(4), slice(4, None))]
    assert quantized.report.sqnr_db == pytest.approx(min(parts), abs=0.05)
    assert min(parts) > 27


def test_a_caller_s_metric_is_reported_and_its_budget_met():
    model = classifier()
    labels = run_onnxruntime(model, ROWS[0])[0].argmax(1)

    def accuracy(candidate):
        return (onnx_opt.Session(candidate).run(None, ROWS[0])[0].argmax(1) == labels).mean()

    free = onnx_opt.quantize(model, scheme="int4", metric=accuracy)
    assert (free.report.metric_before, free.report.metric_after) == (1, accuracy(free))
    allowed = 1 - free.report.metric_after - 0.005
    bound = onnx_opt.quantize(model, scheme="int4", metric=accuracy, max_loss=allowed)
    assert accuracy(bound) == bound.report.metric_after >= 1 - allowed
    assert sorted(precisions(bound).values()) == ["float", "int4 weights"]


def test_the_speed_is_measured_in_the_target_s_runtime():
    portable, tensorrt = (
        onnx_opt.quantize(classifier(), calibration=ROWS, target=t).report.speed for t in ("portable", "tensorrt")
    )
    assert (portable.runtime, portable.timed_share, tensorrt) == ("ONNX Runtime on one thread", 1, None)
    assert min(portable.float_ms, portable.quantized_ms) > 0


def test_the_speed_is_measured_on_the_gpu(gpu):
    found = onnx_opt.quantize(classifier(), calibration=normal_feeds(16, 64), target="cuda", device=gpu).report.speed
    assert "GPU" in found.runtime
    assert min(found.float_ms, found.quantized_ms) > 0


def test_a_slower_result_gets_a_warning(monkeypatch):
    monkeypatch.setattr(speed, "_least_times", lambda runs, clock: [2.0, 3.0])
    assert "1.50 times slower than the float model" in onnx_opt.quantize(classifier(), calibration=ROWS).report.notes[0]


def test_only_the_start_of_a_large_model_is_timed(monkeypatch):
    monkeypatch.setattr(speed, "_TIMED_BYTES", 4 * 64 * 64)
    assert onnx_opt.quantize(classifier(), calibration=ROWS).report.speed.timed_share == 64 / 74


def test_sound_is_held_to_a_higher_limit_than_other_values():
    assert Score(sqnr={"y": 18}).verdict is Verdict.FAIR
    assert Score(sqnr={"y": 18}, waveforms={"y"}).verdict is Verdict.POOR
