import ml_dtypes
import numpy as np
import pytest

from onnx_opt import OnnxOptError
from tests.rewriter.ops import single_node
from tests.rewriter.ops.single_node import compute, sample

X = sample(2, 3, 16)
SCALE, OTHER_SCALE = np.array(0.02, "f"), np.array(0.031, "f")


def agree(name, *inputs, **options):
    single_node.agree(f"com.microsoft.{name}", *inputs, **options)


def test_gelus():
    agree("Gelu", X)
    agree("QuickGelu", X, alpha=1.3)
    agree("BiasGelu", X, sample(16))
    agree("FastGelu", X, sample(16))


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [("Relu", None), ("Tanh", None), ("LeakyRelu", [0.2]), ("Clip", [-1.0, 2.0]), ("HardSigmoid", [0.3, 0.4])],
)
def test_fused_conv(activation, parameters):
    inputs = sample(1, 2, 5, 5), sample(3, 2, 3, 3), sample(3), sample(1, 3, 3, 3)
    agree("FusedConv", *inputs, activation=activation, activation_params=parameters)


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        ("Relu", {}),
        ("LeakyRelu", {"activation_alpha": 0.2}),
        ("Selu", {"activation_alpha": 1.2, "activation_gamma": 2.0}),
    ],
)
def test_fused_gemm(activation, parameters):
    agree("FusedGemm", sample(3, 4), sample(5, 4), sample(5), transB=1, activation=activation, **parameters)


@pytest.mark.parametrize("flags", list(np.ndindex(2, 2, 2, 2)))
def test_fused_matmul(flags):
    attributes = dict(zip(["transA", "transB", "transBatchA", "transBatchB"], flags, strict=True))
    agree("FusedMatMul", sample(3, 3, 3, 3), sample(3, 3, 3, 3, seed=1), alpha=0.5, **attributes)


@pytest.mark.parametrize("skip", [(2, 3, 16), (3, 16)])
def test_skip_normalizations(skip):
    scale, shift, bias = (sample(16, seed=seed) for seed in range(3))
    agree("SkipLayerNormalization", X, sample(*skip, seed=1), scale, shift, bias, outputs=4)
    agree("SkipSimplifiedLayerNormalization", X, sample(*skip, seed=1), scale, bias, outputs=4)


def test_embed_layer_normalization():
    ids, mask = np.int32([[4, 0, 2], [1, 1, 3]]), np.int32([[1, 1, 0], [1, 0, 0]])
    tables, affine = [sample(5, 8), sample(6, 8), sample(2, 8)], [sample(8), sample(8, seed=1)]
    agree("EmbedLayerNormalization", ids, mask, *tables, *affine, mask, outputs=3)
    agree("EmbedLayerNormalization", ids, None, *tables[:2], None, *affine, None, ids, outputs=2)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_quantized_operators(dtype):
    """ONNX Runtime orders its float operations differently, which can move a result by one step."""
    x = sample(2, 3, 4, 5, dtype=dtype), SCALE, sample(dtype=dtype)
    other = sample(2, 3, 4, 5, dtype=dtype, seed=1), OTHER_SCALE, sample(dtype=dtype, seed=1)
    result, fraction = other[1:], (np.array(1 / 256, "f"), np.array(np.iinfo(dtype).min, dtype))
    agree("QLinearAdd", *x, *other, *result, tolerance=1)
    agree("QLinearMul", *x, *other, *result, tolerance=1)
    agree("QLinearSigmoid", *x, *fraction, tolerance=1)
    agree("QLinearLeakyRelu", *x, *result, alpha=0.2, tolerance=1)
    agree("QLinearConcat", *result, *x, *other, axis=-2, tolerance=1)
    agree("QLinearWhere", sample(4, 5, dtype="bool"), *x, *other, *result, tolerance=1)
    agree("QuantizeLinear", X, *result)
    agree("DequantizeLinear", *x)
    for opset in (11, 13):
        agree("QLinearSoftmax", *x, *fraction, axis=2, opset=opset, tolerance=1)
    for layout in (0, 1):
        agree("QLinearGlobalAveragePool", *x, *result, channels_last=layout, tolerance=1)
        agree("QLinearAveragePool", *x, *result, channels_last=layout, kernel_shape=[2, 3], pads=[1] * 4, tolerance=1)


@pytest.mark.parametrize("columns", [(), (5,)])
def test_quantized_products(columns):
    a, a_zero, b = sample(3, 16, dtype="uint8"), sample(dtype="uint8"), sample(16, 5, dtype="uint8")
    b_scale, b_zero = np.asarray(abs(sample(*columns)) / 500), sample(*columns, dtype="uint8", seed=1)
    agree("MatMulIntegerToFloat", a, b, SCALE, b_scale, a_zero, b_zero, sample(5))
    agree("DynamicQuantizeMatMul", X, b, b_scale, b_zero, sample(5))
    inputs = a, SCALE, a_zero, b.T.copy(), b_scale, b_zero, sample(5, dtype="int32")
    agree("QGemm", *inputs, transB=1, alpha=0.5)
    agree("QGemm", *inputs, OTHER_SCALE, a_zero, transB=1, tolerance=1)


@pytest.mark.parametrize(
    ("bits", "zeros"), [(2, None), (4, None), (8, None), (2, "u1"), (4, "u1"), (8, "u1"), (4, "f")]
)
def test_matmul_n_bits(bits, zeros):
    zero_points = {None: None, "u1": sample(5, -(-3 * bits // 8), dtype="uint8"), "f": sample(5, 3, seed=1)}[zeros]
    inputs = sample(2, 3, 40), sample(5, 3, 2 * bits, dtype="uint8"), sample(5, 3), zero_points, None, sample(5)
    agree("MatMulNBits", *inputs, K=40, N=5, block_size=16, bits=bits)


def test_matmul_n_bits_with_reordered_groups():
    groups = np.arange(32, dtype="int32") % 2
    inputs = sample(3, 32), sample(5, 2, 8, dtype="uint8"), sample(5, 2), None, groups
    agree("MatMulNBits", *inputs, K=32, N=5, block_size=16)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_gather_from_packed_bytes(bits, has_zeros):
    zeros = sample(5, -(-3 * bits // 8), dtype="uint8") if has_zeros else None
    inputs = sample(5, 6 * bits, dtype="uint8"), np.array([[4, -2], [0, 4]]), sample(5, 3), zeros
    agree("GatherBlockQuantized", *inputs, bits=bits, block_size=16)


@pytest.mark.parametrize("gather_axis", [0, 1])
def test_gather_from_int4(gather_axis):
    data, scales, zeros = sample(20, 20, dtype=ml_dtypes.int4), sample(20, 2), sample(20, 2, dtype=ml_dtypes.int4)
    indices = np.array([17, -20, 3])
    want = compute("DequantizeLinear", data, scales, zeros, block_size=16)[0].take(indices, gather_axis)
    agree("GatherBlockQuantized", data, indices, scales, zeros, block_size=16, gather_axis=gather_axis, want=[want])


MASKS = [None, np.int32([3, 2]), np.int32([[1, 0, 1], [1, 1, 0]]), np.tril(np.ones((2, 3, 3), "int32"))]


@pytest.mark.parametrize("mask", [*MASKS, np.int32([3, 2, 0, 0])])
@pytest.mark.parametrize("unidirectional", [0, 1])
def test_attention(mask, unidirectional):
    inputs = X, sample(16, 28) / 4, sample(28), mask, None, sample(1, 2, 3, 3)
    agree("Attention", *inputs, num_heads=2, qkv_hidden_sizes=[8, 8, 12], unidirectional=unidirectional)


def test_attention_with_a_past():
    inputs = X, sample(16, 24) / 4, sample(24), None, sample(2, 2, 2, 5, 4)
    agree("Attention", *inputs, outputs=2, num_heads=2, unidirectional=1, scale=0.3)


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("unidirectional", [0, 1])
def test_multi_head_attention(mask, unidirectional):
    inputs = X, sample(2, 3, 16, seed=1), sample(2, 3, 12), sample(44), mask, sample(2, 1, 3, 3)
    agree("MultiHeadAttention", *inputs, num_heads=2, unidirectional=unidirectional)


def test_multi_head_attention_with_caches():
    k, v = sample(2, 2, 5, 8), sample(2, 2, 5, 8, seed=1)
    agree("MultiHeadAttention", X, k, v, sample(48), num_heads=2)
    agree("MultiHeadAttention", X, X, X, None, None, None, k, v, outputs=3, num_heads=2, unidirectional=1)


def test_packed_multi_head_attention():
    packed = sample(2, 3, 2, 3, 8)
    q, k, v = (packed[:, :, :, index].reshape(2, 3, 16) for index in range(3))
    want = compute("com.microsoft.MultiHeadAttention", q, k, v, num_heads=2)
    agree("MultiHeadAttention", packed, num_heads=2, want=want)
    agree("MultiHeadAttention", q, packed[:, :, :, 1:], num_heads=2, want=want)


@pytest.mark.parametrize(("queries", "stored", "last"), [(4, 0, [3, 3]), (1, 5, [5, 2]), (3, 4, [6])])
@pytest.mark.parametrize(
    "attributes",
    [{}, {"do_rotary": 1}, {"do_rotary": 1, "rotary_interleaved": 1}, {"local_window_size": 2}, {"smooth_softmax": 1}],
)
def test_group_query_attention(queries, stored, last, attributes):
    batch = len(last)
    new = [sample(batch, queries, size, seed=seed) for seed, size in enumerate([64, 32, 32])]
    past = [sample(batch, 2, stored, 16, seed=seed) for seed in (0, 1)]
    others = [*past, np.int32(last), np.array(stored + queries, "int32")]
    others += [sample(9, 8), sample(9, 8, seed=1)] if "do_rotary" in attributes else []
    for inputs in (new, [np.concatenate(new, axis=2), None, None]):
        agree("GroupQueryAttention", *inputs, *others, outputs=3, num_heads=4, kv_num_heads=2, **attributes)


@pytest.mark.parametrize(("stored", "positions"), [(0, [[5, 6, 7, 8], [2, 3, 4, 5]]), (5, [[7], [3]])])
def test_group_query_attention_with_position_ids(stored, positions):
    queries = len(positions[0])
    new = [sample(2, queries, size, seed=seed) for seed, size in enumerate([64, 32, 32])]
    past = [sample(2, 2, stored, 16, seed=seed) for seed in (0, 1)]
    lengths = np.int32([stored + queries - 1] * 2), np.array(stored + queries, "int32")
    rotation = sample(12, 8), sample(12, 8, seed=1), np.int64(positions)
    agree("GroupQueryAttention", *new, *past, *lengths, *rotation, outputs=3, num_heads=4, kv_num_heads=2, do_rotary=1)


def test_a_missing_feature_is_named():
    with pytest.raises(OnnxOptError, match="do_rotary"):
        compute("com.microsoft.Attention", X, sample(16, 24), num_heads=2, do_rotary=1)


def test_a_wide_matmul_n_bits_is_taken_in_pieces():
    inputs = sample(2, 4096), sample(150, 32, 64, dtype="uint8"), sample(150, 32), sample(150, 16, dtype="uint8")
    agree("MatMulNBits", *inputs, K=4096, N=150, block_size=128)


def test_quantized_attention():
    x, w, zero = sample(2, 3, 16, dtype="uint8"), sample(16, 24, dtype="uint8"), np.array(120, "uint8")
    inputs = x, w, sample(24), SCALE, np.array(0.002, "f"), np.int32([3, 2]), zero, zero
    agree("QAttention", *inputs, num_heads=2)
    agree("QAttention", *inputs[:5], None, zero, zero, sample(2, 2, 2, 5, 4), num_heads=2, outputs=2, unidirectional=1)


@pytest.mark.parametrize("shape", [(2,), (2, 16)])
def test_dynamic_quantize_lstm(shape):
    w, r = sample(2, 3, 16, dtype="uint8"), sample(2, 4, 16, dtype="uint8")
    parameters = [abs(sample(*shape)) / 200, np.full(shape, 128, "uint8")] * 2
    inputs = sample(5, 2, 3), w, r, sample(2, 32), None, sample(2, 2, 4), None, None, *parameters
    agree("DynamicQuantizeLSTM", *inputs, outputs=3, hidden_size=4, direction="bidirectional")


def test_quantized_embed_layer_normalization():
    ids, mask = np.int32([[4, 0, 2], [1, 1, 3]]), np.int32([[1, 1, 0], [1, 0, 0]])
    steps = [sample(*shape, dtype="uint8", seed=i) for i, shape in enumerate([(5, 8), (6, 8), (2, 8), (8,), (8,)])]
    scales, zeros = [np.array(0.01 * i, "f") for i in range(1, 6)], [sample(dtype="uint8", seed=i) for i in range(5)]
    agree("QEmbedLayerNormalization", ids, mask, *steps, mask, *scales, *zeros, outputs=2)
