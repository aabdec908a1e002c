"""Post-processing, names, metadata and joining."""

import numpy as np
import onnx
import onnxruntime
import pytest

import onnx_opt
from onnx_opt import MismatchError, OnnxOptError, surgery
from onnx_opt.passes.surgery import postprocessing
from tests.judge import assert_same, run_onnxruntime
from tests.small_models import parse, save_external, weighted


def passing(shape, *, element="float", opset=18):
    return parse(f"g ({element}[{shape}] x) => ({element}[{shape}] y) {{ y = Abs(x) }}", opset=opset)


def run(model, **feed):
    """The outputs by name, on which ONNX Runtime, with and without its optimizations, and our runtime agree."""
    proto = model.to_proto()
    onnx.checker.check_model(proto, full_check=True)
    outputs = run_onnxruntime(proto, feed)
    assert_same(onnxruntime.InferenceSession(proto.SerializeToString()).run(None, feed), outputs)
    assert_same(onnx_opt.Session(proto).run(None, feed), outputs)
    return {each.name: value.tolist() for each, value in zip(proto.graph.output, outputs, strict=True)}


def signature(model):
    graph = model.to_proto().graph
    return " ".join(onnx.helper.printable_value_info(each) for each in (*graph.input, *graph.output))


@pytest.mark.parametrize("opset", [9, 11, 13, 18, 23])
def test_softmax_and_top_k_along_any_axis(opset):
    x = np.log(np.float32([[[1, 4], [3, 2], [4, 2]]]))
    model = surgery.softmax(passing("N,3,2", opset=opset), axis=1, verify=True)
    np.testing.assert_allclose(run(model, x=x)["probabilities"], np.exp(x) / 8, 1e-6)
    best = run(surgery.top_k(model, 2, axis=1, verify=True), x=x)
    assert best["labels"] == [[[2, 0], [1, 1]]]
    assert model.opset == max(opset, 11)


def test_a_head_takes_its_outputs_place():
    model = parse("g (float[N,3] x) => (float[N,3] scores, float[N,3] b) { scores = Abs(x)  b = Neg(scores) }")
    edited = surgery.top_k(model, 1, output="scores", verify=True)
    assert run(edited, x=np.float32([[1, -3, 2]])) == {"scores": [[3]], "labels": [[1]], "b": [[-1, -3, -2]]}
    assert signature(edited) == "%x[FLOAT, Nx3] %scores[FLOAT, Nx1] %labels[INT64, Nx1] %b[FLOAT, Nx3]"


@pytest.mark.parametrize("opset", [11, 12, 17, 22])
@pytest.mark.parametrize("layout", ["yolov5", "yolov8"])
def test_nms_keeps_the_best_of_each_class_and_pads(layout, opset):
    rows = np.zeros((2, 8, 6), np.float32)
    rows[0, :5] = [
        [10, 10, 4, 4, 0.5, 0.375],  # beaten by the next
        [10, 10.5, 4, 4, 0.75, 0],
        [10, 10, 4, 4, 0, 0.625],  # as near, but of another class
        [30, 30, 2, 6, 0.875, 0],
        [50, 50, 4, 4, 0.125, 0],  # too weak
    ]
    x = rows.transpose(0, 2, 1) if layout == "yolov8" else np.insert(rows * np.float32([1, 1, 1, 1, 2, 2]), 4, 0.5, 2)
    shape = "N,6,A" if layout == "yolov8" else "N,8,7"
    model = surgery.nms(passing(shape, opset=opset), layout, max_detections=9, verify=True)
    found = run(model, x=x)
    assert found["counts"] == [3, 0]
    assert found["labels"] == [[0, 0, 1] + [-1] * 6, [-1] * 9]
    assert found["scores"][0][:4] == [0.875, 0.75, 0.625, 0]
    assert found["boxes"][0][:4] == [[29, 27, 31, 33], [8, 8.5, 12, 12.5], [8, 8, 12, 12], [0, 0, 0, 0]]
    assert run(model, x=0 * x)["counts"] == [0, 0]
    assert "%boxes[FLOAT, Nx9x4] %scores[FLOAT, Nx9] %labels[INT64, Nx9] %counts[INT64, N]" in signature(model)


def test_nms_runs_on_every_device(device):
    model = surgery.nms(passing("N,7,50"), "yolov8", max_detections=20)
    feed = {"x": np.random.default_rng(0).random((2, 7, 50), np.float32)}
    assert_same(onnx_opt.Session(model, device=device).run(None, feed), run_onnxruntime(model, feed))


def test_verify_tries_nms_on_a_crowd_that_the_detector_never_gives(monkeypatch):
    blind = parse("g (float[1,6,90] x) => (float[1,6,90] y) { y = Sub(x, x) }")
    surgery.nms(blind, "yolov8", verify=True)
    monkeypatch.setattr(postprocessing, "_SUPPRESS", postprocessing._SUPPRESS.replace("point_box=1", "point_box=0"))
    with pytest.raises(MismatchError, match="after NMS"):
        surgery.nms(blind, "yolov8", verify=True)


def test_half_precision_outputs():
    model = passing("N,6,90", element="float16")
    assert "%boxes[FLOAT," in signature(surgery.nms(model, "yolov8", verify=True))
    assert "%scores[FLOAT16," in signature(surgery.top_k(surgery.softmax(model, verify=True), 3, verify=True))


def test_names_can_be_swapped_and_taken_from_inner_tensors():
    model = parse(
        """g (float[1] a, float[1] b, float[1] w) => (float[1] y) <float[1] w = {3}>
        { t = Sub(a, b)  y = Mul(t, w) }"""
    )
    renamed = surgery.rename(model, {"a": "b", "b": "a", "y": "t", "w": "gain"}, verify=True)
    assert run(renamed, a=np.float32([1]), b=np.float32([5])) == {"t": [12]}
    assert run(renamed, a=np.float32([1]), b=np.float32([5]), gain=np.float32([1])) == {"t": [4]}


def test_a_tensor_can_be_exposed():
    model = surgery.expose(parse(), ["sum", "y", "sum"], verify=True)
    assert run(model, x=np.float32([[1, -5]])) == {"y": [[2, 0]], "sum": [[2, -3]]}
    assert signature(model).endswith("%sum[FLOAT, Nx2]")


def test_metadata_is_set_replaced_and_removed():
    model = surgery.set_metadata(parse(), {"a": "1", "b": "2"})
    model = surgery.set_metadata(model, {"a": None, "b": "é", "c": ""}, verify=True)
    assert [(entry.key, entry.value) for entry in model.to_proto().metadata_props] == [("b", "é"), ("c", "")]


def test_models_with_the_same_names_and_other_opsets_are_joined():
    first = parse("g (float[N,2] x) => (float[N,1,2] y) { [n] t = Neg(x)  y = Unsqueeze<axes=[1]>(t) }", opset=11)
    second = parse("g (float[B,1,2] x) => (float[B,1,2] y) { [n] t = Abs(x)  y = Add(t, x) }")
    model = surgery.join(first, second, verify=True)
    assert run(model, x=np.float32([[-1, 2]])) == {"y": [[[2, 0]]]}
    assert (signature(model), model.opset) == ("%x[FLOAT, Nx2] %y[FLOAT, Nx1x2]", 21)


def test_what_is_not_connected_stays_and_sizes_are_not_confused():
    first = parse("g (float[N] x, float[1] k) => (float[N] h, float[N] spare) { h = Mul(x, k)  spare = Neg(h) }")
    second = parse(
        """g (float[M] h, float[N] more, float[1] k) => (float[?] y, float[N] z)
        { y = Concat<axis=0>(h, more)  z = Add(more, k) }"""
    )
    model = surgery.join(first, second, verify=True)
    assert signature(model).startswith("%x[FLOAT, N] %k[FLOAT, 1] %more[FLOAT, N_2] %spare[FLOAT, N]")
    outputs = run(onnx_opt.optimize(model), x=np.float32([1]), k=np.float32([2]), more=np.float32([5, 6]))
    assert outputs == {"spare": [-2], "y": [2, 5, 6], "z": [7, 8]}


def test_a_size_that_the_second_model_fixes_stays_fixed():
    assert signature(surgery.join(passing("N,2"), passing("1,2"), verify=True)) == "%x[FLOAT, 1x2] %y[FLOAT, 1x2]"


def test_subgraphs_and_functions_of_one_name_are_joined():
    def model(op):
        return parse(
            f"""g (float[2] x) => (float[2] y) <bool c = {{1}}> {{
                y = If(c) <then_branch = t () => (float[2] a) {{ a = c.F(x) }}, else_branch = e () => (float[2] b)
                    {{ b = Identity(x) }}> }}
            <domain: "c", opset_import: ["": 21]> F (p) => (q) {{ q = {op}(p) }}"""
        )

    assert run(surgery.join(model("Neg"), model("Relu"), verify=True), x=np.float32([1, -2])) == {"y": [0, 2]}


def test_external_weights_of_both_models_are_saved(tmp_path):
    paths = [save_external(weighted(fill), tmp_path / f"{fill}.onnx", f"{fill}.bin") for fill in (1, 2)]
    onnx_opt.save(surgery.join(*paths), tmp_path / "whole.onnx")
    for fill in (1, 2):
        (tmp_path / f"{fill}.bin").unlink()
    (y,) = run_onnxruntime(str(tmp_path / "whole.onnx"), {"x": np.ones((1, 32), np.float32)})
    assert (y == 2048).all()


TWO = parse("g (float[2] x) => (float[2] a, float[2] b) { a = Neg(x)  b = Softmax(x) }")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda: surgery.softmax(TWO), "name one"),
        (lambda: surgery.softmax(TWO, output="b"), "already comes from a Softmax"),
        (lambda: surgery.softmax(passing("2"), axis=1), "no axis 1"),
        (lambda: surgery.softmax(passing("2", element="int64")), "float tensor"),
        (lambda: surgery.top_k(passing("N,3"), 4), "from 1 to 3"),
        (lambda: surgery.nms(passing("1,25200,85"), "yolov8"), "does not fit yolov8"),
        (lambda: surgery.nms(passing("1,84,8400"), "yolov5"), "does not fit yolov5"),
        (lambda: surgery.nms(passing("1,84,8400"), "yolo"), "unknown layout"),
        (lambda: surgery.nms(passing("1,84,8400"), "yolov8", iou_threshold=45), "between 0 and 1"),
        (lambda: surgery.nms(surgery.set_metadata(passing("1,56,8400"), {"task": "pose"}), "yolov8"), "pose model"),
        (lambda: surgery.rename(TWO, {"a": "b"}), "would be named 'b'"),
        (lambda: surgery.rename(TWO, {"c": "d"}), "no input or output 'c'"),
        (lambda: surgery.expose(TWO, ["c"]), "no tensor 'c'"),
        (lambda: surgery.set_metadata(TWO, {"a": 1}), "give text"),
        (lambda: surgery.join(TWO, passing("2")), "connect them by name"),
        (lambda: surgery.join(TWO, passing("3"), connect={"a": "x"}), r"float32\[2\], but"),
        (lambda: surgery.join(TWO, passing("2", element="int64"), connect={"a": "x"}), "is int64"),
        (lambda: surgery.join(TWO, TWO, connect={"a": "x"}), "would be named 'b'"),
    ],
)
def test_what_is_unclear_is_refused(edit, message):
    with pytest.raises(OnnxOptError, match=message):
        edit()
