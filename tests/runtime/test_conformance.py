"""ONNX's own operator tests. The copies in which functions are already expanded are left out, for speed."""

import re
import warnings

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

from onnx_opt import backend
from onnx_opt.rewriter.errors import UnsupportedError
from onnx_opt.rewriter.ir import dtypes

LEFT_OUT = re.compile("expanded|bernoulli|random|training_dropout")  # the last three depend on a generator
# onnx 1.24 corrected the expected values of these, to what its text and ONNX Runtime say.
WRONG_BEFORE_1_24 = re.compile("resize_downsample_scales_.*_align_corners|maxunpool_export_with_output_shape")
REFUSED = {
    # Operators for training.
    *("test_adagrad", "test_adagrad_multiple", "test_adam", "test_adam_multiple"),
    *("test_momentum", "test_momentum_multiple", "test_nesterov_momentum"),
    # ONNX's own releases disagree on the result.
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
    # Operators that have no definition here.
    *(f"test_dequantizepacked_{name}" for name in ("q4_0", "q5_1", "iq4_nl_float16", "mxfp4", "empty")),
    *(f"test_image_decoder_decode_jpeg_{colors}" for colors in ("rgb", "bgr", "grayscale")),
    *(f"test_image_decoder_decode_{kind}_rgb" for kind in ("jpeg2k", "bmp", "png", "tiff", "webp", "pnm")),
}
LEAST_TOLERANCES = {"bfloat16": (2**-6, 1e-2), "float16": (2**-9, 1e-3)}


def plain(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def matches(got, want, case):
    if want is None or got is None:
        return got is want
    if isinstance(want, list | tuple):
        return len(got) == len(want) and all(matches(a, b, case) for a, b in zip(got, want, strict=True))
    want = np.asarray(plain(want))
    if got.shape != want.shape or got.dtype != (object if want.dtype.kind == "U" else want.dtype):
        return False
    if not dtypes.is_float(want.dtype):
        return got.tolist() == want.tolist()
    rtol, atol = map(max, (case.rtol, case.atol), LEAST_TOLERANCES.get(want.dtype.name, (0, 1e-6)))
    return np.allclose(got.astype(float), want.astype(float), rtol, atol, equal_nan=True)


def test_no_result_is_wrong_and_only_the_listed_are_refused():
    with warnings.catch_warnings(action="ignore"):
        cases = [case for case in load_model_tests(kind="node") if not LEFT_OUT.search(case.name)]
    if onnx.__version__.startswith("1.23."):
        cases = [case for case in cases if not WRONG_BEFORE_1_24.search(case.name)]
    refused, wrong = [], []
    for case in cases:
        try:
            prepared = backend.prepare(case.model)
            if not all(matches(prepared.run([*map(plain, feed)]), want, case) for feed, want in case.data_sets):
                wrong.append(case.name)
        except UnsupportedError:
            refused.append(case.name)
    assert not wrong
    assert set(refused) == REFUSED & {case.name for case in cases}
