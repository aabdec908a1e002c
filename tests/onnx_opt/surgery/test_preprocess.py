"""A preprocessed model on pixels gives what the original gives on `(pixels * scale - mean) / std`."""

import numpy as np
import onnx
import onnxruntime
import pytest

from onnx_opt import MismatchError, OnnxOptError, surgery
from onnx_opt.passes.surgery import preprocessing
from tests.judge import assert_same, operators, run_onnxruntime
from tests.small_models import parse

MEAN = [0.485, 0.456, 0.406]
STD = [0.229, 0.224, 0.225]
PHOTO = {"uint8": True, "channels_last": True, "mean": MEAN, "std": STD}
PADS = "int64[8] p = {0,0,1,1,0,0,1,1}"


def network(body, *, shape="N,3,8,8", constants="", element="float", opset=18):
    model = parse(f"g ({element}[{shape}] x) => ({element}[?,?,?,?] y) <{constants}> {{ {body} }}", opset=opset)
    rng = np.random.default_rng(0)
    dtype = np.float16 if element == "float16" else np.float32
    for name, size in {"w": (4, 3, 3, 3), "b": (4,), "d": (3, 1, 3, 3)}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(rng.normal(size=size).astype(dtype), name))
    return model


def agree(model, *, is_channels_last=False, tolerance=1e-5, **options):
    """Returns the operators of the edited model."""
    edited = surgery.preprocess(model, verify=True, **options).to_proto()
    onnx.checker.check_model(edited, full_check=True)
    photo = np.random.default_rng(1).integers(0, 256, (2, 8, 8, 3), np.uint8)
    prepared = photo * options.get("scale", 1 / 255 if options.get("uint8") else 1) - options.get("mean", 0.0)
    prepared = prepared / options.get("std", 1)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(model.graph.input[0].type.tensor_type.elem_type)
    expected = run_onnxruntime(
        model, {"x": (prepared if is_channels_last else prepared.transpose(0, 3, 1, 2)).astype(dtype)}
    )
    pixels = photo[..., ::-1] if options.get("bgr") else photo
    pixels = pixels if options.get("channels_last") or is_channels_last else pixels.transpose(0, 3, 1, 2)
    feed = {"x": pixels.astype(np.uint8 if options.get("uint8") else dtype)}
    assert_same(run_onnxruntime(edited, feed), expected, tolerance)
    assert_same(onnxruntime.InferenceSession(edited.SerializeToString()).run(None, feed), expected, tolerance)
    return " ".join(operators(edited))


@pytest.mark.parametrize(
    ("body", "constants", "expected"),
    [
        ("y = Conv(x, w, b)", "", "Conv"),
        ("y = Conv(x, w)", "", "Conv"),
        ("y = Conv<pads=[1,1,1,1]>(x, w, b)", "", "Sub Conv"),
        ("y = Conv<pads=[0,0,0,1]>(x, w, b)", "", "Sub Conv"),
        ('y = Conv<auto_pad="SAME_UPPER">(x, w)', "", "Sub Conv"),
        ("t = Pad(x, p)  y = Conv(t, w)", PADS, "Sub Pad Conv"),
        ('t = Pad<mode="reflect">(x, p)  y = Conv(t, w)', PADS, "Pad Conv"),
        ("t = Pad(x, p, v)  y = Conv(t, w)", PADS + ", float v = {1}", "Gather Sub Mul Pad Conv"),
        ("t = Conv(x, w)  u = Conv(x, w, b)  y = Add(t, u)", "", "Conv Conv Add"),
        ("t = Relu(x)  u = Conv(t, w)  v = Conv(x, w)  y = Add(u, v)", "", "Gather Sub Mul Relu Conv Conv Add"),
        ("y = Conv<group=3>(x, d)", "", "Gather Sub Mul Conv"),
        ("v = Neg(w)  y = Conv(x, v)", "", "Gather Sub Mul Neg Conv"),
        ("y = Relu(x)", "", "Gather Sub Mul Relu"),
    ],
)
def test_steps_fold_only_where_that_is_exact(body, constants, expected):
    assert agree(network(body, constants=constants), bgr=True, **PHOTO) == f"Cast Transpose {expected}"


def test_a_shared_weight_keeps_its_value_for_its_other_reader():
    model = network(
        "t = Conv(x, w)  u = Slice(t, s, e, a)  y = Conv(u, w)",
        constants="int64[1] s = {0}, int64[1] e = {3}, int64[1] a = {1}",
    )
    assert agree(model, **PHOTO) == "Cast Transpose Conv Slice Conv"


@pytest.mark.parametrize("seed", range(24))
def test_any_choice_of_steps(seed):
    rng = np.random.default_rng(seed)
    options = {name: bool(rng.integers(2)) for name in ("uint8", "channels_last", "bgr")}
    options |= {name: rng.uniform(0.2, 1, rng.choice([1, 3])).tolist() for name in ("mean", "std") if rng.integers(3)}
    pads = seed % 2
    agree(network(f"y = Conv<pads=[{pads},0,0,0]>(x, w, b)", opset=int(rng.choice([9, 13, 21]))), **options)


def test_a_model_that_has_its_channels_last():
    model = network("t = Transpose<perm=[0,3,1,2]>(x)  y = Conv(t, w)", shape="N,8,8,3")
    assert agree(model, is_channels_last=True, bgr=True, **PHOTO) == "Cast Transpose Conv"


def test_half_precision_weights_are_left_alone():
    model = network("y = Conv(x, w)", element="float16")
    assert agree(model, tolerance=2e-3, **PHOTO) == "Cast Transpose Sub Mul Cast Conv"


def test_a_mean_far_from_zero_is_not_folded():
    assert agree(network("y = Conv(x, w)"), mean=1e4, std=2) == "Sub Conv"


def test_the_image_keeps_its_name_and_place_among_the_inputs():
    model = parse("g (float[1] k, float[N,3,H,W] x) => (float[N,3,H,W] y) { y = Mul(x, k) }")
    onnx.helper.set_model_props(model, {"author": "me"})
    edited = surgery.preprocess(model, verify=True, **PHOTO).to_proto()
    assert [onnx.helper.printable_value_info(each) for each in edited.graph.input] == [
        "%k[FLOAT, 1]",
        "%x[UINT8, NxHxWx3]",
    ]
    assert (edited.graph.name, edited.metadata_props) == ("g", model.metadata_props)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ("N,3,8,8", {"uint8": True, "mean": [123.7, 116.3, 103.5]}, "give the scale 1"),
        ("N,3,8,8", {"mean": [1, 2]}, "has 3 channels"),
        ("N,3,8,8", {"mean": [1, 2, 3], "std": [1, 2]}, "3 means and 2 deviations"),
        ("N,3,8,8", {"scale": 1e-320, "mean": 1}, "range of float32"),
        ("N,3,8,8", {"std": 0}, "positive"),
        ("N,3,8,8", {"mean": float("nan")}, "finite"),
        ("N,3,8,8", {"mean": "1,2,3"}, "is no mean"),
        ("N,3,8,8", {"input": "z"}, "no input 'z'"),
        ("N,1,8,8", {"bgr": True}, "3 channels"),
        ("N,C,H,W", {"uint8": True}, "which axis"),
        ("N,3,8,3", {"uint8": True}, "which axis"),
        ("N,8", {"uint8": True}, "rank 3 or 4"),
    ],
)
def test_what_is_unclear_is_refused(shape, options, message):
    with pytest.raises(OnnxOptError, match=message):
        surgery.preprocess(network("y = Relu(x)", shape=shape), **options)


def test_verify_catches_a_mean_folded_past_padding(monkeypatch):
    find = preprocessing._convolutions
    monkeypatch.setattr(preprocessing, "_convolutions", lambda *a, **k: dict.fromkeys(find(*a, **k), False))
    with pytest.raises(MismatchError):
        surgery.preprocess(network("y = Conv<pads=[1,1,1,1]>(x, w)"), verify=True, **PHOTO)


def test_verify_catches_wrong_steps(monkeypatch):
    plan = preprocessing.plan_steps
    monkeypatch.setattr(preprocessing, "plan_steps", lambda *a, **k: plan(*a, **k | {"bgr": False}))
    with pytest.raises(MismatchError, match="after preprocessing"):
        surgery.preprocess(network("y = Conv(x, w)"), bgr=True, verify=True, **PHOTO)
