"""Convolutions and pools whose plain kernels would leave most of the GPU idle."""

import numpy as np
import pytest

from onnx_opt import Session
from tests.judge import run_onnxruntime
from tests.runtime.cuda.codegen.test_kernels import assert_close
from tests.runtime.cuda.emulator import Emulator
from tests.runtime.cuda.graphs import build
from tests.runtime.cuda.lowering.test_launches import launches
from tests.runtime.cuda.plans import for_any_size, launch_names, launches_of, programs_of

CONVOLUTIONS = {
    "groups of four": "float[N,64,5,5] x | float[64,4,3,3] w | y = Conv<group=16, pads=[1,1,1,1]>(x, w)",
    "groups of three": "float[N,24,9] x | float[40,3,3] w | y = Conv<group=8>(x, w)",
    "integer groups": "int8[N,32,5,5] x | int8[16,4,3,3] w | y = ConvInteger<group=8>(x, w)",
    "patches": "float[N,3,9,13] x | float[8,3,4,4] w | y = Conv<strides=[4,4]>(x, w)",
    "frames": "float[N,1,131] x | float[8,1,21] w | y = Conv<strides=[24], pads=[3,9]>(x, w)",
}
POOLS = {
    "overlapping": "float[N,8,11,12] x | | y = MaxPool<kernel_shape=[9,9], pads=[4,3,4,2], dilations=[1,1]>(x)",
    "volume": "float[N,2,7,9,11] x | | y = AveragePool<kernel_shape=[3,9,9], strides=[2,1,3], pads=[1,0,2,1,2,2]>(x)",
    "long": "float[N,2,700] x | | y = AveragePool<kernel_shape=[300], strides=[250], ceil_mode=1>(x)",
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_thin_channels_get_the_tiled_kernel_at_any_batch(name, gpu, monkeypatch):
    monkeypatch.setattr("onnx_opt.runtime.cuda.planning.coverage.tuning_points", lambda stage, *_: [stage.env.hint])
    model, feed = build(CONVOLUTIONS[name])
    session = for_any_size(Session(model, device=gpu, precision="fp16"))
    assert_close(session.run(None, feed), run_onnxruntime(model, feed), "fp16")
    assert "product" in launch_names(session)
    assert not programs_of(session)[-1].notes


@pytest.mark.parametrize("name", ["groups of four", "frames"])
def test_the_library_agrees(name, gpu, monkeypatch):
    monkeypatch.setattr(Emulator, "prefer", "library")
    model, feed = build(CONVOLUTIONS[name].replace("N,", "2,"))
    assert_close(Session(model, device=gpu, precision="fp16").run(None, feed), run_onnxruntime(model, feed), "fp16")


@pytest.mark.parametrize("gpu", ["emulated"], indirect=True)
def test_an_infinity_stays_in_its_group_at_the_default_precision(gpu):
    """Of our own kernels. On a GPU the tuner may choose cuDNN, which makes no such promise."""
    model, feed = build(CONVOLUTIONS["groups of four"].replace("float", "float16").replace("N,", "1,"))
    feed["x"][0, 0] = np.inf
    (y,) = Session(model, device=gpu).run(None, feed)
    assert np.isfinite(y[0, 4:]).all()


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("name", POOLS)
def test_no_thread_takes_a_large_window_alone(name, precision, gpu):
    model, feed = build(POOLS[name])
    session = Session(model, device=gpu, precision=precision)
    assert_close(session.run(None, feed), run_onnxruntime(model, feed), precision)
    assert not any("++at" in launch.source for launch in launches_of(session))


@pytest.mark.parametrize(("columns", "arithmetic"), [(256, "tf32"), (16, "float32")])
def test_a_layer_beyond_float16s_range_keeps_the_tensor_cores(columns, arithmetic, planner):
    found = launches(f"float[64,64] x | float[64,{columns}] w, float k = {{1e-9}} | v = Mul(w, k) y = MatMul(x, v)")
    assert [launch.arithmetic for launch in found if launch.flops] == [arithmetic]


def test_a_convolution_after_a_resize_stays_in_16_bits(planner):
    found = launches(
        "float[1,64,8,8] x | float[4] s = {1,1,2,2}, float[64,64,3,3] w"
        '| t = Resize<mode="linear">(x, , s) y = Conv(t, w)'
    )
    assert [launch.arithmetic for launch in found if launch.flops] == ["16-bit"]
