"""What only a real GPU shows: streams, other libraries' arrays, memory and indices past 32 bits."""

import os
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from models import BUILDERS
from models.llama import SMALL, step_feed
from onnx_opt import OnnxOptError, Session
from tests.judge import assert_same, run_onnxruntime
from tests.runtime.cuda.graphs import build
from tests.runtime.cuda.plans import parse, programs_of

pytestmark = pytest.mark.gpu


NEGATE = "g (float[N] x) => (float[N] y) { y = Neg(x) }"


@pytest.fixture
def cupy():
    import cupy

    return cupy


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("wrap", [lambda array: array, OnlyDLPack])
def test_device_arrays_stay_there_in_the_order_of_the_callers_stream(wrap, cupy):
    session = Session(parse(NEGATE), device="cuda")
    with cupy.cuda.Stream(non_blocking=True):
        x = cupy.zeros(1 << 24, "float32")
        results = []
        for _ in range(20):
            x += 1
            results += session.run(None, {"x": wrap(x)})
        assert all(isinstance(y, cupy.ndarray) for y in results)
        assert [(float(y.min()), float(y.max())) for y in results] == [(-n, -n) for n in range(1, 21)]


def test_a_strided_device_array_is_read_as_it_lies(cupy):
    (y,) = Session(parse(NEGATE), device="cuda").run(None, {"x": cupy.arange(10, dtype="float32")[::-2]})
    assert y.tolist() == [-9, -7, -5, -3, -1]


def test_a_bound_run_allocates_nothing_and_sees_new_inputs(cupy):
    example = BUILDERS["inception"]()
    feed = example.feeds[0]
    bound = Session(example.model, device="cuda").bind({name: np.zeros_like(x) for name, x in feed.items()})
    for name, x in feed.items():
        bound.inputs[name].set(x)

    def refuse(size):
        raise AssertionError(f"{size} bytes were allocated")

    with cupy.cuda.using_allocator(refuse):
        bound.run()
    bound.synchronize()
    assert_same([y.get() for y in bound.outputs.values()], run_onnxruntime(example.model, feed), 1e-4)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_narrow_types_are_exchanged(precision):
    session = Session(parse(NEGATE), device="cuda", precision=precision, keep_io_types=False)
    feed = {"x": np.float32([1, -2.5])}
    bound = session.bind(feed)
    bound.run()
    for y in (session.run(None, feed)[0], bound.outputs["y"].get(), session.run(None, bound.inputs)[0].get()):
        assert (y.dtype.itemsize, y.astype("float32").tolist()) == (2, [-1, 2.5])


def test_a_decoder_keeps_its_cache_on_the_gpu(cupy):
    model = BUILDERS["llama"]().model
    session, text = Session(model, device="cuda"), np.array([[5, 80, 17]])
    tokens, cache = text, []
    for _ in range(8):
        feed = {name: cupy.asarray(x) for name, x in step_feed(SMALL, tokens, cache).items()}
        logits, *cache = session.run(None, feed)
        assert all(isinstance(part, cupy.ndarray) for part in cache)
        tokens = logits[:, -1:].argmax(axis=-1).get()
        text = np.concatenate([text, tokens], axis=1)
    assert_same([part.get() for part in cache], run_onnxruntime(model, step_feed(SMALL, text[:, :-1]))[1:], 1e-4)


def test_running_out_of_memory_leaves_the_session_usable():
    model = parse("g (float[N,1] x, float[1,N] z) => (float[N,N] y) { y = Add(x, z) }")
    session = Session(model, device="cuda")

    def feed(size):
        return {"x": np.ones((size, 1), "float32"), "z": np.ones((1, size), "float32")}

    with pytest.raises(OnnxOptError, match="out of memory"):
        session.run(None, feed(400_000))
    assert session.run(None, feed(2))[0].tolist() == [[2, 2], [2, 2]]


def test_a_spoiled_capture_is_made_again(cupy):
    device, spoiled = Session(parse(NEGATE), device="cuda")._engine.device, []
    x = cupy.ones(4, "uint8")

    def clear():
        if not spoiled:
            spoiled.append(True)
            cupy.cuda.runtime.deviceSynchronize()
        x.data.memset_async(0, 4, cupy.cuda.get_current_stream())

    device.capture([clear])()
    assert x.tolist() == [0] * 4


def test_tensors_past_32_bit_indices(cupy):
    model = parse("g (uint8[N,1] x, uint8[1,M] z) => (uint8[N,M] y) { y = Add(x, z) }")
    x, z = (cupy.arange(size).astype("uint8") for size in (70_001, 65_536))
    (y,) = Session(model, device="cuda").run(None, {"x": x[:, None], "z": z[None]})
    for row in (0, 32_768, 70_000):
        assert (y[row] == x[row] + z).all()


def test_a_gpu_is_chosen_by_index(cupy):
    last = cupy.cuda.runtime.getDeviceCount() - 1
    assert Session(parse(NEGATE), device=f"cuda:{last}").run(None, {"x": np.ones(1, "float32")})[0] == -1
    with pytest.raises(OnnxOptError, match="there is no GPU"):
        Session(parse(NEGATE), device=f"cuda:{last + 1}")


def test_a_run_leaves_no_context_current(cupy):
    from cuda.bindings import driver

    def run():
        session.run(None, {"x": np.ones(5, "float32")})
        return int(driver.cuCtxGetCurrent()[1])

    session = Session(parse(NEGATE), device="cuda")
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(run).result() == 0


def test_more_batches_than_a_grid_has_layers():
    model, feed = build("float[4096,16,8,16] x, float[16,16,16] k | | y = MatMul(x, k)")
    (y,) = Session(model, device="cuda", precision="fp16").run(None, feed)
    np.testing.assert_allclose(y, feed["x"] @ feed["k"], atol=1e-2)


def test_a_launch_that_is_refused_is_not_blamed_on_other_threads():
    session = Session(parse(NEGATE), device="cuda")
    session.run(None, {"x": np.ones(5, "float32")})
    device = session._engine.device
    kernel = next(programs_of(session)[0].every_launch())
    with device.working(), pytest.raises(OnnxOptError, match="cuLaunchKernelEx failed"):
        device.capture([device.kernel_action(kernel, 0, bytes(64))])


def test_large_results_are_the_callers_own_however_many_are_kept():
    session = Session(parse(NEGATE), device="cuda")
    sizes = [*range(20_000, 20_080), 700_001, 6_000_001, 20_000_000]
    kept = [session.run(None, {"x": np.arange(size, dtype="float32")})[0] for size in sizes]
    for size, y in zip(sizes, kept, strict=True):
        np.testing.assert_array_equal(y, -np.arange(size, dtype="float32"))
        y[0] = 1


def test_a_forked_child_keeps_a_result_that_its_parent_drops():
    session = Session(parse(NEGATE), device="cuda")
    (y,) = session.run(None, {"x": np.ones(100_000, "float32")})
    reader, writer = os.pipe()
    with warnings.catch_warnings(action="ignore"):  # of forking with threads
        child = os.fork()
    if not child:
        os.read(reader, 1)
        os._exit(int((y != -1).any()))
    del y
    session.run(None, {"x": np.zeros(100_000, "float32")})
    os.write(writer, b"!")
    assert os.waitpid(child, 0)[1] == 0
