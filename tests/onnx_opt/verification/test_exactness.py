"""The judge's integer products are exact on any CPU."""

import itertools

import numpy as np
import pytest

from onnx_opt import load
from onnx_opt.verification.engines import run_once
from tests.judge import one_node


@pytest.mark.parametrize(("a_type", "b_type"), itertools.product([np.int8, np.uint8], repeat=2))
@pytest.mark.parametrize("zero", [None, 3])
def test_the_largest_codes_do_not_saturate(a_type, b_type, zero):
    a = np.full((4, 64), np.iinfo(a_type).max, a_type)
    b = np.tile(np.array([np.iinfo(b_type).min, np.iinfo(b_type).max], b_type), (64, 8))
    expected = (a.astype(np.int32) - (zero or 0)) @ b.astype(np.int32)
    model, feed = one_node("MatMulInteger", {"x": a, "w": b, "z": zero and a_type(zero)}, expected)
    np.testing.assert_array_equal(run_once("onnxruntime", load(model), feed)["y"], expected)
