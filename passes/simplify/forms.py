"""Reads and builds the operators whose spelling depends on the opset."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from onnx_opt.passes.analysis.producers import is_editable as is_editable
from onnx_opt.passes.analysis.producers import producer as producer
from onnx_opt.rewriter import Constant, Node, Rewriter, Tensor, Variable
from onnx_opt.rewriter.edits import Operand
from onnx_opt.rewriter.inference import BAD_ARGUMENTS, input_infos
from onnx_opt.rewriter.ir import dims, dtypes
from onnx_opt.rewriter.ir.dims import Dim, Shape
from onnx_opt.rewriter.ir.dtypes import Array
from onnx_opt.rewriter.ir.info import NotKnownError
from onnx_opt.rewriter.ops.tensor.reshaping import permutation
from onnx_opt.rewriter.ops.tensor.slicing import pad_widths, slice_cuts

TO_THE_END = 2**63 - 1
MOST_SIBLINGS = 64
"""Rules compare no more users of a tensor, and give a node no more inputs, which keeps their cost linear."""

VIEWS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
"""Operators that change only the shape."""
UNARY = (
    *("Abs", "Neg", "Sign", "Ceil", "Floor", "Round", "Reciprocal", "Sqrt", "Exp", "Log", "Erf", "Sin", "Cos", "Tan"),
    *("Relu", "LeakyRelu", "Elu", "Selu", "Celu", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh", "Softplus"),
    *("Softsign", "Mish", "Gelu", "Swish", "ThresholdedRelu", "Not", "IsNaN", "IsInf", "Cast"),
)
BROADCASTING = (
    *("Add", "Sub", "Mul", "Div", "Pow", "Mod", "Min", "Max", "Sum", "Mean", "And", "Or", "Xor", "Where"),
    *("Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual"),
)
POINTWISE = (*UNARY, *BROADCASTING)
NORMS = ("LayerNormalization", "RMSNormalization")

_LARGEST_UNIFORM = 1 << 16


def sole_producer(rw: Rewriter, tensor: Tensor, *ops: str) -> Node | None:
    """The producer, if one node reads the tensor and both are in the graph being visited."""
    node = producer(rw, tensor, *ops)
    return node if node and tensor.only_user and node.graph is rw.graph else None


def only_user(rw: Rewriter, tensor: Tensor, *ops: str) -> Node | None:
    """The one node that reads the tensor, if it is one of these operators and in the graph being visited."""
    node = tensor.only_user
    return node if node and node.graph is rw.graph and is_editable(rw, node, *ops) else None


def broadcasts(node: Node) -> bool:
    """Whether a pointwise node's inputs may differ in shape."""
    return node.opset >= (8 if node.op in ("Min", "Max", "Sum", "Mean") else 7)


def uniform(tensor: Tensor) -> float | None:
    """The one number that fills a constant."""
    if not isinstance(tensor, Constant) or not 0 < tensor.size <= _LARGEST_UNIFORM or tensor.dtype == dtypes.STRING:
        return None
    values = tensor.values
    first: float = values.item(0)
    return first if first == values.item(-1) and (values.size <= 2 or (values == values.flat[0]).all()) else None


def same_shape(a: Tensor, b: Tensor) -> bool:
    return a.shape is not None and a.shape == b.shape


def fits_within(small: Shape | None, large: Shape | None) -> bool:
    """Whether broadcasting a tensor of shape `small` with one of shape `large` leaves that shape as it is."""
    if small is None or large is None:
        return small == ()
    pairs = zip(reversed(small), reversed(large), strict=False)
    return len(small) <= len(large) and all(a in (1, b) or (isinstance(b, int) and b != 1) for a, b in pairs)


def padded(values: Array, rank: int) -> Array:
    """The array with as many leading axes as broadcasting to `rank` gives it."""
    return values.reshape((1,) * (rank - values.ndim) + values.shape)


def axis_of(node: Node, default: int = 0) -> int | None:
    """The node's `axis`, counted from the front."""
    shape, axis = node.inputs[0].shape, node.attrs.get("axis", default)
    return axis % len(shape) if shape and -len(shape) <= axis < len(shape) else None


def axes_of(node: Node) -> list[int] | None:
    """The axes that a reduction removes, if they are known."""
    shape, given = node.inputs[0].shape, node.input(1)
    if not shape or (given and not given.info.is_constant):
        return None
    axes = given.info.array.ravel().tolist() if given else node.attrs.get("axes", [])
    if not axes:
        return None if node.attrs.get("noop_with_empty_axes") else list(range(len(shape)))
    return sorted({axis % len(shape) for axis in axes})


def order_of(node: Node) -> tuple[int, ...] | None:
    """A Transpose's order of axes."""
    shape, perm = node.inputs[0].shape, node.attrs.get("perm")
    if shape is None and perm is None:
        return None
    try:
        return permutation(perm, len(perm or ()) if shape is None else len(shape))
    except ValueError:
        return None


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(np.argsort(order).tolist())


def moves_only_ones(shape: Shape | None, order: Sequence[int]) -> bool:
    """Whether a Transpose in this order leaves the elements where they are."""
    moved = [axis for axis in order if shape is None or shape[axis] != 1]
    return moved == sorted(moved)


def cuts_of(node: Node) -> dict[int, tuple[Dim, Dim, Dim]] | None:
    """A Slice's start, end and step for each axis that it names."""
    try:
        return slice_cuts(node.inputs[0].info.rank, *input_infos(node)[1:], **node.attrs)  # type: ignore[arg-type]
    except (NotKnownError, *BAD_ARGUMENTS):
        return None


def widths_of(node: Node) -> list[tuple[Dim, Dim]] | None:
    """What a Pad adds before and after each axis."""
    try:
        pads = node.attrs["pads"] if "pads" in node.attrs else node.inputs[1].info.elements
        axes = node.input(3)
        return pad_widths(node.inputs[0].info.rank, pads, axes and axes.info.array.tolist())
    except (NotKnownError, *BAD_ARGUMENTS):
        return None


def set_inputs(rw: Rewriter, node: Node, *operands: Operand) -> None:
    tensors = [Variable.empty() if x is None else x if isinstance(x, Tensor) else rw.constant(x) for x in operands]
    while tensors and not tensors[-1].name:
        tensors.pop()
    for tensor in node.inputs:
        tensor.drop_user(node)
    list.__setitem__(node.inputs, slice(None), tensors)
    for tensor in tensors:
        tensor.add_user(node)


def with_axes(rw: Rewriter, op: str, x: Tensor, axes: Sequence[int]) -> Tensor:
    """Squeeze or Unsqueeze."""
    return rw.op(op, x, list(axes)) if rw.opset >= 13 else rw.op(op, x, axes=list(axes))


def transpose(rw: Rewriter, x: Tensor, order: Sequence[int]) -> Tensor:
    return x if list(order) == sorted(order) else rw.op("Transpose", x, perm=list(order))


def cut(rw: Rewriter, x: Tensor, cuts: dict[int, tuple[int, int, int]]) -> Tensor:
    """Slice by a start, end and step for each axis. Steps other than 1 need opset 10."""
    starts, ends, steps = (list(column) for column in zip(*cuts.values(), strict=True))
    if rw.opset < 10:
        return rw.op("Slice", x, starts=starts, ends=ends, axes=list(cuts))
    return rw.op("Slice", x, starts, ends, list(cuts), None if set(steps) == {1} else steps)


def split(rw: Rewriter, x: Tensor, axis: int, sizes: Sequence[int]) -> list[Tensor]:
    if rw.opset >= 13:
        return rw.ops("Split", x, list(sizes), outputs=len(sizes), axis=axis)
    return rw.ops("Split", x, outputs=len(sizes), axis=axis, split=list(sizes))


def concat(rw: Rewriter, parts: Sequence[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else rw.op("Concat", *parts, axis=axis)


def constant_target(source: Shape, shape: Shape, nonzero: Collection[Dim] = ()) -> list[int] | None:
    """A Reshape target without symbols that turns `source` into `shape`, whatever the sizes.

    A -1 is undefined beside a size of zero, so it is used only if the other sizes are positive or in `nonzero`.
    """
    target = [
        size if isinstance(size, int) and size > 0 else 0 if source[axis : axis + 1] == (size,) else -1
        for axis, size in enumerate(shape)
    ]
    copied = [size for size, entry in zip(shape, target, strict=True) if entry == 0]
    if -1 not in target or (target.count(-1) == 1 and all(s in nonzero or dims.at_most(1, s) for s in copied)):
        return target
    return None


def without_ones(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def view(rw: Rewriter, x: Tensor, shape: Shape, nonzero: Collection[Dim] = ()) -> Tensor | None:
    """`x` in another shape, by at most one node whose other inputs are constant."""
    if x.shape == shape:
        return x
    if x.shape is not None:
        if added := _extra_ones(shape, x.shape):
            return with_axes(rw, "Unsqueeze", x, added)
        if dropped := _extra_ones(x.shape, shape):
            return with_axes(rw, "Squeeze", x, dropped)
    target = constant_target(x.shape or (), shape, nonzero)
    return None if target is None else rw.op("Reshape", x, target)


def move_ones(rw: Rewriter, x: Tensor, shape: Shape) -> Tensor:
    """`x` in a shape that differs from its own only in axes of size 1."""
    if (viewed := view(rw, x, shape)) is not None:
        return viewed
    bare = with_axes(rw, "Squeeze", x, [axis for axis, size in enumerate(x.info.dims) if size == 1])
    return with_axes(rw, "Unsqueeze", bare, [axis for axis, size in enumerate(shape) if size == 1])


def _extra_ones(longer: Shape, shorter: Shape) -> list[int] | None:
    """The axes of size 1 whose removal from `longer` leaves `shorter`."""
    extra: list[int] = []
    for axis, size in enumerate(longer):
        if shorter[axis - len(extra) : axis - len(extra) + 1] != (size,):
            if size != 1:
                return None
            extra.append(axis)
    return extra if len(longer) - len(extra) == len(shorter) else None
