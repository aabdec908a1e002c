"""Lowering of MatMulInteger with zero points."""

from __future__ import annotations

from onnx_opt.passes.lower.terms import Term, centred, combine, integer_sum, is_single, reshape, term, widen, zero_point
from onnx_opt.rewriter import Maybe, Node, Op, Rewriter, Tensor, rule

_NEGATIVE_AXES = 11


@rule(Op("MatMulInteger", "a", "b", Maybe("a_zero"), Maybe("b_zero"), name="node"))
def decompose_matmul_integer(rw: Rewriter, node: Node, a: Tensor, b: Tensor) -> Tensor | None:
    """Replace MatMulInteger's zero points by corrections to one plain integer product.

    (a - az) @ (b - bz) == a @ b - az * column_sums(b - bz) - bz * row_sums(a), exactly, in int32.
    """
    if node.input(2) is None and node.input(3) is None:
        return None
    a_zero, b_zero = zero_point(node.input(2)), zero_point(node.input(3))
    if a_zero is None and b_zero is None:
        return rw.rebuild(node, a, b)
    if not b.shape or (not a.shape and (len(b.shape) > 2 or rw.opset < _NEGATIVE_AXES)):
        return rw.decline("the rank of an operand is not known")
    a_rank, b_rank = len(a.shape or ()), len(b.shape)
    matrices = a_rank > 1 and b_rank > 1
    if not (_fits(a_zero, a_rank if matrices else 0) and _fits(b_zero, b_rank if matrices else min(b_rank - 1, 1))):
        return rw.decline("a zero point is not known to run along a's rows or b's columns")
    a_zero, b_zero = _aligned(rw, a_zero, (-1, 1)), _aligned(rw, b_zero, None)
    y = rw.rebuild(node, a, b)
    if a_zero is not None:
        sums = _column_sums(rw, b, b_zero, keepdims=matrices and b_rank > 2)
        y = rw.op("Sub", y, combine(rw, "Mul", a_zero, sums))
    if b_zero is not None:
        sums = integer_sum(rw, term(a), [a_rank - 1], keepdims=b_rank > 1)
        y = rw.op("Sub", y, combine(rw, "Mul", sums, b_zero))
    return y


def _fits(zero: Term | None, most_axes: int) -> bool:
    return zero is None or is_single(zero) or (zero.shape is not None and len(zero.shape) <= most_axes)


def _aligned(rw: Rewriter, zero: Term | None, vector_shape: tuple[int, ...] | None) -> Term | None:
    """The zero point in int32, in a shape that broadcasts against the product."""
    if zero is None:
        return None
    if is_single(zero):
        zero = reshape(rw, zero, ())
    elif vector_shape and len(zero.shape or ()) == 1:
        zero = reshape(rw, zero, vector_shape)
    return widen(rw, zero)


def _column_sums(rw: Rewriter, b: Tensor, zero: Term | None, *, keepdims: bool) -> Term:
    axis = max(b.info.rank - 2, 0)
    depth = b.info.dims[axis]
    if isinstance(depth, int):
        return centred(rw, integer_sum(rw, term(b), [axis], keepdims=keepdims), depth, zero)
    values = b if zero is None else combine(rw, "Sub", widen(rw, b), zero)
    return integer_sum(rw, values, [axis], keepdims=keepdims)
