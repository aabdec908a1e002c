"""The quantizer's report, its options, and its judgement of its own result."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest

import onnx_opt
from onnx_opt import OnnxOptError
from onnx_opt.quantization.budget import fewest_to_keep
from tests.quantizing import build, mlp, normal_feeds, precisions, residual_cnn, sqnr

FEEDS = normal_feeds(4, 30, 64)


def fragile():
    """The output holds a small difference of two large numbers, one of which the layer `fragile` computes."""
    body = """[fragile] a = MatMul(x, big) t = Mul(x, diagonal) d = Sub(a, t) r = Relu(d)
              [first] b = MatMul(r, w) s = Relu(b) [second] y = MatMul(s, v)"""
    diagonal = np.full(64, 300, np.float32)
    big = np.diag(diagonal) + np.random.default_rng(0).standard_normal((64, 64), np.float32) / 8
    text = f"(float[N,L,64] x) => (float[N,L,64] y) {{ {body} }}"
    return build(text, big=big, diagonal=diagonal, w=(64, 64), v=(64, 64))


def test_the_report_describes_the_result():
    quantized = onnx_opt.quantize(mlp(), calibration=FEEDS)
    report = quantized.report
    assert report.sqnr_db == report.output_sqnr_db["y"] == pytest.approx(sqnr(mlp(), quantized, FEEDS[3]), abs=0.1)
    assert (report.quantized_share, report.weight_bytes_before) == (1, 4 * (64 * 96 + 96 + 96 * 32 + 32))
    assert 64 * 96 + 96 * 32 < report.weight_bytes_after < report.weight_bytes_before / 3
    assert all(layer.layer_sqnr_db == pytest.approx(report.sqnr_db, abs=3) for layer in report.layers)
    assert (
        report.sqnr_db < report.layers[0].estimated_sqnr_db <= report.layers[1].estimated_sqnr_db < report.sqnr_db + 8
    )
    assert onnx_opt.load(quantized).to_proto() == quantized.to_proto()


def test_without_data_a_feed_is_made_up():
    report = onnx_opt.quantize(mlp(), scheme="int4").report
    assert (report.check_feeds, 15 < report.sqnr_db < 30) == (0, True)
    assert any("made-up" in note for note in report.notes)


def test_a_model_that_cannot_run_is_quantized_unchecked():
    model = build("(float[N,64] x) => (float[N,32] y) { t = my.Op(x) y = MatMul(t, w) }", w=(64, 32))
    model.opset_import.add(domain="my", version=1)
    quantized = onnx_opt.quantize(model, scheme="int8-dynamic")
    assert (quantized.report.sqnr_db, "Cast" in [node.op for node in quantized.graph.nodes[:3]]) == (None, False)
    assert "not checked" in quantized.report.notes[0]


def test_a_collapse_is_an_error_that_names_the_layer_at_fault():
    with pytest.raises(OnnxOptError, match=r"ruined the output 'y'.*such as 'fragile'.*--min-sqnr"):
        onnx_opt.quantize(fragile(), calibration=FEEDS, include=["MatMul"])


def test_the_default_widens_what_would_ruin_the_model():
    quantized = onnx_opt.quantize(fragile(), calibration=FEEDS)
    assert precisions(quantized) == {"fragile": "float", "first": "int8", "second": "int8"}
    assert "poor without that" in quantized.report.layers[0].reason
    assert sqnr(fragile(), quantized, FEEDS[3]) >= 25


def test_a_budget_keeps_only_the_sensitive_layer():
    quantized = onnx_opt.quantize(fragile(), calibration=FEEDS, min_sqnr=25)
    assert precisions(quantized) == {"fragile": "float", "first": "int8", "second": "int8"}
    assert quantized.report.layers[0].name == "fragile"
    assert quantized.report.layers[0].output_sqnr_db < 6
    assert sqnr(fragile(), quantized, FEEDS[3]) >= 25


def test_a_budget_that_nothing_meets_is_an_error():
    with pytest.raises(OnnxOptError, match="no layer can be quantized within 90 dB"):
        onnx_opt.quantize(mlp(), calibration=FEEDS, min_sqnr=90)


def test_layers_that_turn_out_harmless_are_released():
    assert fewest_to_keep(range(9), lambda kept: {1, 5} <= set(kept)) == [1, 5]


def test_layers_that_decide_a_length_stay_float():
    body = """[duration] d = MatMul(x, w) a = Abs(d) m = Mul(a, many) c = Ceil(m) s = ReduceSum<keepdims=0>(c)
              n = Cast<to=7>(s) k = Unsqueeze(n, zero) [voice] p = MatMul(x, v) f = Reshape(p, flat)
              y = Slice(f, zero, k)"""
    constants = {"many": np.float32(20), "zero": np.int64([0]), "flat": np.int64([-1])}
    model = build(f"(float[N,64] x) => (float[?] y) {{ {body} }}", w=(64, 8), v=(64, 512), **constants)
    quantized = onnx_opt.quantize(model, scheme="int4", calibration=normal_feeds(16, 64, count=32))
    assert precisions(quantized) == {"duration": "float", "voice": "int4 weights"}


def test_a_waveform_is_judged_by_its_spectrogram():
    model = build("(float[1,8,L] x) => (float[1,1,?] y) { y = ConvTranspose<strides=[16]>(x, w) }", w=(8, 1, 16))
    report = onnx_opt.quantize(model, calibration=normal_feeds(1, 8, 300)).report
    assert "spectrogram" in report.notes[0]
    assert report.sqnr_db > 35


def test_random_operators_do_not_count_as_error():
    body = "p = MatMul(x, w) n = RandomNormalLike(p) y = Add(p, n)"
    model = build(f"(float[N,L,64] x) => (float[N,L,32] y) {{ {body} }}", w=(64, 32))
    assert onnx_opt.quantize(model, calibration=FEEDS).report.sqnr_db > 33


@pytest.mark.parametrize(
    ("options", "floats"),
    [
        ({"exclude": ["stem", "c[12]"]}, {"stem", "c1", "c2"}),
        ({"include": "c*", "exclude": "c3"}, {"stem", "skip", "c3", "depthwise"}),
        ({"include": ["Conv"], "target": "cuda"}, set()),
        *(({"ranges": method}, set()) for method in ("minmax", "percentile", "entropy")),
    ],
)
def test_options_choose_layers_and_ranges(options, floats):
    feeds = normal_feeds(4, 3, 16, 16)
    quantized = onnx_opt.quantize(residual_cnn(), calibration=feeds, **options)
    assert {name for name, precision in precisions(quantized).items() if precision == "float"} == floats
    assert sqnr(residual_cnn(), quantized, feeds[3]) > 24


@pytest.mark.parametrize("method", ["minmax", "percentile", "entropy"])
def test_products_take_every_kind_of_range(method):
    assert sqnr(mlp(), onnx_opt.quantize(mlp(), calibration=FEEDS, ranges=method), FEEDS[3]) > 26


def test_a_layer_keeps_its_name_when_the_optimizer_folds_it():
    body = (
        "[conv] a = Conv(x, w) [norm] b = BatchNormalization(a, one, one, one, one) r = Relu(b) [last] y = Conv(r, w)"
    )
    model = build(f"(float[N,8,4,4] x) => (float[N,8,4,4] y) {{ {body} }}", w=(8, 8, 1, 1), one=np.ones(8, np.float32))
    quantized = onnx_opt.quantize(model, calibration=normal_feeds(4, 8, 4, 4), exclude=["conv"])
    assert precisions(quantized) == {"conv": "float", "last": "int8"}


def test_merged_layers_answer_to_each_of_their_names():
    body = """[query] a = MatMul(x, q) c = Add(a, b) [key] d = MatMul(x, k) e = Add(d, b) m = Mul(c, e)
              [out] o = MatMul(m, w) y = Add(o, b)"""
    weights = dict.fromkeys("qkw", (64, 64))
    model = build(f"(float[N,L,64] x) => (float[N,L,64] y) {{ {body} }}", **weights, b=(64,))
    found = precisions(onnx_opt.quantize(model, calibration=FEEDS, exclude=["key"]))
    assert found == {"query + key": "float", "out": "int8"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scheme": "int3"}, "unknown scheme"),
        ({"target": "tpu"}, "unknown target"),
        ({"ranges": "guess"}, "unknown ranges"),
        ({"device": "tpu"}, "unknown device"),
        ({"scheme": "int8-dynamic", "target": "tensorrt"}, "TensorRT has no"),
        ({"exclude": ["MatMull"]}, "did you mean 'MatMul'"),
        ({"exclude": ["*"]}, "every layer is excluded"),
        ({"min_sqnr": float("nan")}, "number of decibels"),
        ({"max_loss": -1}, "from 0 up"),
        ({"max_loss": 0.1}, "pass a metric"),
        ({"metric": "accuracy"}, "pass a function"),
        ({"metric": lambda model: None}, "return one number"),
        ({"scheme": "int4", "calibration": None, "min_sqnr": 20}, "real feeds"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(OnnxOptError, match=message):
        onnx_opt.quantize(mlp(), **{"calibration": FEEDS, **options})


def test_nothing_to_quantize():
    with pytest.raises(OnnxOptError, match="has a constant float weight"):
        onnx_opt.quantize(build("(float[2,2] x) => (float[2,2] y) { y = MatMul(x, x) }"), scheme="int4")
    with pytest.raises(OnnxOptError, match="already quantized"):
        onnx_opt.quantize(onnx_opt.quantize(mlp(), calibration=FEEDS), scheme="int4")


def test_debugging_metadata_is_dropped_on_request():
    model = mlp()
    model.metadata_props.add(key="author", value="someone")
    model.graph.node[2].metadata_props.add(key="stack_trace", value="x" * 200_000)
    source = onnx_opt.load(model)
    kept, stripped = (onnx_opt.quantize(source, calibration=FEEDS, strip_metadata=flag) for flag in (False, True))
    assert "--strip-metadata" in kept.report.notes[0]
    assert kept.to_proto().ByteSize() - stripped.to_proto().ByteSize() > 200_000
    assert (stripped.report.notes, stripped.to_proto().metadata_props) == ((), model.metadata_props)
    assert source.to_proto().graph.node[2].metadata_props


def test_the_command(tmp_path):
    def run(*flags):
        command = [sys.executable, "-c", "from onnx_opt.cli import main; main()", "quantize", tmp_path / "m.onnx"]
        return subprocess.run([*command, "-o", tmp_path / "q.onnx", *flags], capture_output=True, text=True)

    model = mlp(opset=11)
    model.graph.node[0].name = "<script>\x1b[red]"
    onnx.save(model, tmp_path / "m.onnx")
    for index, feed in enumerate(FEEDS):
        np.savez(tmp_path / f"{index}.npz", **feed)
    failed = run()
    assert (failed.returncode, failed.stderr.count("\n"), (tmp_path / "q.onnx").exists()) == (1, 1, False)

    first = run("--calibration", tmp_path, "--save-statistics", tmp_path / "stats", "--report", tmp_path / "r.html")
    assert (first.returncode, first.stderr) == (0, "note: raised the opset from 11 to 13, as int8 needs\n")
    assert r"<script>\x1b[red]" in first.stdout
    page, written = (tmp_path / "r.html").read_text(), (tmp_path / "q.onnx").read_bytes()
    assert "Layer sensitivity" in page
    assert "&lt;script&gt;" in page
    assert "<script>" not in page

    facts = json.loads(run("--statistics", tmp_path / "stats", "--json").stdout)
    assert f"Output SQNR: {facts['sqnr_db']:.1f} dB on 1 feed\n" in first.stdout
    assert (tmp_path / "q.onnx").read_bytes() == written
