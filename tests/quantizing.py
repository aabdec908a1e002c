"""Small models with the traits that make quantization hard, and a measure of its error."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime

from tests.judge import run_onnxruntime


def build(text, opset=17, **weights):
    """A model from ONNX text. A weight that is given as a shape is drawn at random."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> g {text}')
    rng = np.random.default_rng(0)
    for name, value in weights.items():
        if isinstance(value, tuple):
            fan_in = np.prod(value[1:]) if len(value) > 2 else value[0]
            value = (rng.standard_normal(value) / np.sqrt(fan_in)).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    return model


def normal_feeds(*shape, count=8, seed=1, dtype=np.float32):
    rng = np.random.default_rng(seed)
    return [{"x": rng.standard_normal(shape).astype(dtype)} for _ in range(count)]


def mlp(opset=17):
    body = "[a] p = MatMul(x, w) q = Add(p, b) r = Relu(q) [b] s = MatMul(r, v) y = Add(s, c)"
    return build(
        f"(float[N,L,64] x) => (float[N,L,32] y) {{ {body} }}", opset, w=(64, 96), b=(96,), v=(96, 32), c=(32,)
    )


def residual_cnn():
    """A stem, a pool, a block with a projected skip, a block with a plain one, and a depthwise convolution."""
    body = """
        [stem] a = Conv<pads=[1,1,1,1]>(x, w0, b) r = Relu(a) p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r)
        [c1] c = Conv<pads=[1,1,1,1]>(p, w1, b) d = Relu(c) [c2] e = Conv(d, w2, b) [skip] f = Conv(p, w3, b)
        [add1] g = Add(e, f) h = Relu(g)
        [c3] i = Conv(h, w4, b) [add2] j = Add(i, h) k = Relu(j) [depthwise] y = Conv<group=16>(k, w5)
    """
    pointwise = dict.fromkeys(("w2", "w3", "w4"), (16, 16, 1, 1))
    weights = {"w0": (16, 3, 3, 3), "w1": (16, 16, 3, 3), "w5": (16, 1, 3, 3), "b": (16,), **pointwise}
    return build(f"(float[N,3,H,W] x) => (float[N,16,?,?] y) {{ {body} }}", **weights)


def decibels(want, got):
    want = np.asarray(want, np.float64)
    return 10 * np.log10((want**2).sum() / max(((want - got) ** 2).sum(), 1e-30))


def sqnr(model, quantized, feed):
    """Of the worst output in ONNX Runtime, for a quantized model that must be valid, standard ONNX."""
    proto = quantized.to_proto()
    onnx.checker.check_model(proto, full_check=True)
    assert {node.domain for node in quantized.graph.walk()} == {""}
    return min(map(decibels, run_onnxruntime(model, feed), run_onnxruntime(proto, feed)))


def kernels(model, folder):
    """The operators that ONNX Runtime runs, once it has optimized the model."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(folder / "optimized.onnx")
    onnxruntime.InferenceSession(model.to_proto().SerializeToString(), options)
    return [node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node]


def nodes(model, op):
    return [node for node in model.graph.walk() if node.op == op]


def optimized_sqnr(model, quantized, feed):
    """As `sqnr`, with the optimizations that ONNX Runtime's users get."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    got = onnxruntime.InferenceSession(quantized.to_proto().SerializeToString(), options).run(None, feed)
    return min(map(decibels, run_onnxruntime(model, feed), got))


def precisions(model):
    return {layer.name: layer.precision for layer in model.report.layers}


ACTIVATIONS = {
    "relu": "{y} = Relu({x})",
    "relu6": "{y} = Clip({x}, zero, six)",
    "leaky": "{y} = LeakyRelu({x})",
    "silu": "{y}_gate = Sigmoid({x}) {y} = Mul({x}, {y}_gate)",
    "hardswish": "{y}_gate = HardSigmoid<alpha=0.16666667, beta=0.5>({x}) {y} = Mul({x}, {y}_gate)",
}


def mobile_block(activation="hardswish", opset=17, spread=100.0, width=32):
    """An inverted residual with squeeze-and-excite. Its channels differ in size by up to `spread`."""
    rng, activate = np.random.default_rng(3), ACTIVATIONS[activation].format
    sizes = np.geomspace(1 / spread, 1, width).astype(np.float32).reshape(-1, 1, 1, 1)
    body = f"""
        [stem] s = Conv(x, w0) [expand] a = Conv(s, w1) {activate(x="a", y="b")}
        [depthwise] c = Conv<group={width}, pads=[1,1,1,1]>(b, w2) {activate(x="c", y="d")}
        m = GlobalAveragePool(d) [squeeze] e = Conv(m, w3) f = Relu(e) [excite] g = Conv(f, w4) h = Sigmoid(g)
        i = Mul(d, h) [project] j = Conv(i, w5) k = Add(j, s) [head] y = Conv(k, w6)
    """

    def draw(*shape):
        return (rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))).astype(np.float32)

    undone = 1 / sizes.reshape(1, -1, 1, 1)
    weights = {"w0": draw(8, 4, 1, 1), "w1": draw(width, 8, 1, 1) * sizes, "w2": draw(width, 1, 3, 3)}
    weights |= {
        "w3": draw(8, width, 1, 1) * undone,
        "w4": draw(width, 8, 1, 1),
        "w5": 8 * draw(8, width, 1, 1) * undone,
    }
    bounds = {"zero": np.float32(0), "six": np.float32(6)}
    return build(f"(float[N,4,H,W] x) => (float[N,8,?,?] y) {{ {body} }}", opset, **weights, w6=(8, 8, 1, 1), **bounds)
