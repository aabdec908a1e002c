"""Reads softmax(scale * Q K^T + mask) V from a graph, spelled out or as an Attention node."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Literal

from onnx_opt.passes.analysis.affine import affine_step, scalar
from onnx_opt.passes.analysis.producers import is_private
from onnx_opt.passes.fuse.attention.positions import uniform_value
from onnx_opt.passes.fuse.attention.products import PRODUCTS, queries_and_keys
from onnx_opt.passes.fuse.heads import PLAIN, TRANSPOSED, Order
from onnx_opt.passes.fuse.matching import MismatchError, refuse
from onnx_opt.passes.fuse.views import RESHAPES, views
from onnx_opt.passes.simplify.forms import producer
from onnx_opt.rewriter import Node, Rewriter, Tensor
from onnx_opt.rewriter.ir import dims, dtypes
from onnx_opt.rewriter.ir.dims import Dim, Shape
from onnx_opt.rewriter.patterns import attribute

_LONGEST_CHAIN = 16


@dataclass(frozen=True)
class Operand:
    """A tensor that holds [batch, heads, length, size], with those axes in `order`."""

    tensor: Tensor
    shape: Shape
    order: Order = PLAIN


@dataclass(frozen=True)
class MaskStep:
    """One change to the scores.

    add: adds `value * tensor`.
    keep, drop: puts `value` where `tensor` is false, or true.
    floor: raises them to at least `value`.
    """

    kind: Literal["add", "keep", "drop", "floor"]
    tensor: Tensor
    value: float
    leading: Shape
    """The scores' axes before the last two, at this step."""


@dataclass
class Attention:
    query: Operand
    key: Operand
    value: Operand
    scale: float
    steps: list[MaskStep] = field(default_factory=list)
    softcap: float = 0.0
    softmax_precision: int | None = None
    is_causal: bool = False
    """Whether query i sees only the keys up to i, whatever the mask."""
    is_spelled_out: bool = True


def read_node(node: Node) -> Attention:
    query, key, value = (Operand(tensor, _shape(tensor)) for tensor in node.inputs[:3])
    size, mask = query.shape[-1], node.input(3)
    if not isinstance(size, int):
        refuse("the size of a head is unknown")
    steps = []
    if mask:
        if _shape(mask)[-1:] != key.shape[2:3]:
            refuse("the mask may be shorter than the keys")
        is_boolean = mask.dtype == dtypes.BOOL
        steps.append(MaskStep("keep" if is_boolean else "add", mask, -math.inf if is_boolean else 1, query.shape[:2]))
    return Attention(
        query,
        key,
        value,
        node.attrs.get("scale", 1 / math.sqrt(size)),
        steps,
        node.attrs.get("softcap", 0.0),
        node.attrs.get("softmax_precision"),
        is_causal=bool(node.attrs.get("is_causal")),
        is_spelled_out=False,
    )


def find_softmax(rw: Rewriter, weights: Tensor) -> Node | None:
    """The Softmax that gives these weights, through reshapes, casts and the guard against NaN."""
    for _ in range(_LONGEST_CHAIN):
        node = producer(rw, weights, "Softmax", "Cast", "Where", *RESHAPES)
        if node is None or node.op == "Softmax":
            return node
        weights = node.inputs[-1 if node.op == "Where" else 0]
    return None


def read_spelled_out(rw: Rewriter, softmax: Node, weights: Tensor, value: Tensor) -> Attention:
    """Read the attention whose weights come from `softmax`."""
    _check_weights(rw, weights, softmax)
    scores = _Scores(rw, softmax, weights)
    query, key = queries_and_keys(rw, scores.product)
    if query.dtype != value.dtype:
        refuse("queries and values have different types")
    batch, heads = _batch_and_heads(rw, query, scores.leading_shapes)
    operands = [
        _operand(tensor, order, batch, heads, leading)
        for tensor, order, leading in (
            (query, PLAIN, _shape(scores.product.outputs[0])[:-2]),
            (key, TRANSPOSED, _shape(scores.product.outputs[0])[:-2]),
            (value, PLAIN, _shape(weights)[:-2]),
        )
    ]
    precision = None if softmax.inputs[0].dtype == value.dtype else dtypes.to_onnx(dtypes.FLOAT32)
    return Attention(operands[0], operands[1], operands[2], scores.scale, scores.steps, scores.softcap, precision)


class _Scores:
    """Walks from the Softmax back to the product of queries and keys."""

    def __init__(self, rw: Rewriter, softmax: Node, weights: Tensor) -> None:
        self._rw = rw
        self.scale, self.softcap = 1.0, 0.0
        self.steps: list[MaskStep] = []
        self.leading_shapes = [_shape(weights)[:-2]]
        scores = softmax.inputs[0]
        if scores.dtype not in (weights.dtype, dtypes.FLOAT32):
            refuse("the softmax has a type of its own")
        for _ in range(_LONGEST_CHAIN):
            if not is_private(scores):
                refuse("something else reads the scores")
            self.leading_shapes.append(_shape(scores)[:-2])
            if product := producer(rw, scores, *PRODUCTS):
                self.product = product
                if not 0 < self.scale < math.inf:
                    refuse("the scale is not positive")
                return
            scores = self._step_back(scores, weights)
        refuse("the scores do not come from a product")

    def _step_back(self, scores: Tensor, weights: Tensor) -> Tensor:
        rw = self._rw
        if (step := affine_step(rw, scores)) and not step.shift:
            self.scale *= step.scale
            return step.x
        if node := producer(rw, scores, *RESHAPES):
            _check_keeps_matrices(node)
            return node.inputs[0]
        if (node := producer(rw, scores, "Cast")) and node.inputs[0].dtype == weights.dtype and not self.steps:
            return node.inputs[0]
        splits = {"Add": self._split_sum, "Sub": self._split_sum, "Where": self._split_choice, "Max": self._split_floor}
        if self.softcap or not (node := producer(rw, scores, "Tanh", *splits)) or self.scale <= 0:
            refuse("the scores pass through something other than a scale, a soft cap and masks")
        if node.op == "Tanh":
            self.softcap = self.scale  # cap * tanh(x) is cap * tanh(cap * x / cap), so the scale carries on
            return node.inputs[0]
        if scores.dtype != weights.dtype:
            refuse("the mask has a type of its own")
        inner, mask = splits[node.op](node)
        if len(_shape(inner)) != len(_shape(scores)):
            refuse("the mask adds axes to the scores")
        self.steps.insert(0, replace(mask, leading=_shape(scores)[:-2]))
        return inner

    def _split_sum(self, node: Node) -> tuple[Tensor, MaskStep]:
        left, right = node.inputs
        if node.op == "Add" and not _comes_from_product(self._rw, left, _LONGEST_CHAIN // 2):
            left, right = right, left
        return left, MaskStep("add", right, self.scale if node.op == "Add" else -self.scale, ())

    def _split_floor(self, node: Node) -> tuple[Tensor, MaskStep]:
        scores, floor = node.inputs[0], node.inputs[-1]
        if len(node.inputs) != 2 or (lowest := scalar(floor, scores)) is None:
            refuse("the scores are raised to something other than one number")
        return scores, MaskStep("floor", floor, lowest * self.scale, ())

    def _split_choice(self, node: Node) -> tuple[Tensor, MaskStep]:
        condition, when_true, when_false = node.inputs
        if (fill := uniform_value(self._rw, when_false)) is not None and _fits(when_false, when_true):
            return when_true, MaskStep("keep", condition, fill * self.scale, ())
        if (fill := uniform_value(self._rw, when_true)) is not None and _fits(when_true, when_false):
            return when_false, MaskStep("drop", condition, fill * self.scale, ())
        raise MismatchError("masked scores are not replaced by one number")


def _fits(fill: Tensor, scores: Tensor) -> bool:
    return dims.broadcast_shapes(_shape(fill), _shape(scores)) == scores.shape


def _comes_from_product(rw: Rewriter, tensor: Tensor, depth: int) -> bool:
    if not is_private(tensor) or depth == 0:
        return False
    if producer(rw, tensor, *PRODUCTS):
        return True
    node = producer(rw, tensor, "Add", "Sub", "Mul", "Div", "Where", "Max", "Tanh", "Cast", *RESHAPES)
    return node is not None and any(_comes_from_product(rw, inner, depth - 1) for inner in node.inputs)


def _check_weights(rw: Rewriter, weights: Tensor, softmax: Node) -> None:
    rank, dtype = len(_shape(softmax.inputs[0])), weights.dtype
    if rank < 2 or attribute(softmax, "axis") not in (-1, rank - 1):
        refuse("the softmax is not over the keys")
    readers = 1
    while True:
        node = weights.producer
        assert node is not None
        if weights.is_output or len(weights.outputs) != readers:
            refuse("something else reads the attention weights")
        if weights.dtype not in (dtype, dtypes.FLOAT32):
            refuse("the attention weights are rounded to another type")
        if node is softmax:
            return
        weights, readers = node.inputs[0], 1
        if node.op == "Where":
            test, weights, readers = producer(rw, node.inputs[0], "IsNaN"), node.inputs[2], 2
            if test is None or test.inputs[0] is not weights or scalar(node.inputs[1], weights) != 0:
                refuse("the attention weights are masked after the softmax")
        elif node.op != "Cast":
            _check_keeps_matrices(node)


def _check_keeps_matrices(reshape: Node) -> None:
    if _shape(reshape.inputs[0])[-2:] != _shape(reshape.outputs[0])[-2:]:
        refuse("a reshape may mix the rows of the scores")


def _batch_and_heads(rw: Rewriter, query: Tensor, leading_shapes: list[Shape]) -> tuple[Dim, int]:
    """Tell heads from the batch. Where the scores have one axis for both, the queries' layout shows the seam."""
    leading = max(leading_shapes, key=len)
    if len(leading) == 1 and len(_shape(query)) == 3:
        for view in views(rw, query, scaled=True):
            axes = view.axes(_shape(query))
            if axes and axes[0] and len(axes[2]) == 1 and axes[0][-1][1] == axes[2][0][0] * axes[2][0][1]:
                leading = _seam(leading[0], axes[0][-1][0])
                break
    if len(leading) < 2:
        return dims.volume(leading), 1
    if not isinstance(leading[-1], int):
        refuse("the number of heads is unknown")
    return dims.volume(leading[:-1]), leading[-1]


def _seam(total: Dim, inner: Dim) -> Shape:
    heads = inner if isinstance(inner, int) else math.gcd(*inner.terms.values())
    batch = dims.exact_quotient(total, heads)
    return (total,) if batch is None else (batch, heads)


def _operand(tensor: Tensor, order: Order, batch: Dim, heads: int, leading: Shape) -> Operand:
    shape = _shape(tensor)
    if len(shape) < 2:
        refuse("an operand is a vector")
    own = as_batch_and_heads(shape[:-2], leading, batch, heads)
    return Operand(tensor, tuple((*own, *shape[-2:])[axis] for axis in order), order)


def spread_over_batch(shape: Shape, leading: Shape, heads: Dim) -> Shape:
    """A mask's leading axes. One that varies along part of the batch, as Swin's does by window, takes all of it."""
    own = shape[:-2]
    is_partial = len(leading) > 2 and leading[-1] == heads and len(own) <= len(leading) and dims.volume(own[:-1]) != 1
    return (*leading[:-1], own[-1]) if is_partial else own


def as_batch_and_heads(own: Shape, leading: Shape, batch: Dim, heads: Dim) -> Shape:
    """The two leading axes of a tensor whose own ones broadcast with the scores' `leading`."""
    if len(own) > len(leading):
        refuse("an operand adds axes to the scores")
    own = (1,) * (len(leading) - len(own)) + own
    if len(leading) == 2 and leading[1] == heads:
        return own
    if dims.volume(own) == 1:
        return 1, 1
    if dims.volume(leading) == batch * heads:
        if own == leading:
            return batch, heads
        if leading[-1] == heads and (own[:-1] == leading[:-1] or dims.volume(own[:-1]) == 1):
            return dims.volume(own[:-1]), own[-1]
    raise MismatchError("an operand is broadcast along part of the batch")


def _shape(tensor: Tensor) -> Shape:
    if tensor.shape is None:
        refuse(f"the rank of {tensor.name!r} is unknown")
    return tensor.shape
