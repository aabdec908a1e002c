"""Shape values, Reshape targets, broadcasts and indexing by ranges."""

import pytest

from tests.passes.simplify.shorthand import becomes

SIZES = """s = Shape(x)  b0 = Gather(s, #0)  n0 = Gather(s, #1)  b = Unsqueeze(b0, {0})  n = Unsqueeze(n0, {0})"""
RANGES = f"""{SIZES}  rows0 = Range(#0, b0, #1)  rows = Unsqueeze(rows0, {{1}})  columns = Range(#0, n0, #1)"""


@pytest.mark.parametrize(
    ("parts", "target"), [("b, n, {2,3}", [0, 0, 2, 3]), ("bn, {6}", [-1, 6]), ("{-1}, n, {6,1}", None)]
)
def test_a_computed_target_becomes_constant(parts, target):
    body = f"{SIZES}  bn = Mul(b, n)  t = Concat<axis=0>({parts})  y = Reshape(x, t)"
    result = becomes(None, "float[B,N,6] x", body, "Reshape", empty=target == [0, 0, 2, 3])
    assert result.graph.nodes[0].inputs[1].values.tolist() == (target or [0, 0, 6, 1])


def test_no_minus_one_is_put_beside_a_size_that_may_be_zero():
    body = f"{SIZES}  m = Mul(n, {{6}})  t = Concat<axis=0>(b, m)  y = Reshape<allowzero=1>(x, t)"
    becomes(None, "float[B,N,6] x", body, "Shape Shape Mul Concat Reshape")


def test_a_size_from_another_input_may_copy_a_size():
    body = "n = Shape(z)  t = Concat<axis=0>(n, {-1})  r = Reshape(x, t)  y = Shape(r)"
    becomes(None, "float[6,10] x, float[N] z", body, "Shape Concat Reshape Shape")


@pytest.mark.parametrize(("opset", "ops"), [(13, "Shape Gather"), (18, "Shape")])
def test_sizes_are_read_from_the_input(opset, ops):
    body = """t = Sin(x)  s = Shape(t)  a = Gather(s, #0)  b = Gather(s, #1)  a1 = Unsqueeze(a, {0})
        b1 = Unsqueeze(b, {0})  y = Concat<axis=0>(a1, b1)"""
    becomes(None, "float[B,N,6] x", body, ops, opset)


def test_equal_arithmetic_is_done_once():
    body = "s = Shape(x)  a = Add(s, s)  t = Sin(x)  u = Shape(t)  b = Mul(u, {2})  y = Concat<axis=0>(a, b)"
    becomes(None, "float[N] x", body, "Shape Add Concat")


def test_division_of_a_size_that_may_be_negative_truncates():
    becomes(None, "float[N] x", "s = Shape(x)  d = Sub(s, {4})  h = Div(d, {2})  y = Mul(h, {2})", None)


@pytest.mark.parametrize(
    ("body", "ops"),
    [
        ("t = Unsqueeze(x, {0})  y = Unsqueeze(t, {2})", "Unsqueeze"),
        ("t = Reshape(x, {0,0,2,3})  y = Flatten<axis=3>(t)", "Reshape"),
        ("t = Unsqueeze(x, {1})  u = Gather<axis=1>(t, #0)  y = Sin(u)", "Sin"),
        ("t = Flatten<axis=2>(x)  y = Reshape(t, {0,2,3})", "Reshape"),
    ],
)
def test_views_merge(body, ops):
    becomes("simplify-reshapes", "float[B,N,6] x", body, ops)


def test_a_zero_that_copies_an_intermediate_size_keeps_both_views():
    becomes("simplify-reshapes", "float[B,N,6] x", "t = Flatten<axis=2>(x)  y = Reshape(t, {0,0,1})", "Reshape")
    becomes("simplify-reshapes", "float[B,6,N] x", "t = Flatten<axis=2>(x)  y = Reshape(t, {0,0,1})", None, 13)


@pytest.mark.parametrize(
    ("body", "ops"),
    [
        ("e = Expand(v, s)  y = Add(x, e)", "Add"),
        ("e = ConstantOfShape(s)  t = Add(x, e)  y = Sin(t)", "Sin"),
        ("e = Expand(v, s)  t = Exp(e)  y = Mul(t, x)", "Exp Mul"),
        ("e = Expand(v, s)  y = Add(e, 1f)", "Shape Add Expand"),
        ("e = Expand(v, {1,1})  y = Expand(e, s)", "Shape Expand"),
        ("u = Unsqueeze(v, {0})  b = Shape<end=1>(x)  r = Concat<axis=0>(b, {1})  e = Tile(u, r)  y = Sub(x, e)", None),
    ],
)
def test_broadcasting_is_left_to_operators(body, ops):
    becomes(None, "float[B,N] x, float[N] v", f"s = Shape(x)  {body}", ops or "Unsqueeze Sub")


def test_a_tile_of_a_longer_axis_stays():
    becomes(None, "float[1,2] x", "y = Tile(x, {3,2})", None)


def test_repeated_indices_are_looked_up_once():
    body = "s = Shape<end=2>(x)  e = Expand(i, s)  g = Gather(W[2,3], e)  y = Add(x, g)"
    becomes(None, "float[B,N,3] x, int64[N] i", body, "Gather Add")


def test_a_padding_mask_collapses():
    body = f"""{RANGES}  flat = Reshape(x, {{-1}})  first = Mul(rows, n0)  at = Add(first, columns)
        picked = Gather(flat, at)  valid = GreaterOrEqual(columns, #0)  both = And(valid, picked)  y = Not(both)"""
    becomes(None, "bool[B,N] x", body, "Not")


def test_another_stride_is_a_real_gather():
    body = f"{RANGES}  flat = Reshape(x, {{-1}})  first = Mul(rows, #1)  at = Add(first, columns)  y = Gather(flat, at)"
    becomes(None, "float[B,N] x", body, "Shape Gather Gather Range Unsqueeze Range Reshape Add Gather")


@pytest.mark.parametrize(("bound", "ops"), [("n0", "Sin"), ("#3", "Shape Gather Range Less Where Sin")])
def test_only_a_comparison_with_one_outcome_goes(bound, ops):
    becomes(None, "float[B,N] x", f"{RANGES}  c = Less(columns, {bound})  t = Where(c, x, 0f)  y = Sin(t)", ops)


def points(first, second):
    return f"""{RANGES}  sum = Add({first}, {second})  box = Shape(sum)  i = Expand({first}, box)
        j = Expand({second}, box)  i1 = Unsqueeze(i, {{-1}})  j1 = Unsqueeze(j, {{-1}})  at = Concat<axis=-1>(i1, j1)"""


def test_gathering_every_point_in_order_goes():
    becomes(None, "float[B,N] x", f"{points('rows', 'columns')}  t = GatherND(x, at)  y = Sin(t)", "Sin")


@pytest.mark.parametrize(("column", "ops"), [(0, "Slice"), (-1, "Slice"), (2, "Slice Slice")])
def test_assigning_a_column_is_a_concat(column, ops):
    body = f"{points('rows', f'{{{column}}}')}  y = ScatterND(x, at, v)"
    becomes(None, "float[B,4] x, float[B,1] v", body, f"{ops} Concat")


def test_a_scatter_that_adds_stays():
    body = 'at = Unsqueeze({0,1}, {1})  y = ScatterND<reduction="add">(x, at, W[2])'
    becomes(None, "float[2] x", body, "ScatterND")
