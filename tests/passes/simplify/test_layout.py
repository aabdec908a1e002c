"""Transposes, slices and whole regions."""

import pytest

from tests.passes.simplify.shorthand import becomes


@pytest.mark.parametrize(
    ("body", "ops"),
    [
        ("t = Transpose<perm=[1,0,2,3]>(x)  y = Transpose<perm=[0,2,1,3]>(t)", "Transpose"),
        ("t = Transpose(x)  r = Relu(t)  y = Transpose(r)", "Relu"),
        ("v = Reshape(x, {-1,3,4})  t = Transpose<perm=[0,2,1]>(v)  y = Reshape(t, {-1,2,4,3})", "Transpose"),
        ("t = Transpose<perm=[0,3,1,2]>(x)  v = Reshape(t, {0,4,6})  y = Transpose<perm=[0,2,1]>(v)", "Reshape"),
        ("v = Reshape(x, {0,2,6,2})  t = Transpose<perm=[0,1,3,2]>(v)  y = Reshape(t, {0,2,4,3})", None),
        ("v = Reshape(x, {0,1,24})  y = Transpose<perm=[0,2,1]>(v)", "Reshape"),
    ],
)
def test_transposes_merge(body, ops):
    becomes(None, "float[N,2,3,4] x", body, ops)


def test_gemm_takes_in_transposes():
    becomes(None, "float[3,N] a, float[3,2] b", "p = Transpose(a)  q = Transpose(b)  y = Gemm<transB=1>(p, q)", "Gemm")


@pytest.mark.parametrize(
    ("body", "ops"),
    [
        ("t = Slice(x, {1}, {END}, {0})  y = Slice(t, {-3}, {-1}, {1})", "Slice"),
        ("t = Slice(x, {1}, {END}, {0}, {2})  y = Slice(t, {1}, {9}, {0})", "Slice"),
        ("t = Slice(x, {-2}, {END}, {1})  y = Slice(t, {0}, {2}, {-1}, {2})", "Slice"),
        ("t = Slice(x, {-3}, {END}, {0})  y = Slice(t, {1}, {2}, {0})", None),
        ("t = Slice(x, {-1}, {-END}, {1}, {-1})  y = Slice(t, {1}, {3}, {1})", None),
        ("r = Sin(x)  c = Concat<axis=1>(r, x)  y = Slice(c, {7}, {9}, {1})", "Slice"),
        ("c = Concat<axis=0>(x, x)  y = Concat<axis=-2>(x, c)", "Concat"),
        ("c = Concat<axis=0>(x, x)  y = Concat<axis=1>(c, c)", None),
        ("a, b = Split<axis=1>(x, {2,4})  c = Concat<axis=-1>(a, b)  y = Sin(c)", "Sin"),
        ("a, b = Split<axis=1>(x, {2,4})  y = Concat<axis=1>(b, a)", None),
        ("a = Slice(x, {0}, {2}, {1})  b = Slice(x, {2}, {6}, {1})  c = Concat<axis=1>(a, b)  y = Sin(c)", "Sin"),
        ("y1 = Slice(x, {2}, {END}, {1})  y2 = Slice(x, {0}, {2}, {1})", "Split"),
        ("y1 = Slice(x, {1}, {END}, {1})  y2 = Slice(x, {0}, {2}, {1})", None),
    ],
)
def test_slices_merge(body, ops):
    becomes(None, "float[N,6] x", body, ops)


def test_gathers_that_unbind_an_axis_become_a_split():
    body = "a = Gather(x, #0)  b = Gather(x, #-1)  y1 = Reshape(a, {-1,2})  y2 = Reshape(b, {-1,1})"
    becomes(None, "float[2,N,4] x", body, "Split Reshape Reshape")


def test_a_channels_last_region_loses_its_transposes():
    body = """a = Transpose<perm=[0,2,3,1]>(x)  b = Transpose<perm=[0,2,3,1]>(z)  s = Add(a, W[3])  m = Mul(s, b)
        c = Concat<axis=-1>(m, a)  p = Pad(c, {0,1,0,0,0,0,2,0})  y = Transpose<perm=[0,3,1,2]>(p)"""
    becomes(None, "float[N,3,2,4] x, float[N,3,2,4] z", body, "Add Mul Concat Pad")


def test_a_region_that_would_need_as_many_transposes_stays():
    becomes(None, "float[N,3] x, float[3,N] z", "t = Transpose(x)  y = Add(t, z)", None)


LAYERS = "t0 = Sin(x) " + " ".join(
    f"m{i} = MatMul(t{i}, W[4,4])  a{i} = Add(m{i}, W[4])  t{i + 1} = Tanh(a{i})" for i in range(6)
)


@pytest.mark.parametrize(("shape", "tail"), [("B,3,4", "Reshape"), ("B,N,4", "Shape Reshape")])
def test_rows_are_flattened_for_gemm(shape, tail):
    body = f"{LAYERS}  y = LayerNormalization<axis=2>(t6, W[4])"
    becomes(None, f"float[{shape}] x", body, f"Reshape Sin {'Gemm Tanh ' * 6} LayerNormalization {tail}")


def test_two_unknown_sizes_are_not_flattened_before_allowzero():
    becomes(None, "float[B,N,4] x", f"{LAYERS}  y = Cos(t6)", None, 13)


def test_one_layer_is_not_worth_flattening():
    becomes(None, "float[B,3,4] x", "m = MatMul(x, W[4,4])  y = Add(m, W[4])", None)
