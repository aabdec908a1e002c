"""Each kind of bad file gets one message that names the cause."""

import os
import pickle

import numpy as np
import onnx
import pytest
from onnx import helper

from onnx_opt import OnnxOptError, Session, load, optimize
from onnx_opt.rewriter.io import limits
from tests.small_models import parse, save_external, weighted

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 123456\n"
NOT_ONNX = "truncated or is not an ONNX model"


def refused(source, message):
    with pytest.raises(OnnxOptError, match=message) as caught:
        load(source)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("m.onnx", b"", "empty"),
        ("m.onnx", LFS_POINTER, "git lfs pull"),
        ("m.json", LFS_POINTER, "git lfs pull"),
        ("m.onnx", b"<!DOCTYPE html><title>404</title>", "a web page"),
        ("m.onnx", b"PK\x03\x04" + bytes(99), "a zip archive"),
        ("m.onnx", pickle.dumps([1.0]), "a Python pickle"),
        ("m.onnx", b"\x08\x07", "holds no graph"),
        ("m.onnx", b"\x3a" + b"\xff" * 8 + b"\x7f", NOT_ONNX),
        ("m.onnx", parse().SerializeToString().replace(b"sum", b"s\xffm"), "not valid UTF-8"),
        ("m.onnxtxt", b"g (float x) => (float y) { y = Relu(x }", r"onnxtxt format .*line: 1"),
        ("m.onnxtxt", b"g (float[99999999999999999999] x) => () {}", "onnxtxt format"),
        ("m.json", b'{"model_type": "bert"}', "json format"),
        ("m.json", b"[" * 100_000, "json format|nest deeper"),
        ("m.textproto", b"graph { node { attribute { g {" + b" node { attribute { g {" * 2000, "nest deeper"),
        ("m.textproto", "graph {}".encode("utf-16"), "save it as UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_that_are_no_model(name, data, message, tmp_path):
    (tmp_path / name).write_bytes(data)
    refused(tmp_path / name, message)


def test_paths_that_are_no_file(tmp_path):
    refused(tmp_path / "absent.onnx", "No such file")
    refused(tmp_path, "is a folder")
    os.mkfifo(tmp_path / "pipe")
    refused(tmp_path / "pipe", "not a regular file")
    refused(b"\x08\x07", "pass a path")


def test_every_truncation_is_noticed(tmp_path):
    model = parse()
    del model.opset_import[1:]
    data = model.SerializeToString()
    for size in range(len(data)):
        (tmp_path / "m.onnx").write_bytes(data[:size])
        refused(tmp_path / "m.onnx", "truncated|empty|no graph")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("a = Add(x, b)  b = Relu(a)  y = Relu(b)", "cycle"),
        ("y = Add(x, ghost)", "'ghost', which nothing defines"),
        ("t = Relu(x)", "'y', which nothing defines"),
        ("y = Relu(x)  y = Neg(x)", "defined twice"),
        ("y = Add(x)", "has 1 inputs, but takes at least 2"),
        ("y = Gemm(x, , x)", "lacks its input 1"),
        ("y = Sum(x, , x)", "has an empty input"),
        ("y = Constant()", "exactly one value"),
        ("y = Constant<other=1>()", "exactly one value"),
        ("y = c.Plugin<a=1, a=2.0>(x)", "an attribute twice"),
        ("y = Concat(x, x)", "lacks the attribute 'axis'"),
        ('y = Concat<axis="last">(x, x)', "'axis' that is not of type INT"),
    ],
)
def test_broken_graphs(body, message):
    refused(parse(f"g (float[2] x) => (float[2] y) {{ {body} }}"), message)


def test_an_opset_from_the_future():
    refused(parse(opset=999), "pip install -U onnx")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"data_type": 1, "dims": [3], "raw_data": bytes(8)}, "needs 12 bytes and has 8"),
        ({"data_type": 1, "dims": [2**20, 2**20], "float_data": [1]}, "contradicts"),
        ({"data_type": onnx.TensorProto.INT4, "dims": [2**40], "int32_data": [1]}, "contradicts"),
        ({"data_type": onnx.TensorProto.STRING, "dims": [2], "string_data": [b"a"]}, "contradicts"),
        ({"data_type": 1, "dims": [-2]}, "impossible shape"),
        ({"data_type": 1, "dims": [0, 2**62, 2**62]}, "impossible shape"),
        ({"data_type": 999, "dims": [0]}, "element type 999"),
    ],
)
def test_tensors_that_contradict_their_data(fields, message, tmp_path):
    model = parse()
    model.graph.initializer[0].CopyFrom(onnx.TensorProto(name="w", **fields))
    onnx.save(model, tmp_path / "m.onnx")
    refused(tmp_path / "m.onnx", message)


def test_sparse_indices_out_of_range():
    model = parse("g (float[2] x) => (float[2] y) { y = Add(x, w) }")
    values, indices = helper.make_tensor("w", 1, [1], [3]), helper.make_tensor("i", 7, [1], [2])
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [2]))
    refused(model, "indices of the sparse tensor 'w'")


@pytest.fixture
def external(tmp_path):
    (tmp_path / "inner").mkdir()
    return save_external(weighted(), tmp_path / "inner" / "m.onnx")


def set_entry(path, key, value):
    model = onnx.load(path, load_external_data=False)
    next(entry for entry in model.graph.initializer[0].external_data if entry.key == key).value = value
    path.write_bytes(model.SerializeToString())


def test_external_data_that_is_absent_or_short(external):
    refused(onnx.load(external, load_external_data=False), "pass the model's path")
    data = external.with_name("weights.bin")
    data.write_bytes(bytes(100))
    refused(external, "has 100 bytes, but tensor 'w' ends at 4096")
    data.write_bytes(LFS_POINTER)
    refused(external, "'weights.bin' is a Git LFS pointer")
    data.unlink()
    refused(external, "'weights.bin' is missing")
    data.symlink_to(data)
    refused(external, "'weights.bin' is missing")


def test_external_data_outside_the_folder(external, tmp_path):
    outside = external.with_name("weights.bin").rename(tmp_path / "weights.bin")
    external.with_name("weights.bin").symlink_to(outside)
    for location in ("weights.bin", "../weights.bin", str(outside)):
        set_entry(external, "location", location)
        refused(external, "outside the model's folder")


@pytest.mark.parametrize(("key", "value"), [("offset", "-4"), ("length", "9" * 5000), ("location", "a\0b")], ids=len)
def test_malformed_external_entries(external, key, value):
    set_entry(external, key, value)
    refused(external, "malformed")


def nested_ifs(depth):
    """Built without parsing, which has a limit of its own."""
    model = parse("g (bool c, float[1] x) => (float[1] y0) {}")
    graph = model.graph
    for level in range(depth):
        node = graph.node.add(op_type="If", input=["c"], output=[f"y{level}"])
        other, graph = (node.attribute.add(name=f"{side}_branch", type=5).g for side in ("else", "then"))
        other.node.add(op_type="Relu", input=["x"], output=[f"y{level + 1}"])
        for branch in (other, graph):
            branch.name = "branch"
            branch.output.append(helper.make_tensor_value_info(f"y{level + 1}", 1, [1]))
    graph.node.add(op_type="Neg", input=["x"], output=[f"y{depth}"])
    return model


def test_nesting_up_to_the_limit_works(tmp_path):
    onnx.save(optimize(nested_ifs(limits.NESTED_GRAPHS)).to_proto(), tmp_path / "m.onnx")
    assert Session(tmp_path / "m.onnx").run(None, {"c": np.array(True), "x": np.float32([2])}) == [-2]


@pytest.mark.parametrize("depth", [limits.NESTED_GRAPHS + 1, 500])
def test_deeper_nesting_is_refused(depth, tmp_path):
    (tmp_path / "m.onnx").write_bytes(nested_ifs(depth).SerializeToString())
    refused(tmp_path / "m.onnx", "deeper than the limit of 30")
    refused(nested_ifs(depth), "deeper than the limit of 30")


def chain_of_calls(length, body, last="o = Neg(i)"):
    bodies = [*(body.format(next=f"c.F{index + 1}") for index in range(length - 1)), last]
    header = '<domain: "c", opset_import: ["": 21, "c": 1]>'
    functions = "\n".join(f"{header} F{index}(i) => (o) {{ {text} }}" for index, text in enumerate(bodies))
    return parse(f"g (float[1] x) => (float[1] y) {{ y = c.F0(x) }}\n{functions}")


def test_limits_on_functions():
    deepest = chain_of_calls(limits.NESTED_CALLS, "o = {next}(i)")
    assert [node.op for node in optimize(deepest).graph.nodes] == ["Neg"]
    refused(chain_of_calls(2000, "o = {next}(i)"), "deeper than the limit of 64")
    refused(chain_of_calls(3, "o = {next}(i)", last="o = c.F1(i)"), "'F1' is recursive")
    refused(chain_of_calls(50, "t = {next}(i)  o = {next}(t)"), "expand past the limit")


@pytest.mark.parametrize(
    ("call", "message"), [("c.F<a=0.5>()", "lacks its input 0"), ("c.F<a=[1,2]>(x)", "another type for its attribute")]
)
def test_calls_that_do_not_fit_their_function(call, message):
    model = parse(f"""g (float[2] x) => (float[2] y) {{ y = {call} }}
        <domain: "c", opset_import: ["": 21]> F<a>(i) => (o) {{ o = LeakyRelu<alpha: float = @a>(i) }}""")
    with pytest.raises(OnnxOptError, match=message):
        optimize(model)


@pytest.mark.parametrize(
    ("name", "start", "message"),
    [
        ("m.ort", b"\x14\0\0\0ORTM", "ORT format"),
        ("m.tflite", b"\x1c\0\0\0TFL3", "TensorFlow Lite"),
        ("m.pt", b"PK\x03\x04" + bytes(26) + b"archive/data.pkl", "PyTorch checkpoint"),
        ("m.onnx", b'\x40\0\0\0\0\0\0\0{"w"', "safetensors"),
        ("m.onnx", b"GGUF\x03", "GGUF"),
        ("m.onnx", b"\x1f\x8b\x08", "gzip"),
        ("m.onnx", b"model.onnx" + bytes(247) + b"ustar", "tar archive"),
        ("m.engine", b"ftrt", "TensorRT"),
        ("m.pb", b"\x0a\x03\x0a\x01x", "TensorFlow graph"),
    ],
)
def test_other_formats_are_named(tmp_path, name, start, message):
    (tmp_path / name).write_bytes(start)
    refused(tmp_path / name, f"is not an ONNX model but .*{message}")
