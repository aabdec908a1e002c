"""Merges products that share an input, such as the projections of queries, keys and values.

The products become one that is split, and the Split then moves past whatever all its parts have in common.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np

from onnx_opt.passes.simplify import forms, weights
from onnx_opt.passes.simplify.reshapes import known_nonzero
from onnx_opt.rewriter import Constant, Node, Op, Rewriter, RuleSet, Tensor, rule
from onnx_opt.rewriter.ir import dims, dtypes
from onnx_opt.rewriter.ir.dims import Shape
from onnx_opt.rewriter.ir.dtypes import Array

_PRODUCTS = ("MatMul", "Gemm", "MatMulInteger", "Conv")
_MOST_MERGED = 4


@rule(Op(_PRODUCTS, "x", ..., name="node"), exact=False)
def merge_products(rw: Rewriter, node: Node, x: Tensor) -> None:
    if not 1 < len(x.outputs) <= forms.MOST_SIBLINGS or (kind := _kind(rw, node)) is None:
        return
    siblings = [user for user in dict.fromkeys(x.outputs) if user.inputs[0] is x and _kind(rw, user) == kind]
    biased = [forms.only_user(rw, each.outputs[0], "Add") for each in siblings]
    if len(siblings) < 3 and not (len(siblings) == 2 and all(add and _constant_operand(add) for add in biased)):
        return
    if len(siblings) > _MOST_MERGED and not rw.options.for_runtime:
        rw.decline("so many products belong to different layers, and splitting their joint result would be slow")
        return
    weight_axis = 0 if node.op == "Conv" or node.attrs.get("transB") else 1
    matrices = [w.values for each in siblings if isinstance(w := each.inputs[1], Constant)]
    sizes = [matrix.shape[weight_axis] for matrix in matrices]
    inputs: list[Tensor | Array | None] = list(node.inputs)
    inputs[1] = np.concatenate(matrices, weight_axis)
    if any(vectors := [each.input(_vector_position(node)) for each in siblings]):
        inputs += [None] * (_vector_position(node) + 1 - len(inputs))
        inputs[_vector_position(node)] = _joined(vectors, sizes)
    parts = forms.split(rw, rw.rebuild(node, *inputs), 1 if node.op == "Conv" else node.outputs[0].info.rank - 1, sizes)
    _replace_all(rw, [each.outputs[0] for each in siblings], parts)
    return


def _vector_position(product: Node) -> int:
    """Where the input with one element for each column is: the weight's zero point, or the bias."""
    return 3 if product.op == "MatMulInteger" else 2


def _kind(rw: Rewriter, node: Node) -> Hashable | None:
    """What products must agree on to be merged. None for one that cannot be."""
    if node.graph is not rw.graph or not forms.is_editable(rw, node, *_PRODUCTS):
        return None
    weight, vector, shape = node.inputs[1], node.input(_vector_position(node)), node.outputs[0].shape
    if not shape or not weights.is_changeable(weight, rw) or not weight.size:
        return None
    if node.op == "Conv":
        # Splitting channels is a costly copy, unless attention heads are about to be rearranged anyway.
        if node.attrs.get("group", 1) != 1 or not forms.only_user(rw, node.outputs[0], "Reshape"):
            return None
    elif weight.info.rank != 2:
        return None
    if vector is not None and weights.along(vector, shape[:2] if node.op == "Conv" else shape[-2:], -1) is None:
        return None
    by_rows = node.op == "Conv" or node.attrs.get("transB")
    zero_point = node.input(2) if node.op == "MatMulInteger" else None
    depth = weight.info.dims[1:] if by_rows else weight.info.dims[:1]
    return node.op, weight.dtype, depth, zero_point, repr(sorted(node.attrs.items()))


def _joined(vectors: Sequence[Tensor | None], sizes: Sequence[int]) -> Array:
    """Constants with one element or one for each column, side by side. One that is absent is zero."""
    arrays = [vector.values.reshape(-1) if isinstance(vector, Constant) else None for vector in vectors]
    zero = np.zeros(1, next(array.dtype for array in arrays if array is not None))
    return np.concatenate([np.broadcast_to(zero if a is None else a, n) for a, n in zip(arrays, sizes, strict=True)])


def _constant_operand(node: Node) -> Constant | None:
    return next((x for x in node.inputs if isinstance(x, Constant)), None)


def _replace_all(rw: Rewriter, olds: Sequence[Tensor], news: Sequence[Tensor]) -> None:
    for old, new in zip(list(olds), news, strict=True):
        rw.replace(old, new)


def _layout(split: Node) -> tuple[int, list[int]] | None:
    """A Split's axis, and the size of each part."""
    axis = forms.axis_of(split)
    if axis is None or not all(part.shape and part.is_used for part in split.outputs):
        return None
    sizes = [size for part in split.outputs if isinstance(size := part.info.dims[axis], int) and size > 0]
    return (axis, sizes) if len(sizes) == len(split.outputs) > 1 else None


def _users(rw: Rewriter, split: Node, *ops: str) -> list[Node]:
    """The one reader of each part, if all are the same operator."""
    users = [user for part in split.outputs if (user := forms.only_user(rw, part, *ops))]
    return users if len(set(users)) == len(split.outputs) and len({user.op for user in users}) == 1 else []


def _other_operand(node: Node, operand: Tensor) -> Tensor:
    return node.inputs[1] if node.inputs[0] is operand else node.inputs[0]


def _spread(vector: Array, rank: int, axis: int) -> Array:
    return vector.reshape((-1,) + (1,) * (rank - 1 - axis))


@rule(Op("Split", "x", ..., name="node"))
def add_before_split(rw: Rewriter, node: Node, x: Tensor) -> None:
    if (layout := _layout(node)) is None:
        return
    (axis, sizes), olds, biases = layout, list(node.outputs), []
    for at, part in enumerate(node.outputs):
        add = forms.only_user(rw, part, "Add")
        bias = add and _other_operand(add, part)
        biases.append(bias if bias and weights.along(bias, part.shape, axis) is not None else None)
        if add and biases[-1]:
            olds[at] = add.outputs[0]
    if sum(bias is not None for bias in biases) >= 2:
        total = rw.op("Add", x, _spread(_joined(biases, sizes), x.info.rank, axis))
        _replace_all(rw, olds, forms.split(rw, total, axis, sizes))


@rule(Op("Split", "x", ..., name="node"))
def map_before_split(rw: Rewriter, node: Node, x: Tensor) -> None:
    layout, users = _layout(node), _users(rw, node, *forms.UNARY)
    if layout and users and all(user.attrs == users[0].attrs for user in users):
        if users[0].op == "Cast" and users[0].attrs.get("to") != dtypes.to_onnx(dtypes.FLOAT32):
            return  # runtimes lack Split for the rarer types
        _replace_all(rw, [user.outputs[0] for user in users], forms.split(rw, rw.rebuild(users[0], x), *layout))


@rule(Op("Split", "x", ..., name="node"))
def scale_before_split(rw: Rewriter, node: Node, x: Tensor) -> None:
    """Each part is multiplied by a constant, or by a constant times one shared number, as after integer products."""
    layout, users = _layout(node), _users(rw, node, "Mul")
    if layout is None or not users:
        return
    axis, sizes = layout
    factors = [_other_operand(user, part) for user, part in zip(users, node.outputs, strict=True)]
    shared = set()
    for at, factor in enumerate(factors):
        product = forms.producer(rw, factor, "Mul")
        constant = product and _constant_operand(product)
        shared.add(_other_operand(product, constant) if product and constant else None)
        factors[at] = constant or factor
    common = shared.pop()
    if shared or (common is not None and common.shape not in ((), (1,))):
        return
    if all(weights.along(c, part.shape, axis) is not None for c, part in zip(factors, node.outputs, strict=True)):
        joined = rw.constant(_spread(_joined(factors, sizes), x.info.rank, axis))
        scaled = rw.op("Mul", x, joined if common is None else rw.op("Mul", common, joined))
        _replace_all(rw, [user.outputs[0] for user in users], forms.split(rw, scaled, axis, sizes))


@rule(Op("Split", "x", ..., name="node"))
def reshape_before_split(rw: Rewriter, node: Node, x: Tensor) -> None:
    """Each part's split axis is divided into heads of one size."""
    layout, users = _layout(node), _users(rw, node, *forms.VIEWS)
    if layout is None or not users or rw.options.for_runtime:
        return
    (axis, sizes), whole = layout, x.info.dims
    heads = {_head_shape(whole, user.outputs[0].shape, axis) for user in users}
    head = heads.pop()
    if heads or head is None or not isinstance(width := dims.volume(head), int) or not width:
        return
    shape = (*whole[:axis], sum(sizes) // width, *head, *whole[axis + 1 :])
    divided = forms.view(rw, x, shape, [size for user in users for size in known_nonzero(user)])
    if divided is not None:
        parts = forms.split(rw, divided, axis, [size // width for size in sizes])
        _replace_all(rw, [user.outputs[0] for user in users], parts)


def _head_shape(whole: Shape, shape: Shape | None, axis: int) -> Shape | None:
    """The axes that a view adds after `axis`, if it changes nothing else."""
    if shape is None or len(shape) <= len(whole):
        return None
    end = axis + 1 + len(shape) - len(whole)
    return shape[axis + 1 : end] if shape[:axis] == whole[:axis] and shape[end:] == whole[axis + 1 :] else None


@rule(Op("Split", "x", ..., name="node"))
def transpose_before_split(rw: Rewriter, node: Node, x: Tensor) -> None:
    layout, users = _layout(node), _users(rw, node, "Transpose")
    orders = [order for user in users if (order := forms.order_of(user))]
    if layout is None or not users or len(orders) < len(users) or rw.options.for_runtime:
        return
    # On a tie, the order that leaves the last axis in place is the cheaper copy.
    counts = Counter(orders)
    common = max(counts, key=lambda order: (counts[order], order[-1]))
    if counts[common] < 2:
        return
    parts = forms.split(rw, forms.transpose(rw, x, common), common.index(layout[0]), layout[1])
    turned = [
        forms.transpose(rw, part, [common.index(axis) for axis in order])
        for part, order in zip(parts, orders, strict=True)
    ]
    _replace_all(rw, [user.outputs[0] for user in users], turned)


merge_projections = RuleSet(
    "merge-projections",
    "Merge products that share an input, such as Q, K and V, along with their biases and rearrangements.",
    [
        merge_products,
        add_before_split,
        map_before_split,
        scale_before_split,
        reshape_before_split,
        transpose_before_split,
    ],
)
