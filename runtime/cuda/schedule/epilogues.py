"""Finds the part of an expression that a library can fuse: activation(product + bias + residual)."""

from __future__ import annotations

from dataclasses import dataclass

from onnx_opt.rewriter.ir import dtypes
from onnx_opt.runtime.cuda.ir import movement
from onnx_opt.runtime.cuda.ir.expressions import HALVES, Apply, Expr, Load, Scalar, pending_view
from onnx_opt.runtime.cuda.ir.launches import Activation
from onnx_opt.runtime.cuda.ir.weights import is_weight


@dataclass(frozen=True)
class Epilogue:
    root: Expr
    """The part of the expression that it computes."""
    bias: Load | None = None
    residual: Load | None = None
    activation: Activation = ""


def largest_epilogue(expr: Expr, activations: dict[str, Activation]) -> Epilogue:
    """`expr` has the product's columns as its last axis. `activations` are the functions that the library has."""
    part = expr
    while True:
        found = _match(part, activations)
        if found and not pending_view(replaced(expr, part, Scalar(0, part.dtype, part.shape))):
            return found
        assert isinstance(part, Apply), "the bare product always matches"
        part = next(operand for operand in part.operands if pending_view(operand))


def replaced(expr: Expr, old: Expr, new: Expr) -> Expr:
    done = {old: new}

    def rebuilt(part: Expr) -> Expr:
        if isinstance(old, Load) and isinstance(part, Load) and part.buffer is old.buffer:
            return new
        if part not in done and isinstance(part, Apply) and part.pending and not part.stored:
            done[part] = Apply(part.function, part.dtype, *map(rebuilt, part.operands))
        return done.get(part, part)

    return rebuilt(expr)


def _match(root: Expr, activations: dict[str, Activation]) -> Epilogue | None:
    total = _without_casts(root)
    activation: Activation = ""
    if isinstance(total, Apply) and total.function in activations:
        limit = total.operands[-1]
        if total.function == "maximum" and not (isinstance(limit, Scalar) and limit.value == 0):
            return None
        activation = activations[total.function]
        total = total.operands[0]
    terms = _terms(total)
    views = [term for term in terms if isinstance(term, Load)]
    products = [view for view in views if view.pending]
    others = [view for view in views if not view.pending]
    if len(views) < len(terms) or len(products) != 1:
        return None
    last = 1 << (len(root.shape) - 1)
    biases = [view for view in others if view.axes == last and _is_bias(view)]
    residuals = [view for view in others if view not in biases]
    if len(biases) > 1 or len(residuals) > 1 or any(not _is_residual(view, products[0]) for view in residuals):
        return None
    return Epilogue(root, next(iter(biases), None), next(iter(residuals), None), activation)


def _is_bias(view: Load) -> bool:
    row = view.moved(view.shape[-1:], view.strides[-1:], view.offset)
    return is_weight(row) and not view.may_overflow_fp16


def _is_residual(view: Load, product: Load) -> bool:
    return view.buffer.dtype == product.buffer.dtype and view.strides == product.strides


def _terms(expr: Expr) -> list[Expr]:
    expr = _without_casts(expr)
    if isinstance(expr, Apply) and expr.function == "add" and expr.pending:
        return [term for operand in expr.operands for term in _terms(operand)]
    return [expr]


def _without_casts(expr: Expr) -> Expr:
    """A float16 model widens around each operator; a library's epilogue works in float32 anyway."""
    while isinstance(expr := movement.resolved(expr), Apply) and expr.function == "cast":
        source = expr.operands[0]
        view = pending_view(source)
        narrows = expr.dtype in HALVES and view is not None and view.buffer.dtype == expr.dtype
        if not (narrows or (source.dtype in HALVES and expr.dtype == dtypes.FLOAT32)):
            break
        expr = source
    return expr
