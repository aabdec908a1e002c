"""What the interpreter remembers between runs must never show in a result."""

import weakref

import numpy as np
import onnx
import pytest

import onnx_opt
from onnx_opt.rewriter.inference import infer_graph
from onnx_opt.runtime.cpu import calls
from onnx_opt.runtime.cpu.interpreter import Interpreter
from tests.judge import assert_same, one_node, onnxruntime_session
from tests.rewriter.ops.differential import floats, parse

VIEWS = """g (float[N,M] x, int64[1] end, int64[2] sizes) => (float[] a, float[] b, float[] c, float[] d, float[] e)
    <int64[1] zero = {0}, int64[1] one = {1}, int64[1] last = {-1}> {
    a = Slice(x, zero, end, one)
    b = Reshape(x, sizes)
    c, d = Split<axis=1, num_outputs=2>(x)
    cut = Slice(x, one, last)  turned = Transpose(cut)  e = Unsqueeze(turned, one) }"""


def test_views_follow_each_runs_shapes_and_arguments():
    ours = onnx_opt.Session(parse(VIEWS))
    theirs = onnxruntime_session(parse(VIEWS))
    rng = np.random.default_rng(0)
    for seed in range(300):
        rows, columns = rng.integers(2, 12, 2)
        sizes = [[-1, 1], [0, -1], [columns, rows]][seed % 3]
        feed = {"x": floats(rows, columns, seed=seed), "end": rng.integers(-2, 3, 1), "sizes": np.int64(sizes)}
        assert_same(ours.run(None, feed), theirs.run(None, feed), 0)
    with pytest.raises(onnx_opt.OnnxOptError, match="Reshape"):
        ours.run(None, feed | {"sizes": np.int64([13, 13])})


def test_a_subgraphs_values_are_freed_at_their_last_use():
    model = onnx_opt.load(
        parse("""g (float[2] x, bool c) => (float[2] y) {
        chosen = If(c) <then_branch = t () => (float[2] a) { a = Neg(x) }, else_branch = e () => (float[2] b)
            { b = Abs(x) }>
        next = Exp(chosen)  y = Add(next, x) }""")
    )
    infer_graph(model.graph)
    seen = {}
    alive_at_the_end = []

    def observe(tensor, value):
        if tensor.name == "y":
            alive_at_the_end.extend(name for name, reference in seen.items() if reference() is not None)
        seen[tensor.name] = weakref.ref(value)

    Interpreter(model.graph).run(dict(zip(model.graph.inputs, [floats(2), np.array(True)], strict=True)), observe)
    assert list(seen) == ["a", "chosen", "next", "y"]
    assert alive_at_the_end == ["next"]


@pytest.mark.parametrize("room", [0, 2**20])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_packed_weights_give_the_same_product_on_every_run(room, bits, monkeypatch):
    monkeypatch.setattr(calls, "_UNPACKED_BYTES", room)
    model = parse(
        f"""g (float[N,40] a) => (float[N,5] y)
        {{ y = com.microsoft.MatMulNBits<K=40, N=5, bits={bits}, block_size=16>(a, b, scales, zeros, "", bias) }}"""
    )
    model.opset_import.add(domain="com.microsoft", version=1)
    rng = np.random.default_rng(bits)
    weights = {
        "b": rng.integers(0, 256, (5, 3, 2 * bits), np.uint8),
        "scales": floats(5, 3),
        "zeros": rng.integers(0, 256, (5, -(-3 * bits // 8)), np.uint8),
        "bias": floats(5),
    }
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    ours = onnx_opt.Session(model)
    for rows in (1, 3, 2):
        feed = {"a": floats(rows, 40, seed=rows)}
        assert_same(ours.run(None, feed), onnxruntime_session(model).run(None, feed))


@pytest.mark.parametrize("seed", range(60))
def test_small_convolutions_follow_each_runs_shape(seed):
    rng = np.random.default_rng(seed)
    rank = 1 + seed % 3
    group, inputs, filters = rng.integers(1, 4, 3).tolist()
    kernel, strides, dilations = rng.integers(1, [[4], [3], [3]], (3, rank)).tolist()
    pads = (rng.integers(0, 3, 2 * rank) * (seed % 2)).tolist()
    weights = {"w": floats(group * filters, inputs, *kernel), "b": floats(group * filters) if seed % 5 else None}
    x = floats(1, group * inputs, *[5] * rank)
    shapes = {"x": ["N", group * inputs, *[None] * rank]}
    window = {"group": group, "strides": strides, "dilations": dilations, "pads": pads}
    model, _ = one_node("Conv", {"x": x, **weights}, x, shapes=shapes, **window)
    ours = onnx_opt.Session(model)
    theirs = onnxruntime_session(model)
    for run in range(8):
        feed = {"x": floats(*rng.integers(5, 8, rank), group * inputs, 1 + (run == 3), seed=run).T}
        assert_same(ours.run(None, feed), theirs.run(None, feed))
