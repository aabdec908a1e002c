"""Loading and saving loses nothing."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from onnx_opt import OnnxOptError, Session, load, optimize, save
from tests.small_models import parse, save_external, stored_fill, weighted

TEXTS = {
    "omitted input": "g (float[2] x, float m) => (float[2] y) { y = Clip(x, , m) }",
    "unused node output": "g (float[3] x) => (float[1] y) { a, y, b = Split<num_outputs=3>(x) }",
    "overridable weight": "g (float[2] x, float[2] w = {1,2}) => (float[2] y) { y = Add(x, w) }",
    "unknown operator": "g (float[2] x) => (float[2] y) { y = Plugin<level=3>(x) }",
    "overloads": """g (float[2] x) => (float[2] y) { t = c.F:p<a=0.5>(x)\n y = c.F:q(t) }
        <domain: "c", overload: "p", opset_import: ["": 21]> F<a>(i) => (o) { o = LeakyRelu<alpha: float = @a>(i) }
        <domain: "c", overload: "q", opset_import: ["": 21]> F(i) => (o) { o = Neg(i) }""",
    "shadowed weight": """g (bool c, float[2] x) => (float[2] y) <float[2] w = {1,2}> { t = Add(x, w)
        y = If(c) <then_branch = a () => (float[2] o) <float[2] w = {7,8}> { o = Add(t, w) },
                   else_branch = b () => (float[2] o) { o = Sub(t, w) }> }""",
    **{
        kind: f"g ({kind} x) => ({kind} y) {{ y = Identity(x) }}"
        for kind in ("float", "float[]", "seq(seq(float[2]))", "optional(float[2])", "seq(map(int64,float))")
    },
}


def content(message):
    """Plain data, in which it does not matter how a tensor is encoded."""
    fields = {}
    for field, value in message.ListFields():
        if field.message_type:
            value = content(value) if hasattr(value, "ListFields") else [content(item) for item in value]
        if value != "" and not field.name.endswith("_data") and field.name != "data_location":
            fields[field.name] = value if isinstance(value, str | bytes | int | float | dict) else list(value)
    if isinstance(message, onnx.TensorProto):
        fields["values"] = repr(numpy_helper.to_array(message).tolist())
    return fields


def assert_survives(model, folder, name="model.onnx"):
    onnx.save(model, folder / "given.onnx")
    save(load(folder / "given.onnx"), folder / name)
    assert content(load(folder / name).to_proto()) == content(model)


def sparse_tensor(count=1):
    values, indices = np.full(count, 3, np.float32), np.arange(count) + 1
    return helper.make_sparse_tensor(
        numpy_helper.from_array(values, "w"), numpy_helper.from_array(indices), [count + 1]
    )


@pytest.mark.parametrize("name", TEXTS)
def test_graphs(name, tmp_path):
    assert_survives(parse(TEXTS[name]), tmp_path)


def test_metadata(tmp_path):
    model = parse()
    graph = model.graph
    model.producer_name, model.domain, model.model_version = "p", "d", 3
    for part in (model, graph, graph.node[0], graph.input[0], graph.initializer[0]):
        part.doc_string = "text"
        part.metadata_props.add(key="k", value="v")
    graph.quantization_annotation.add(tensor_name="sum")
    assert_survives(model, tmp_path)


def test_sparse_weights_and_unusual_attributes(tmp_path):
    model = parse()
    del model.graph.initializer[:]
    model.graph.sparse_initializer.append(sparse_tensor())
    node = model.graph.node[1]
    node.domain = "c"
    values = {"raw": b"\xff\x00", "kind": helper.make_tensor_type_proto(1, [2]), "sparse": sparse_tensor()}
    node.attribute.extend(helper.make_attribute(key, value) for key, value in values.items())
    node.attribute.add(name="none", type=onnx.AttributeProto.INTS)
    assert_survives(model, tmp_path)


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fnuz", "float8_e8m0fnu", "int4", "float4_e2m1fn", "str"])
def test_element_types(name, tmp_path):
    array = np.array(["a", "bc", "é"], object) if name == "str" else np.ones(3).astype(getattr(ml_dtypes, name))
    model = parse("g () => (float[3] y) { y = Identity(w) }", opset=24)
    model.graph.initializer.append(numpy_helper.from_array(array, "w"))
    model.graph.output[0].type.tensor_type.elem_type = model.graph.initializer[0].data_type
    assert_survives(model, tmp_path)


@pytest.mark.parametrize("name", ["m.onnxtxt", "m.textproto", "m.json", "a modèle.ONNX"])
def test_the_name_chooses_the_format(name, tmp_path):
    assert_survives(parse(), tmp_path, name)
    assert (b"graph" in (data := (tmp_path / name).read_bytes()) or b"=>" in data) == name.startswith("m.")


@pytest.mark.parametrize("name", ["m.onnxtxt", "m.textproto", "m.json"])
def test_text_as_windows_saves_it(name, tmp_path):
    path = tmp_path / name
    save(parse(), path)
    path.write_text(path.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    assert content(load(path).to_proto()) == content(parse())


@pytest.mark.parametrize("kind", ["sparse", "int4"])
def test_what_onnxtxt_would_lose_is_refused(kind, tmp_path):
    model = parse("g () => (float[2] y) { y = Cast<to=1>(w) }")
    if kind == "sparse":
        model.graph.sparse_initializer.append(sparse_tensor())
    else:
        model.graph.initializer.append(numpy_helper.from_array(np.ones(2, ml_dtypes.int4), "w"))
    with pytest.raises(OnnxOptError, match="cannot hold this model"):
        save(model, tmp_path / "m.onnxtxt")
    assert_survives(model, tmp_path, "m.textproto")


def test_prose_and_strings_need_not_be_utf8():
    model = parse('g () => (string[1] y) <string[1] w = {"cafX"}> { [cafX] y = Identity(w) }')
    model.doc_string = model.graph.doc_string = model.graph.node[0].doc_string = "cafX"
    saved = load(onnx.ModelProto.FromString(model.SerializeToString().replace(b"cafX", b"caf\xe9"))).to_proto()
    assert saved.doc_string == saved.graph.doc_string == "caf\ufffd"
    assert saved.graph.initializer[0].string_data == [b"caf\xe9"]


def test_minus_one_is_any_size():
    model = optimize(parse("g (float[-1,-1] x) => (int64[2] y) { y = Shape(x) }"))
    assert Session(model).run(None, {"x": np.zeros((2, 5), np.float32)})[0].tolist() == [2, 5]


def test_external_attributes_in_graphs_and_functions_travel(tmp_path):
    model = parse("""g (float[300] x) => (float[300] y) {
        k = Constant<value = float[1] {0}>()  t = c.F(x)  y = Add(t, k) }
        <domain: "c", opset_import: ["": 21]> F(i) => (o) { k = Constant<value = float[1] {0}>()  o = Mul(i, k) }""")
    for node in (model.graph.node[0], model.functions[0].node[0]):
        node.attribute[0].t.CopyFrom(numpy_helper.from_array(np.full(300, 2, np.float32)))
    source = save_external(model, tmp_path / "in.onnx", convert_attribute=True)
    save(source, tmp_path / "out.onnx")
    (tmp_path / "weights.bin").unlink()
    assert (tmp_path / "out.onnx.data").stat().st_size == 1200
    assert set(Session(tmp_path / "out.onnx").run(None, {"x": np.ones(300, np.float32)})[0]) == {4}


def test_external_sparse_values_travel(tmp_path):
    model = parse("g (float[301] x) => (float[301] y) { y = Add(x, w) }")
    model.graph.sparse_initializer.append(sparse_tensor(300))
    values = model.graph.sparse_initializer[0].values
    (tmp_path / "sparse.bin").write_bytes(values.raw_data)
    onnx.external_data_helper.set_external_data(values, "sparse.bin")
    values.ClearField("raw_data")
    (tmp_path / "in.onnx").write_bytes(model.SerializeToString())
    save(tmp_path / "in.onnx", tmp_path / "out.onnx")
    (tmp_path / "sparse.bin").unlink()
    assert Session(tmp_path / "out.onnx").run(None, {"x": np.zeros(301, np.float32)})[0].tolist() == [0] + [3] * 300


def test_a_download_cache_of_links(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "0a1b"
    snapshot.mkdir(parents=True)
    blobs.mkdir()
    save_external(weighted(3), snapshot / "model.onnx", "model.onnx_data")
    for number, file in enumerate(sorted(snapshot.iterdir())):
        file.symlink_to(f"../../blobs/{file.rename(blobs / str(number)).name}")
    stored = {blob: blob.read_bytes() for blob in blobs.iterdir()}
    save(optimize(snapshot / "model.onnx"), snapshot / "model.onnx")
    assert stored_fill(snapshot / "model.onnx") == 3
    assert {blob: blob.read_bytes() for blob in blobs.iterdir()} == stored


def test_one_file_for_each_tensor_holds_no_descriptor_open(tmp_path):
    resource = pytest.importorskip("resource")
    model = parse(f"g () => (float[2] y) {{ y = Sum({', '.join(f'w{i}' for i in range(300))}) }}")
    model.graph.initializer.extend(numpy_helper.from_array(np.ones(2, np.float32), f"w{i}") for i in range(300))
    save_external(model, tmp_path / "m.onnx", None, all_tensors_to_one_file=False, size_threshold=0)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        assert Session(tmp_path / "m.onnx").run(None, {})[0].tolist() == [300, 300]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
