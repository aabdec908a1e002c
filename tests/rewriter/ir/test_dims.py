import itertools
import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnx_opt.rewriter.ir import dims
from onnx_opt.rewriter.ops.tensor.slicing import slice_span

N, M = dims.named("n"), dims.named("m")
POINTS = list(itertools.product([0, 1, 2, 5, 12], repeat=2))
FUNCTIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "min": dims.minimum, "max": dims.maximum}

trees = st.recursive(
    st.sampled_from(["n", "m"]) | st.integers(-4, 9),
    lambda inner: (
        st.tuples(st.sampled_from(list(FUNCTIONS)), inner, inner)
        | st.tuples(st.sampled_from(["//", "%"]), inner, st.sampled_from([1, 2, 3, 4, 6, -2, ("+", "m", 1)]))
    ),
    max_leaves=7,
)
quick = settings(max_examples=300, derandomize=True, deadline=None, database=None)


def compute(tree, n, m):
    if not isinstance(tree, tuple):
        return {"n": n, "m": m}.get(tree, tree)
    function = (FUNCTIONS | {"//": operator.floordiv, "%": operator.mod})[tree[0]]
    return function(compute(tree[1], n, m), compute(tree[2], n, m))


def at(dim, n, m):
    return dims.evaluate(dim, {N.atom: n, M.atom: m})


@quick
@given(trees)
def test_an_expression_has_the_value_and_bounds_of_plain_arithmetic(tree):
    dim = compute(tree, N, M)
    low, high = dims.bounds(dim)
    for point in POINTS:
        assert low <= compute(tree, *point) <= high
        assert "?" in repr(dim) or at(dim, *point) == compute(tree, *point)


@quick
@given(trees, trees)
def test_what_is_proved_holds_everywhere(first, second):
    a, b = compute(first, N, M), compute(second, N, M)
    values = [(compute(first, *point), compute(second, *point)) for point in POINTS]
    assert not dims.at_most(a, b) or all(x <= y for x, y in values)
    assert not dims.vanishes_with(a, b) or all(x == 0 for x, y in values if y == 0)
    assert (quotient := dims.exact_quotient(a, b)) is None or quotient * b == a


BOUNDS = [0, 1, 3, -1, -3, 2**63 - 1, -(2**63), N, M, N - 1, M + 1]


@pytest.mark.parametrize("step", [1, 2, -1, -2])
def test_a_symbolic_slice_has_the_length_of_each_concrete_one(step):
    for size, start, end in itertools.product([N, 2 * N - 1, 4], BOUNDS, BOUNDS):
        span = slice_span(size, start, end, step)
        for point in POINTS if span else ():
            if at(size, *point) >= 0:
                assert at(span[1], *point) == slice_span(*(at(dim, *point) for dim in (size, start, end)), step)[1]


def test_equal_expressions_have_one_form():
    assert (N + 1) * (N - 1) == N * N - 1
    assert (12 * N * M) // (3 * M) == 4 * N
    assert (N // 2) // 2 == N // 4
    assert (2 * N + 1) // 2 == N
    assert N - N == 0
    assert dims.minimum(N, M) == dims.minimum(M, N)
    assert 2 * (N // 2) != N


def test_unknowns_equal_only_themselves():
    first, second = dims.unknown(), dims.unknown()
    assert first != second
    assert sorted([second, first + 1, N * M, 3], key=dims.vagueness) == [3, N * M, first + 1, second]


def test_a_name_that_looks_like_an_expression_is_one_size():
    assert dims.named("n + 1") != N + 1


def test_broadcasting_assumes_only_that_it_succeeds():
    assert dims.broadcast_shapes((N, 1, N), (M, 3)) == (N, M, 3)
    assert dims.broadcast(dims.minimum(N, 512), N) == N
    assert [at(dims.broadcast(N, M), *point) for point in [(1, 5), (5, 1), (0, 1)]] == [5, 5, 0]
    with pytest.raises(ValueError, match="do not broadcast"):
        dims.broadcast(2, 3)


def test_an_expression_that_keeps_growing_is_cut_short():
    dim = N
    for _ in range(200):
        dim = dims.minimum(dim * dim + M, dim + 7) // 3
    assert len(repr(dim)) < 2000
