"""Activation functions that exporters spell out."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, field
from typing import Any

from onnx_opt.passes.analysis.affine import affine, affine_step, factors, polynomial, scalar
from onnx_opt.passes.analysis.producers import is_private
from onnx_opt.passes.analysis.sensitivity import Use, rounding_matters
from onnx_opt.passes.fuse.matching import FUSED_TYPES, is_close, is_polynomial, literal
from onnx_opt.passes.simplify.forms import producer
from onnx_opt.rewriter import Const, Node, OneOf, Op, Rewriter, RuleSet, Tensor, rule
from onnx_opt.rewriter.patterns import attribute

_ERF_ARGUMENT = (0.0, math.sqrt(0.5))
_TANH_ARGUMENT = (0.0, math.sqrt(2 / math.pi), 0.0, 0.044715 * math.sqrt(2 / math.pi))
# Runtimes compute these functions to an absolute error, so their tails are zero or noise.
_NEEDS_TAIL = Use.STEP | Use.NEAR_ZERO
_GATES = ("Erf", "Tanh", "Sigmoid", "HardSigmoid", "Clip")


@dataclass(frozen=True)
class _Gated:
    """`x * gate` equals `scale * op(x)`."""

    op: str
    since: int
    scale: float
    attrs: dict[str, Any] = field(default_factory=dict)


@rule(Op(("Mul", "Div"), ..., name="node"), exact=False)
def fuse_gated_activation(rw: Rewriter, node: Node) -> Tensor | None:
    """x * gate(x), among any other factors, is Gelu, Swish, HardSwish or Mish."""
    product = node.outputs[0]
    if product.dtype not in FUSED_TYPES or _is_multiplied_further(rw, product):
        return None
    coefficient, terms = factors(rw, product)
    for x, gate in itertools.permutations(terms, 2):
        if (found := _gated(rw, x, gate)) is None:
            continue
        if rounding_matters(rw, product, _NEEDS_TAIL):
            return rw.decline("its exact values or its tail could matter")
        if rw.can_use(found.since):
            result = rw.op(found.op, x, opset=found.since, **found.attrs)
        elif found.op == "HardSwish" and not producer(rw, gate, "HardSigmoid"):
            result = rw.op("Mul", x, rw.op("HardSigmoid", x, alpha=1 / 6, beta=0.5))
        else:
            return rw.decline(f"{found.op} needs opset {found.since}")
        terms.remove(x)
        terms.remove(gate)
        for other in terms:
            result = rw.op("Mul", result, other)
        rest = coefficient * found.scale
        return result if is_close(rest, 1, x) else rw.op("Mul", result, literal(rest, x))
    return None


@rule(Op(("Mul", "Div", "Clip"), ..., name="node"), exact=False)
def fuse_hard_sigmoid(rw: Rewriter, node: Node) -> Tensor | None:
    """A line clipped to [0, h], and divided by h."""
    outer = affine(rw, node.outputs[0], private=True)
    clip = producer(rw, outer.x, "Clip")
    if clip is None or outer.shift or outer.x.dtype not in FUSED_TYPES or not (height := _ramp_height(clip)):
        return None
    line = affine(rw, clip.inputs[0], private=True)
    removable = is_private(clip.inputs[0]) and (clip is node or is_private(outer.x))
    if not removable or not line.shift or not is_close(outer.scale * height, 1, outer.x):
        return None
    if rounding_matters(rw, node.outputs[0], _NEEDS_TAIL):
        return rw.decline("its exact values could matter")
    return rw.op("HardSigmoid", line.x, alpha=line.scale / height, beta=line.shift / height)


@rule(Op("Max", "a", "b"))
def fuse_leaky_maximum(rw: Rewriter, a: Tensor, b: Tensor) -> Tensor | None:
    """max(x, slope * x), for a slope below one."""
    for x, other in ((a, b), (b, a)):
        if (slope := _slope(rw, other, x)) is not None and 0 < slope < 1:
            return rw.op("LeakyRelu", x, alpha=slope)
    return None


@rule(Op("Where", Op(("Greater", "GreaterOrEqual"), "x", Const("zero", value=0)), "x", "negative"))
def fuse_leaky_choice(rw: Rewriter, x: Tensor, zero: Tensor, negative: Tensor) -> Tensor | None:
    """x where it is positive, else slope * x."""
    slope = _slope(rw, negative, x)
    return None if slope is None or scalar(zero, x) is None else rw.op("LeakyRelu", x, alpha=slope)


@rule(OneOf(Op("Reciprocal", "divisor"), Op("Div", Const("one", value=1), "divisor")), exact=False)
def fuse_sigmoid(rw: Rewriter, divisor: Tensor, one: Tensor | None = None) -> Tensor | None:
    """1 / (1 + exp(-x))."""
    power = _one_plus(rw, divisor, "Exp")
    negation = power and affine_step(rw, power)
    if not negation or (negation.scale, negation.shift) != (-1, 0) or (one and scalar(one, divisor) is None):
        return None
    if rounding_matters(rw, rw.node.outputs[0], _NEEDS_TAIL):
        return rw.decline("its exact values or its tail could matter")
    return rw.op("Sigmoid", negation.x)


@rule(Op("Log", "total"), exact=False)
def fuse_softplus(rw: Rewriter, total: Tensor) -> Tensor | None:
    """log(1 + exp(x))."""
    x = _one_plus(rw, total, "Exp")
    if x and rounding_matters(rw, rw.node.outputs[0], Use.STEP):
        return rw.decline("the rounding could matter")
    return x and rw.op("Softplus", x)


@rule(Op("Div", "x", "divisor"), exact=False)
def fuse_softsign(rw: Rewriter, x: Tensor, divisor: Tensor) -> Tensor | None:
    """x / (1 + |x|)."""
    return rw.op("Softsign", x) if _one_plus(rw, divisor, "Abs") is x else None


def _is_multiplied_further(rw: Rewriter, product: Tensor) -> bool:
    user = product.only_user
    if user is None or user.graph is not rw.graph:
        return False
    return bool(producer(rw, user.outputs[0], "Mul") or (user.is_op("Div") and affine_step(rw, user.outputs[0])))


def _gated(rw: Rewriter, x: Tensor, gate: Tensor) -> _Gated | None:
    outer = affine(rw, gate)
    node = producer(rw, outer.x, *_GATES)
    if node is None or not is_private(gate) or not is_private(outer.x):
        return None
    argument = node.inputs[0]
    if outer.shift:
        # Erf and Tanh are odd, so 1 - f(-a) is 1 + f(a).
        sign = math.copysign(1, outer.scale / outer.shift)
        wanted = {"Erf": _ERF_ARGUMENT, "Tanh": _TANH_ARGUMENT}.get(node.op)
        if not wanted or not is_close(sign * outer.scale, outer.shift, x):
            return None
        if not is_polynomial(rw, argument, x, *(sign * term for term in wanted)):
            return None
        return _Gated("Gelu", 20, 2 * outer.shift, {"approximate": "tanh"} if node.op == "Tanh" else {})
    if node.op == "Tanh":
        softplus = producer(rw, argument, "Softplus")
        return _Gated("Mish", 18, outer.scale) if softplus and softplus.inputs[0] is x else None
    if node.op == "Sigmoid":
        if is_polynomial(rw, argument, x, *(2 * term for term in _TANH_ARGUMENT)):
            return _Gated("Gelu", 20, outer.scale, {"approximate": "tanh"})
        slope = _slope(rw, argument, x)
        return None if slope is None else _Gated("Swish", 24, outer.scale, {} if slope == 1 else {"alpha": slope})
    if node.op == "HardSigmoid" and (alpha := attribute(node, "alpha")):
        is_hard_swish = is_polynomial(rw, argument, x, (0.5 - attribute(node, "beta")) / alpha, 1 / (6 * alpha))
        return _Gated("HardSwish", 14, outer.scale) if is_hard_swish else None
    if node.op == "Clip" and (height := _ramp_height(node)) and is_polynomial(rw, argument, x, height / 2, height / 6):
        return _Gated("HardSwish", 14, outer.scale * height)
    return None


def _ramp_height(clip: Node) -> float | None:
    """h, if the node clips to [0, h]."""
    low, high = (
        scalar(bound) if (bound := clip.input(index)) else clip.attrs.get(name)
        for index, name in ((1, "min"), (2, "max"))
    )
    return high if low == 0 and high is not None and 0 < high < math.inf else None


def _slope(rw: Rewriter, tensor: Tensor, x: Tensor) -> float | None:
    """a, if the tensor is a * x."""
    found = polynomial(rw, tensor, x) if x.dtype in FUSED_TYPES else None
    return None if found is None or found[0] or found[2:].any() else float(found[1])


def _one_plus(rw: Rewriter, tensor: Tensor, op: str) -> Tensor | None:
    """x, if the tensor is 1 + op(x)."""
    step = affine_step(rw, tensor)
    if step is None or (step.scale, step.shift) != (1, 1) or tensor.dtype not in FUSED_TYPES:
        return None
    node = producer(rw, step.x, op)
    return node.inputs[0] if node else None


fuse_activations = RuleSet(
    "fuse-activations",
    "Fuse Gelu, Swish, HardSwish, HardSigmoid, Mish, LeakyRelu, Sigmoid, Softplus and Softsign.",
    [
        fuse_gated_activation,
        fuse_hard_sigmoid,
        fuse_leaky_maximum,
        fuse_leaky_choice,
        fuse_sigmoid,
        fuse_softplus,
        fuse_softsign,
    ],
)
