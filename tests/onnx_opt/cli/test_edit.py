import os

import numpy as np
import onnx
import pytest

from tests.judge import run_onnxruntime
from tests.small_models import parse

CLASSIFIER = """g (float[1,3,4,4] x) => (float[1,6] logits) <int64[2] flat = {1, 6}>
    { t = Conv<pads=[1,1,1,1]>(x, w)  pooled = GlobalMaxPool(t)  logits = Reshape(pooled, flat) }"""


def test_one_command_makes_a_classifier_take_photos_at_any_batch(cli):
    rng = np.random.default_rng(0)
    model = parse(CLASSIFIER)
    model.graph.initializer.append(onnx.numpy_helper.from_array(rng.standard_normal((6, 3, 3, 3), np.float32), "w"))
    onnx.save(model, "model.onnx")
    photos = rng.integers(0, 256, (5, 4, 4, 3), np.uint8)
    np.savez("feed.npz", photo=photos)
    facts = cli(
        "edit model.onnx -o out.onnx --batch N --uint8 --channels-last --scale 1/255 --std 0.25 --expose pooled "
        "--softmax --top-k 2 --rename x=photo --metadata a=b=c --verify --inputs feed.npz --json --mean",
        "[0.4, 0.5, 0.6]",
    ).json
    assert facts["inputs"] == [{"name": "photo", "type": "tensor(uint8)", "shape": ["N", 4, 4, 3]}]
    assert [each["name"] for each in facts["outputs"]] == ["scores", "labels", "pooled"]
    assert len(facts["verification"]) == 7
    assert facts["verification"][0]["edit"] == "the batch"
    prepared = ((photos / 255 - [0.4, 0.5, 0.6]) / 0.25).astype(np.float32).transpose(0, 3, 1, 2)
    logits = np.vstack([run_onnxruntime(model, {"x": each[None]})[0] for each in prepared])
    assert run_onnxruntime("out.onnx", {"photo": photos})[1].tolist() == np.argsort(-logits)[:, :2].tolist()
    assert onnx.load("out.onnx").metadata_props[0].value == "b=c"


def test_join(cli):
    assert "Verified joining" in cli("join model.onnx model.onnx -o out.onnx --connect y=x --verify").out
    assert run_onnxruntime("out.onnx", {"x": np.float32([[1, -5]])})[0].tolist() == [[3, 2]]


@pytest.mark.parametrize(
    ("flags", "code"),
    [
        ("", 2),
        ("--mean a", 2),
        ("--scale 1/0", 2),
        ("--rename x", 2),
        ("--nms yolov8 --softmax", 2),
        ("--softmax --max-detections 3", 2),
        ("--uint8", 1),
    ],
)
def test_a_bad_edit_writes_nothing(cli, flags, code):
    cli(f"edit model.onnx -o out.onnx {flags}", code=code)
    assert not os.path.exists("out.onnx")
