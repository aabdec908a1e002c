import numpy as np
import onnx
import pytest

from onnx_opt import OnnxOptError, backend
from tests.rewriter.ops.differential import parse

MODEL = parse("g (float[1] a, float[1] b) => (float[1] y) { y = Sub(a, b) }")
A, B = np.float32([5]), np.float32([2])


def test_inputs_and_outputs_go_by_position_or_name():
    assert backend.run_model(MODEL, [A, B])["y"] == backend.prepare(MODEL).run({"b": B, "a": A})[0] == 3
    with pytest.raises(OnnxOptError, match="3 values"):
        backend.run_model(MODEL, [A, B, B])


def test_one_node_runs():
    assert backend.run_node(onnx.helper.make_node("Clip", ["x", "", "top"], ["y"]), [A, B[0]])[0] == 2


def test_what_is_supported():
    assert backend.supports_device("CPU") and not backend.supports_device("TPU")
    assert backend.is_compatible(MODEL)
    assert not backend.is_compatible(parse("g (float[1] x) => (float[1] y) { y = my.Absent(x) }"))
