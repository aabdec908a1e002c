import numpy as np
import pytest

from tests.rewriter.ops.single_node import agree, compute, sample

FACTORS = [((3, 4), (4, 5)), ((2, 3, 4), (4, 5)), ((2, 1, 3, 4), (3, 4, 5)), ((4,), (2, 4, 5)), ((3, 4), (4,))]


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int32", "int64"])
@pytest.mark.parametrize(("a", "b"), [*FACTORS, ((4,), (4,)), ((2, 0, 4), (4, 5)), ((2, 3, 0), (0, 5))])
def test_matmul(a, b, dtype):
    agree("MatMul", sample(*a, dtype=dtype), sample(*b, dtype=dtype), tolerance=1e-3 if dtype == "float16" else 1e-6)


def test_large_integers_stay_exact():
    agree("MatMul", np.array([[2**40 + 1, 3]]), np.array([[2**20 + 1], [5]]))


@pytest.mark.parametrize(("a", "b"), FACTORS)
@pytest.mark.parametrize("zeros", [0, 1, 2])
def test_matmul_integer(a, b, zeros):
    zero_points = [sample(dtype="uint8"), sample(dtype="uint8", seed=1)][:zeros]
    agree("MatMulInteger", sample(*a, dtype="uint8"), sample(*b, dtype="uint8"), *zero_points)


def test_zero_points_for_rows_and_columns():
    a, b = sample(3, 3, dtype="uint8"), sample(3, 3, dtype="int8")
    a_zero, b_zero = sample(3, dtype="uint8"), sample(3, dtype="int8")
    want = (a.astype("int32") - a_zero[:, None]) @ (b.astype("int32") - b_zero)
    agree("MatMulInteger", a, b, a_zero, b_zero, want=[want])


def test_integer_sums_stay_exact_past_float32():
    a, b = np.full((2, 3001), 255, "uint8"), np.full((3001, 2), -128, "int8")
    agree("MatMulInteger", a, b, None, np.array(127, "int8"), want=[np.full((2, 2), -255 * 255 * 3001, "int32")])


@pytest.mark.parametrize("bias", [None, (), (5,), (3, 1), (3, 5)])
@pytest.mark.parametrize(("trans_a", "trans_b"), [(0, 0), (0, 1), (1, 0)])
def test_gemm(bias, trans_a, trans_b):
    a, b = sample(4, 3) if trans_a else sample(3, 4), sample(5, 4) if trans_b else sample(4, 5)
    agree("Gemm", a, b, None if bias is None else sample(*bias), alpha=0.5, beta=2.0, transA=trans_a, transB=trans_b)


def test_a_bias_cannot_enlarge_a_gemm():
    with pytest.raises(ValueError, match="does not broadcast"):
        compute("Gemm", sample(1, 4), sample(4, 5), sample(3, 5))


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bij,bjk->bik", [(2, 3, 4), (2, 4, 5)]),
        ("bhqd, bkhd -> bqhk", [(2, 3, 4, 5), (2, 6, 3, 5)]),
        ("...ij,...jk", [(2, 1, 3, 4), (5, 4, 2)]),
        ("ij,jk,kl->li", [(2, 3), (3, 4), (4, 5)]),
        ("ij,ij->j", [(1, 3), (2, 3)]),
        ("i,j", [(2,), (3,)]),
        ("bA", [(2, 3)]),
        ("...ii->...i", [(2, 3, 3)]),
        ("iii", [(3, 3, 3)]),
        ("ij,->", [(2, 3), ()]),
        ("ij,jk", [(2, 0), (0, 3)]),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_einsum(equation, shapes, dtype):
    inputs = [sample(*shape, dtype=dtype) for shape in shapes]
    agree("Einsum", *inputs, equation=equation, want=[np.asarray(np.einsum(equation, *inputs))])


@pytest.mark.parametrize("equation", ["i", "ij->k", "ij->ii", "i.j", "ij,jk"])
def test_a_wrong_equation_fails(equation):
    with pytest.raises(ValueError):
        compute("Einsum", sample(2, 2), equation=equation)
