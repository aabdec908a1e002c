"""Constant Reshape targets, and chains of nodes that change only the shape."""

from __future__ import annotations

from onnx_opt.passes.simplify import forms
from onnx_opt.rewriter import Const, Constant, Node, Op, Rewriter, RuleSet, Tensor, rule
from onnx_opt.rewriter.ir import dims
from onnx_opt.rewriter.ir.dims import Dim, Shape


def known_nonzero(node: Node) -> list[Dim]:
    """The sizes that cannot be zero because they stand beside a Reshape's -1."""
    wanted, shape = _wanted(node), node.outputs[0].shape
    if shape is None or -1 not in wanted or len(wanted) != len(shape) or node.attrs.get("allowzero"):
        return []
    return [size for size, entry in zip(shape, wanted, strict=True) if entry != -1]


def _wanted(node: Node) -> Shape:
    value = node.inputs[1].info.value if node.op == "Reshape" else None
    return () if value is None else tuple(value.ravel().tolist())


@rule(Op("Reshape", "x", "target", name="node"))
def make_target_constant(rw: Rewriter, node: Node, x: Tensor, target: Tensor) -> Tensor | None:
    shape = node.outputs[0].shape
    if shape is None or isinstance(target, Constant):
        return None
    constant = forms.constant_target(x.shape or (), shape, known_nonzero(node))
    if constant is None:
        return forms.view(rw, x, shape) or rw.decline("no constant target gives this shape for all sizes")
    return rw.op("Reshape", x, constant)


@rule(Op(forms.VIEWS, Op(forms.VIEWS, "x", ..., name="inner"), ..., name="node"))
def merge_views(rw: Rewriter, node: Node, inner: Node, x: Tensor) -> Tensor | None:
    shape, wanted = node.outputs[0].shape, _wanted(node)
    if shape is not None and (merged := forms.view(rw, x, shape, known_nonzero(node) + known_nonzero(inner))):
        return merged
    if wanted and (node.attrs.get("allowzero") or _copies_alike(wanted, inner.outputs[0].shape, x.shape)):
        return rw.rebuild(node, x, node.inputs[1])
    if shape is not None and rw.opset >= 14 and (target := _target_for(rw, shape, node, inner)):
        return rw.op("Reshape", x, target, allowzero=1)
    return rw.decline("the target may copy a size of the intermediate shape")


def _copies_alike(wanted: Shape, old: Shape | None, new: Shape | None) -> bool:
    """Whether each entry that may be zero would copy the same size from either input."""
    for axis, size in enumerate(wanted):
        if size != -1 and not dims.at_most(1, size):
            copied = (old or ())[axis : axis + 1]
            if not copied or copied != (new or ())[axis : axis + 1]:
                return False
    return True


def _target_for(rw: Rewriter, shape: Shape, node: Node, inner: Node) -> Tensor | None:
    """`shape` as a tensor, from the sizes in either Reshape's target."""
    if _wanted(node) == shape:
        return node.inputs[1]
    literals = [size for size in shape if isinstance(size, int)]
    pool = (*_wanted(inner), *literals)
    if inner.op != "Reshape" or inner.outputs[0].only_user is None or not all(size in pool for size in shape):
        return None
    joined = rw.op("Concat", inner.inputs[1], literals, axis=0)
    return rw.op("Gather", joined, [pool.index(size) for size in shape]) if _wanted(inner) else None


@rule(Op("Gather", "x", Const("index"), name="node"))
def gather_only_element(rw: Rewriter, node: Node, x: Tensor, index: Constant) -> Tensor | None:
    """Taking the one element of an axis only changes the shape."""
    axis, shape = forms.axis_of(node), node.outputs[0].shape
    if axis is None or shape is None or x.info.dims[axis] != 1 or index.size != 1 or index.values.item() not in (0, -1):
        return None
    return forms.view(rw, x, shape)


simplify_reshapes = RuleSet(
    "simplify-reshapes",
    "Give Reshape a constant target, and merge chains of Reshape, Flatten, Squeeze and Unsqueeze.",
    [merge_views, make_target_constant, gather_only_element],
)
