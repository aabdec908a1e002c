"""Folding into weights, merged projections and NaN guards."""

import numpy as np
import pytest

from onnx_opt import optimize
from onnx_opt.rewriter import Constant
from tests.passes.simplify.shorthand import becomes, build

NORM = "y = BatchNormalization(t, W[4], W[4], W[4], W[4])"


@pytest.mark.parametrize(
    ("body", "ops"),
    [
        (f"t = Conv(x, W[4,4,3])  {NORM}", "Conv"),
        (f"t = ConvTranspose<group=2>(x, W[4,2,3], W[4])  {NORM}", "ConvTranspose"),
        (f"f = Flatten(x)  t = MatMul(f, W[20,4])  {NORM}", "Flatten Gemm"),
        (f"f = Flatten(x)  t = Gemm<transB=1, alpha=2.0, beta=3.0>(f, W[4,20], W[1])  {NORM}", "Flatten Gemm"),
        (f"t = MatMul(x, W[5,4])  {NORM}", None),
        ("t = Conv(x, W[3,4,3])  u = Div(t, W[3,1])  y = Sub(u, W[1,3,1])", "Conv"),
        ("t = Conv(x, W[3,4,3])  y = Mul(t, W[3])", None),
        ("t = Conv(x, W[3,4,3])  y = Sub(W[3,1], t)", None),
        ("y1 = Conv(x, W[3,4,3])  y2 = Mul(y1, 2f)", None),
        ("t = Conv(x, W[3,4,3])  y = Mul(t, 3e38f)", None),
        ("t = Mul(x, 3f)  y = Conv<pads=[1,1]>(t, W[3,4,3], W[3])", "Conv"),
        ("p = Pad(x, {0,0,1,0,0,2})  y = Conv<pads=[1,0]>(p, W[3,4,3])", "Conv"),
        ("p = Pad(x, {0,0,1,0,0,2}, 1f)  y = Conv(p, W[3,4,3])", None),
        ("p = Pad(x, {0,1,1,0,0,2})  y = Conv(p, W[3,5,3])", None),
        ('p = Pad<mode="edge">(x, {0,0,1,0,0,2})  y = Conv(p, W[3,4,3])', None),
        ("p = Pad(x, {0,0,1,0,0,1})  y = AveragePool<kernel_shape=[3]>(p)", "AveragePool"),
        ("p = Pad(x, {0,0,1,0,0,0})  y = AveragePool<kernel_shape=[3], pads=[1,1]>(p)", None),
        ("p = Pad(x, {0,0,1,0,0,1}, -inff)  y = MaxPool<kernel_shape=[3]>(p)", "MaxPool"),
        ("p = Pad(x, {0,0,1,0,0,1})  y = MaxPool<kernel_shape=[3]>(p)", None),
    ],
)
def test_layers_take_in_their_neighbours(body, ops):
    becomes(None, "float[N,4,5] x", body, ops, empty=False)


def test_a_flattened_gemm_is_a_matmul():
    body = """f = Reshape(x, {-1,4})  g = Gemm<transB=1>(f, W[3,4], W[3])  s = Shape<end=2>(x)
        t = Concat<axis=0>(s, {3})  y = Reshape<allowzero=1>(g, t)"""
    becomes(None, "float[B,N,4] x", body, "MatMul Add")


@pytest.mark.parametrize(
    ("body", "ops"),
    [
        ("m = MatMul(x, W[4,4])  a = Add(m, W[4])  t = Transpose(a)  y = Div(t, 8f)", "MatMul Add Transpose"),
        ("m = MatMul(x, W[4,4])  y = Mul(m, W[4])", "MatMul"),
        ("m = MatMul(x, W[4,4])  y = Mul(m, W[3,1])", None),
        ("m = MatMul(x, W[4,3])  p = MatMul(m, x)  y = Mul(p, 2f)", "MatMul MatMul"),
        ("m = MatMul(x, W[4,4])  a, y1 = Split<axis=2>(m, {1,3})  y2 = Mul(a, 2f)", "MatMul Split"),
        ("n = LayerNormalization(x, W[4], W[4])  y = Mul(n, W[4])", "LayerNormalization"),
        ("a = Mul(x, 3f)  y = Mul(a, 7f)", "Mul"),
        ("a = Mul(x, 0.1f)  b = Mul(a, 30f)  y = Floor(b)", None),
        ("a = Add(x, W[4])  y = Add(2f, a)", "Add"),
        ("a = Add(x, 12582912f)  y = Add(a, -12582912f)", None),
        ("e = Exp(x)  r = Reciprocal(e)  y = Mul(r, x)", "Exp Div"),
        ("n = Neg(x)  s = Sin(x)  y = Add(n, s)", "Sin Sub"),
        ("r = Relu(x)  y = Clip(r, -1f, 1f)", "Clip"),
    ],
)
def test_factors_and_offsets_merge(body, ops):
    becomes(None, "float[N,3,4] x", body, ops)


def test_gelu_keeps_its_last_factor():
    body = "d = Div(x, 1.4142135f)  e = Erf(d)  a = Add(e, 1f)  m = Mul(x, a)  g = Mul(m, 0.5f)  y = MatMul(g, W[4,4])"
    becomes(None, "float[N,3,4] x", body, None)


def test_a_half_weight_that_would_underflow_is_not_scaled():
    body = "c = Cast<to=10>(1.1920929e-7f)  m = MatMul(x, H[4,4])  y = Mul(m, c)"
    becomes(None, "float16[N,3,4] x", body, "MatMul Mul", tolerance=1e-3)


def projection(name, width, perm, bias=True):
    add = f"Add({name}0, W[{width}])" if bias else f"Identity({name}0)"
    return f"""{name}0 = MatMul(x, W[4,{width}])  {name}1 = {add}  {name}2 = Reshape({name}1, {{0,0,{width // 2},2}})
        y{name} = Transpose<perm={perm}>({name}2) """


def test_queries_keys_and_values_come_from_one_product():
    body = (
        projection("q", 8, [0, 2, 1, 3]) + projection("key", 4, [0, 2, 3, 1], False) + projection("v", 4, [0, 2, 1, 3])
    )
    becomes(None, "float[B,N,4] x", body, "MatMul Add Reshape Transpose Split Transpose")


@pytest.mark.parametrize(
    ("product", "count", "ops"),
    [
        ("MatMul(x, W[4,3])", 2, None),
        ("MatMul(x, W[4,3])", 3, "MatMul Split"),
        ("MatMul(x, W[4,3])", 8, None),
        ("Gemm<transB=1>(x, W[3,4], W[3])", 3, "Gemm Split"),
    ],
)
def test_products_merge_where_it_pays(product, count, ops):
    becomes(None, "float[N,4] x", " ".join(f"y{i} = {product}" for i in range(count)), ops)


def test_integer_projections_merge_with_their_scales():
    body = "q, scale, zero = DynamicQuantizeLinear(x) " + " ".join(
        f"m{i} = MatMulInteger(q, U[4,3], zero, U[{size}])  c{i} = Cast<to=1>(m{i})  s{i} = Mul(scale, W[{size}])"
        f"  p{i} = Mul(c{i}, s{i})  y{i} = Add(p{i}, W[3])"
        for i, size in enumerate(["3", "", "3"])
    )
    becomes(None, "float[N,4] x", body, "DynamicQuantizeLinear MatMulInteger Cast Mul Mul Add Split", empty=False)


def test_an_integer_convolution_is_scaled_by_one_node():
    body = "q, s, z = DynamicQuantizeLinear(x)  c = ConvInteger(q, U[2,2,3], z)  f = Cast<to=1>(c)  y = Mul(f, s)"
    becomes(None, "float[N,2,5] x", body, "DynamicQuantizeLinear ConvInteger DequantizeLinear", empty=False)


def stored_bytes(model):
    constants = {x for node in model.graph.walk() for x in node.inputs if isinstance(x, Constant)}
    return sum(x.values.nbytes for x in constants)


@pytest.mark.parametrize("use", ["t = Transpose(w)  y = MatMul(e, t)", "m = MatMul(e, w)  y = Mul(m, 2f)"])
def test_a_tied_weight_is_never_copied(use):
    model, _ = build("int64[N] i", f"w = Identity(W[200,200])  e = Gather(w, i)  {use}")
    assert stored_bytes(optimize(model)) < 200 * 200 * 4 + 100


def test_equal_weights_are_stored_once_and_nearly_equal_ones_twice():
    model, _ = build("float[N,90] x", "a = MatMul(x, W[90,90])  b = MatMul(a, W[90,90])  y = MatMul(b, W[90,90])")
    first, second, third = model.graph.initializer
    second.raw_data = first.raw_data[:-4] + np.float32(9).tobytes()
    third.raw_data = second.raw_data
    assert stored_bytes(optimize(model)) == 2 * 90 * 90 * 4


@pytest.mark.parametrize(
    ("source", "masked", "guarded"),
    [("Gather(W[2,4], i)", "-3.4028235e38f", False), ("Gather(W[2,4], i)", "-inff", True), ("Abs(x)", "-9f", True)],
)
def test_a_nan_guard_goes_only_if_the_scores_are_finite(source, masked, guarded):
    body = f"""e = {source}  n = LayerNormalization(e, W[4])  p = MatMul(n, W[4,4])  m = Where(keep, 0f, {masked})
        a = Add(p, m)  s = Softmax(a)  bad = IsNaN(s)  g = Where(bad, 0f, s)  y = Sin(g)"""
    ops = f"{source.partition('(')[0]} LayerNormalization MatMul Where Add Softmax {'IsNaN Where' * guarded} Sin"
    becomes(None, "int64[N] i, float[N,4] x, bool[N,1] keep", body, ops)
