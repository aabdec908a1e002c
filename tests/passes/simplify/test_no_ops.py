import pytest

from tests.passes.simplify.shorthand import becomes


@pytest.mark.parametrize(
    "body",
    [
        "t = Identity(x)",
        "t = Dropout(x, 0.5f, false)",
        "t = Sum(x)",
        "t = Concat<axis=0>(x)",
        "t = Reshape(x, {0,1,4})",
        "t = Expand(x, {1,4})",
        "s = Shape(x)  t = Expand(x, s)",
        "t = Tile(x, {1,1,1})",
        "t = Transpose<perm=[0,1,2]>(x)",
        "t = Slice(x, {0,-9}, {END,4}, {0,2})",
        "t = Slice(x, {-1}, {-END}, {1}, {-1})",
        "t = Pad(x, {0,0,0,0,0,0})",
        "t = ReduceSum(x, {1})",
        "e = Slice(x, {4}, {4}, {2})  t = Concat<axis=2>(e, x)",
        "t = Add(0f, x)",
        "t = Div(x, 1f)",
        "t = Pow(x, #1)",
        "n = Neg(x)  t = Neg(n)",
        "t = Max(x, x)",
        "t = Where(false, 3f, x)",
        "t = Cast<to=1>(x)",
        "t = CastLike(x, 1f)",
        "d = Cast<to=11>(x)  t = Cast<to=1>(d)",
    ],
)
def test_a_no_op_goes(body):
    becomes("remove-no-ops", "float[N,1,4] x", f"{body}  y = Sin(t)", "Sin")


@pytest.mark.parametrize(
    "body",
    [
        "y = Sub(0f, x)",
        "y = Div(1f, x)",
        "y = Slice(x, {-1}, {-END}, {2}, {-1})",
        "y = Slice(x, {0}, {3}, {0})",
        "y = Pad(x, {0,0,1,0,0,-1})",
        "y = ReduceL2(x, {1})",
        "y = Expand(x, {3,4})",
        "y = Where(true, 3f, x)",
        "t, y = Dropout(x)",
        "h = Cast<to=10>(x)  y = Cast<to=1>(h)",
        "i = Cast<to=7>(x)  y = Cast<to=9>(i)",
    ],
)
def test_what_only_looks_like_one_stays(body):
    becomes("remove-no-ops", "float[N,1,4] x", body, None)


def test_a_neutral_constant_that_widens_stays():
    body = "z = ConstantOfShape({3,4})  y = Add(x, z)"
    becomes(["fold-constants", "remove-no-ops"], "float[N,1,4] x", body, "Add")


def test_a_pool_of_one_goes_unless_it_strides():
    body = "t = MaxPool<kernel_shape=[1]>(x)  y = MaxPool<kernel_shape=[1], strides=[2]>(t)"
    becomes("remove-no-ops", "float[N,1,4] x", body, "MaxPool")


def test_a_negated_condition_swaps_the_branches():
    becomes("remove-no-ops", "bool[N] c, float[N] x", "n = Not(c)  y = Where(n, x, 2f)", "Where")


@pytest.mark.parametrize(("source", "middle", "ops"), [("int32", 7, "Cast"), ("bool", 1, "Cast"), ("int64", 11, None)])
def test_only_a_lossless_cast_is_skipped(source, middle, ops):
    becomes("remove-no-ops", f"{source}[N] x", f"t = Cast<to={middle}>(x)  y = Cast<to=5>(t)", ops)
