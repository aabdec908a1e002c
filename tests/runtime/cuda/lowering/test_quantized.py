"""What the quantizer writes reaches the kernels that are made for it."""

import pytest

from onnx_opt import Session, quantize
from onnx_opt.passes.quantize.targets import TARGETS
from tests.runtime.cuda.codegen.test_kernels import assert_close
from tests.runtime.cuda.graphs import build
from tests.runtime.cuda.plans import launch_names


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("gpu", ["emulated"], indirect=True)
def test_one_row_streams_the_int4_weights_of_every_target(target, gpu):
    model, feed = build("float[1,256] x | float[256,256] w | y = MatMul(x, w)")
    quantized = quantize(model, scheme="int4", target=target)
    session = Session(quantized, device=gpu, precision="fp16")
    assert_close(session.run(None, feed), Session(quantized).run(None, feed), "fp16")
    assert launch_names(session) == ["few_rows"]
