"""Small graphs that between them reach every kind of kernel.

Each is `inputs | weights | nodes`. The last node's outputs are the graph's; weights without values are random.
"""

import re
import zlib

import numpy as np
import onnx
import onnx.parser

PRODUCTS = {
    "matmul": "float[2,70,72] x | float[72,96] w, float[96] b | t = MatMul(x, w) y = Add(t, b)",
    "matmul-gelu": "float[130,136] x | float[136,64] w, float[64] b | t = Gemm(x, w, b) y = Gelu(t)",
    "matmul-residual": "float[64,64] x, float[64,64] r | float[64,64] w, float[64] b"
    "| q = Tanh(r) t = Gemm<transB=1>(x, w, b) u = Add(t, q) y = Relu(u)",
    "matmul-long": "float[5,1600] x | float[1600,40] w | t = MatMul(x, w) y = Sigmoid(t)",
    "matmul-wide": "float[140,256] x | float[256,512] w | y = MatMul(x, w)",
    "matmul-awkward": "float[9,21] x | float[21,37] w, float[37] b, float[37,3] v"
    "| t = Gemm(x, w, b) u = Relu(t) y = MatMul(u, v)",
    "matmul-positions": "float[3,10,16] x | float[16,24] w, float[10,24] p | t = MatMul(x, w) y = Add(t, p)",
    "matmul-batched": "float[2,3,20,16] x, float[2,3,24,16] k | | t = Transpose<perm=[0,1,3,2]>(k) y = MatMul(x, t)",
    "matmul-heads": "float[2,70,3,16] x, float[2,24,3,16] k | | q = Transpose<perm=[0,2,1,3]>(x)"
    "t = Transpose<perm=[0,2,3,1]>(k) y = MatMul(q, t)",
    "matmul-broadcast": "float[2,1,9,12] x, float[3,12,10] k | | y = MatMul(x, k)",
    "matmul-vectors": "float[16] x, float[2,16,9] k | float[9] w | t = MatMul(x, k) y = MatMul(t, w)",
    "matmul-transposed-result": "float[2,24,16] x | float[16,8] w | t = MatMul(x, w) y = Transpose<perm=[0,2,1]>(t)",
    "matmul-rows-swapped": "float[3,10,16] x | float[16,16] w"
    "| r = Relu(x) t = Transpose<perm=[1,0,2]>(r) m = MatMul(t, w) u = Transpose<perm=[1,0,2]>(m) y = Add(u, r)",
    "channel-shuffle": "float[2,8,4,4] x | float[12,8,1,1] w, float[12,1,3,3] d, int64[5] s = {2,2,6,4,4},"
    "int64[4] b = {2,12,4,4} | c = Conv(x, w) r = Reshape(c, s) t = Transpose<perm=[0,2,1,3,4]>(r) u = Reshape(t, b)"
    "y = Conv<group=12>(u, d)",
    "matmul-twice": "float[16,16] x | float[16,16] w, float[16,16] v"
    "| a = MatMul(x, w) b = MatMul(x, v) s = Sigmoid(a) t = Mul(a, s) y = Mul(t, b)",
    "matmul-rms-norm": "float[9,32] x | float[32,64] w, float[64] g | t = MatMul(x, w) y = RMSNormalization(t, g)",
    "matmul-integer": "uint8[2,33,50] x | int8[50,20] w, uint8 z = {3}, int8[20] v | y = MatMulInteger(x, w, z, v)",
    "matmul-integer-batched": "int8[2,9,48] x, uint8[2,48,40] k | | y = MatMulInteger(x, k)",
    "conv": "float[2,16,9,9] x | float[24,16,3,3] w, float[24] b | t = Conv<pads=[1,1,1,1]>(x, w, b) y = Relu(t)",
    "conv-stem": "float[2,3,18,20] x | float[32,3,7,7] w, float[32] b"
    "| t = Conv<pads=[3,3,3,3], strides=[2,2]>(x, w, b) u = Relu(t)"
    "y = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(u)",
    "conv-residual": "float[1,8,8,8] x | float[16,8,1,1] a, float[16,16,3,3] w, float[16] b, float[8,16,1,1] c"
    "| t = Conv(x, a) u = Conv<pads=[1,1,1,1]>(t, w, b) s = Add(u, t) r = Relu(s) y = Conv<strides=[2,2]>(r, c)",
    "conv-uneven": "float[1,5,11,10] x | float[7,5,2,3] w"
    "| y = Conv<pads=[0,2,1,0], strides=[2,1], dilations=[1,2]>(x, w)",
    "conv-grouped": "float[2,16,6,6] x | float[32,8,3,3] w, float[32] b | y = Conv<group=2, pads=[1,1,1,1]>(x, w, b)",
    "conv-thin-groups": "float[1,12,6,6] x | float[12,4,3,3] w | y = Conv<group=3>(x, w)",
    "conv-thin-groups-fed": "float[1,24,6,6] x, float[24,4,3,3] w | float[24] b"
    "| t = Conv<group=6>(x, w, b) y = Relu(t)",
    "conv-1d": 'float[2,8,30] x | float[16,8,3] w, float[16] b | t = Conv<auto_pad="SAME_UPPER">(x, w, b) y = Gelu(t)',
    "conv-3d": "float[1,8,4,5,6] x | float[8,8,2,3,3] w | y = Conv<pads=[1,1,1,0,1,1]>(x, w)",
    "conv-fed-weights": "float[1,6,7,7] x, float[10,6,3,3] w | | y = Conv(x, w)",
    "conv-transposed": "float[1,8,5,6] x | float[8,6,4,3] w, float[12] b"
    "| y = ConvTranspose<strides=[2,3], pads=[1,0,1,2], output_padding=[1,0], group=2>(x, w, b)",
    "conv-integer": "uint8[2,3,10,10] x | int8[4,3,3,3] w, uint8 z = {201}, int8 v = {-7}"
    "| y = ConvInteger<pads=[1,0,2,1]>(x, w, z, v)",
    "conv-integer-grouped": "int8[1,32,6,6] x | uint8[12,16,3,3] w, int8 z = {5}, uint8 v = {9}"
    "| y = ConvInteger<group=2, strides=[2,1]>(x, w, z, v)",
    "conv-integer-depthwise": "uint8[1,8,6,6] x | uint8[16,1,3,3] w, uint8 z = {5} | y = ConvInteger<group=8>(x, w, z)",
    "dense-block": "float[2,8,6,6] x | float[16,8,1,1] s, float[8,16,3,3] w, float[16,24,1,1] v, float[24,1,1] g,"
    "float[24,1,1] h | a = Conv(x, s) b = Conv<pads=[1,1,1,1]>(a, w) c = Concat<axis=1>(a, b) m = Mul(c, g)"
    "n = Add(m, h) r = Relu(n) d = Conv(r, v) e = Concat<axis=1>(a, b, d) y = AveragePool<kernel_shape=[2,2]>(e)",
    "mobile-block": "float[2,8,8,8] x | float[16,8,1,1] e, float[16,1,3,3] d, float[16] b, float[16,16,1,1] s,"
    "float[8,16,1,1] p | t = Conv(x, e) h = HardSwish(t) u = Conv<group=16, pads=[1,1,1,1]>(h, d, b) r = Relu(u)"
    "g = GlobalAveragePool(r) k = Conv(g, s) q = HardSigmoid(k) m = Mul(r, q) y = Conv(m, p)",
    "weights-int4": "float[2,96] x | int4[96,40] w, float[3,40] s, float[40] b"
    "| d = DequantizeLinear<axis=0, block_size=32>(w, s) t = MatMul(x, d) y = Add(t, b)",
    "weights-uint4": "float[70,160] x | uint4[40,160] w, float[40,10] s, uint4[40,10] z"
    "| d = DequantizeLinear<axis=1, block_size=16>(w, s, z) y = Gemm<transB=1>(x, d)",
    "weights-int4-ragged": "float[3,50] x | int4[50,9] w, float[2,9] s"
    "| d = DequantizeLinear<axis=0, block_size=32>(w, s) y = MatMul(x, d)",
    "weights-int8": "float[20,64] x | int8[64,24] w, float[24] s | d = DequantizeLinear(w, s) y = MatMul(x, d)",
    "few-rows": "float[13,1608] x, float[13,75] r | float[1608,75] w | t = MatMul(x, w) y = Add(t, r)",
    "few-rows-gated": "float[3,1,320] x | float[320] g, float[320,72] w, float[320,72] v | n = RMSNormalization(x, g)"
    "a = MatMul(n, w) b = MatMul(n, v) s = Sigmoid(a) t = Mul(a, s) y = Mul(t, b)",
    "few-rows-thrice": "float[1,256] x | float[256] g, float[256,64] w, float[256,64] v, float[256,64] u"
    "| n = LayerNormalization(x, g) a = MatMul(n, w) b = MatMul(n, v) c = MatMul(n, u) t = Mul(a, b) y = Sub(t, c)",
    "few-rows-wide": "float[2,8,256] x | float[256,136] w, float[256,136] v"
    "| a = MatMul(x, w) b = MatMul(x, v) t = Mul(a, b) y = Transpose<perm=[1,0,2]>(t)",
    "few-rows-int4": "float[2,2080] x | int4[2080,64] w, float[65,64] s"
    "| d = DequantizeLinear<axis=0, block_size=32>(w, s) y = MatMul(x, d)",
    "few-rows-int8": "float[9,272] x | uint8[272,70] w, float[70] s, uint8[70] z"
    "| d = DequantizeLinear(w, s, z) y = MatMul(x, d)",
    "float8": "float[20,64] x | float8e4m3fn[64,24] w, float[24] s, float a = {0.01}"
    "| q = QuantizeLinear<output_dtype=17>(x, a) e = DequantizeLinear(q, a)"
    "d = DequantizeLinear(w, s) y = MatMul(e, d)",
    "attention-long": "float[1,2,70,128] q, float[1,1,600,128] k, float[1,1,600,128] v, bool[70,600] m |"
    "| t = Attention(q, k, v, m) y = Relu(t)",
    "attention": "float[2,70,48] q, float[2,70,48] k, float[2,70,48] v, bool[2,1,70,70] m |"
    "| y = Attention<q_num_heads=2, kv_num_heads=2>(q, k, v, m)",
    "attention-causal": "float[1,4,150,64] q, float[1,2,150,64] k, float[1,2,150,32] v |"
    "| y = Attention<is_causal=1>(q, k, v)",
    "attention-rotary": "float[2,3,70,80] q, float[2,1,90,80] k, float[2,70,40] c, float[2,70,40] s |"
    "| r = RotaryEmbedding(q, c, s) y = Attention(r, k, k)",
    "attention-rotary-merged": "float[2,70,96] q, float[2,9,32] k, float[2,70,8] c, float[2,70,8] s |"
    "| r = RotaryEmbedding<num_heads=3, rotary_embedding_dim=16>(q, c, s)"
    "y = Attention<q_num_heads=3, kv_num_heads=1>(r, k, k)",
    "attention-wide": "float[1,2,40,256] q, float[1,1,70,256] k | | y = Attention<is_causal=1>(q, k, k)",
    "attention-bias": "float[3,2,70,16] q, float[3,2,70,16] k, float[1,70,70,2] b, bool[3,1,1,70] m | float f = {-3e38}"
    "| e = Tanh(b) t = Transpose<perm=[0,3,1,2]>(e) s = Where(m, t, f)"
    "a = Attention(q, k, k, s) y = Attention(a, k, q, s)",
    "one-query-long": "float[2,6,1,64] q, float[2,2,531,64] k, float[2,2,531,64] v, bool[2,6,1,531] m |"
    "| s = Tanh(q) t = Attention(s, k, v, m) y = Relu(t)",
    "one-query-many-heads": "float[1,1,440] q, float[1,37,40] k, float[1,37,72] v |"
    "| y = Attention<q_num_heads=11, kv_num_heads=1>(q, k, v)",
    "one-query-wide": "float[2,2,1,256] q, float[2,2,70,256] k | | y = Attention(q, k, k)",
    "attention-odd-heads": "float[2,20,78] q, float[2,70,78] k, float[2,70,36] v | float[36,8] w"
    "| t = Attention<q_num_heads=3, kv_num_heads=3>(q, k, v) y = MatMul(t, w)",
    "one-query-odd-heads": "float[2,4,1,20] q, float[2,2,37,20] k | | y = Attention(q, k, k)",
    "attention-cache": "float[1,2,3,16] q, float[1,1,3,16] k, float[1,1,3,16] v, float[3,69] m, float[1,1,66,16] pk,"
    "float[1,1,66,16] pv | | y, nk, nv = Attention<is_causal=1, softcap=2.0>(q, k, v, m, pk, pv)",
}
OTHERS = {
    "pointwise": "float[3,5,8] x, float[5,1] r | float[8] b | t = Add(x, b) u = Mul(t, r) s = Sigmoid(u) y = Sub(s, x)",
    "transposes": "float[3,5,7] x | int64[2] s = {5,21} | t = Transpose<perm=[1,2,0]>(x) u = Reshape(t, s) y = Abs(u)",
    "layer-norm": "float[5,768] x, float[5,768] r | float[768] g, float[768] b"
    "| t = Add(x, r) y = LayerNormalization(t, g, b)",
    "layer-norm-twice": "float[5,96] x | float[96] g"
    "| t = LayerNormalization(x, g) u = Tanh(t) s = Softmax(u) y = Add(s, t)",
    "layer-norm-short": "float[70,16] x | float[16] g | y = LayerNormalization(x, g)",
    "layer-norm-odd": "float[2,3,101] x | float[101] g | y = LayerNormalization(x, g)",
    "rms-norm-long": "float[2,9001] x | float[9001] g | y = RMSNormalization(x, g)",
    "softmax": "float[6,4096] x | | y = Softmax(x)",
    "softmax-channels": "float[2,40,3,8] x | | y = LogSoftmax<axis=1>(x)",
    "group-norm": "float[2,8,6,6] x | float[8] g, float[8] b | y = GroupNormalization<num_groups=2>(x, g, b)",
    "group-norm-large": "float[2,8,33,35] x | float[24,8,1,1] w, float[24] g, float[24] b"
    "| t = Conv(x, w) n = GroupNormalization<num_groups=3>(t, g, b) y = Sigmoid(n)",
    "group-norm-few-groups": "float[1,4,64,96] x | float[4] g, float[4] b"
    "| y = GroupNormalization<num_groups=2>(x, g, b)",
    "instance-norm-large": "float[1,8,8,8,8] x | float[16,8,1,1,1] w, float[16] g, float[16] b"
    "| t = Conv(x, w) y = InstanceNormalization(t, g, b)",
    "long-rows": "float[2,40003] x | | t = Sigmoid(x) m = ReduceMax(t) s = Softmax(x) y = Add(s, m)",
    "long-columns": "float[2,4200,8] x | int64[2] a = {0, 1} | y = ReduceMean(x, a)",
    "instance-norm": "float[2,8,8,8] x | float[8,8,1,1] w, float[8] g, float[8] b"
    "| t = Conv(x, w) y = InstanceNormalization(t, g, b)",
    "sum-columns": "float[700,24] x | int64[1] a = {0} | y = ReduceSum(x, a)",
    "max-of-all": "float[3,200,100] x | | y = ReduceMax<keepdims=0>(x)",
    "argmax": "int32[5,300] x | | y = ArgMax<axis=1>(x)",
    "embedding": "bool[2,9] i | float[2,40] t, float[40] g"
    "| j = Cast<to=7>(i) e = Gather(t, j) y = LayerNormalization(e, g)",
    "resize": 'float[1,3,6,5] x | float[4] s = {1,1,4,3.2} | y = Resize<mode="linear">(x, , s)',
    "resize-cubic": 'float[1,2,12,12] x | float[4] s = {1,1,0.5,0.25} | y = Resize<mode="cubic", antialias=1>(x, , s)',
    "concat-pad": "float[2,3,8] x, float[2,3,5] r | int64[6] p = {0,1,2,0,0,1}, float v = {7}"
    "| n = Neg(r) c = Concat<axis=2>(x, n, x) y = Pad(c, p, v)",
    "pools": "float[1,8,9,9] x | | t = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], strides=[2,2]>(x)"
    "y = MaxPool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1>(t)",
    "depthwise-large": "float[1,8,12,16] x | float[8,1,13,11] w, float[8] b"
    "| t = Conv<group=8, pads=[6,5,6,5]>(x, w, b) y = Relu(t)",
    "integers": "int64[4,6] x | int64[6] d = {-3,2,5,-7,1,4} | q = Div(x, d) m = Mod(x, d) y = Mul(q, m)",
    "requantize": "int8[4,64] x | float a = {0.25}, float b = {0.5}, int8 z = {-3}, uint8 u = {201}"
    "| d = DequantizeLinear(x, a, z) r = Neg(d) y = QuantizeLinear(r, b, u)",
    "quantize-symmetric": "int8[4,64] x | float a = {0.75}, float b = {0.5}, int8 z = {0}, uint8 u = {0}"
    "| d = DequantizeLinear(x, a) s = QuantizeLinear(d, b, z) e = Add(d, d) t = QuantizeLinear(e, b, u)"
    "i = Cast<to=6>(s) j = Cast<to=6>(t) y = Sub(i, j)",
    "quantize": "float[4,300] x | | y, scale, zero = DynamicQuantizeLinear(x)",
}


def build(text):
    """The model and a feed, in which named sizes are 3."""
    rng = np.random.default_rng(zlib.crc32(text.encode()))
    inputs, weights, nodes = text.split("|")
    declarations = re.findall(r"\w+(?:\[[\d,]*\])? \w+(?: = \{[^}]*\})?", weights)
    given, random = [d for d in declarations if "=" in d], [d for d in declarations if "=" not in d]
    outputs = re.findall(r"((?:\w+, )*\w+) = [A-Z]", nodes)[-1]
    header = '<ir_version: 11, opset_import: ["": 23]>'
    model = onnx.parser.parse_model(
        f"{header} g ({', '.join([inputs, *random])}) => ({outputs}) <{', '.join(given)}> {{{nodes}}}"
    )
    feed = {info.name: _random(info, rng) for info in model.graph.input}
    for _ in random:
        name = model.graph.input.pop().name
        model.graph.initializer.append(onnx.numpy_helper.from_array(feed.pop(name), name))
    return onnx.shape_inference.infer_shapes(model), feed


def with_unknown_sizes(model):
    """A copy that declares only the ranks of its inputs."""
    vague = onnx.ModelProto()
    vague.CopyFrom(model)
    del vague.graph.value_info[:]
    for info in (*vague.graph.input, *vague.graph.output):
        for dim in info.type.tensor_type.shape.dim:
            dim.Clear()
    return vague


def random_feed(model, sizes, rng):
    """`sizes` are by the dimensions' names."""
    return {info.name: _random(info, rng, sizes) for info in model.graph.input}


def _random(info, rng, sizes=None):
    dtype = onnx.helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type)
    shape = [dim.dim_value or (sizes or {}).get(dim.dim_param, 3) for dim in info.type.tensor_type.shape.dim]
    if dtype.kind == "f":
        return rng.uniform(-1, 1, shape).astype(dtype)
    return rng.random(shape) < 0.7 if dtype.kind == "b" else rng.integers(-128, 128, shape).astype(dtype)
