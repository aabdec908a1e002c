"""Two changes of layout: undoing the Transposes around a region, and flattening its leading axes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeGuard

import numpy as np

from onnx_opt.passes.simplify import forms, weights
from onnx_opt.passes.simplify.regions import Layout, Region, RegionPass, variables
from onnx_opt.rewriter import Constant, Node, Rewriter, Tensor
from onnx_opt.rewriter.ir import dims, dtypes
from onnx_opt.rewriter.ir.dims import Shape

_POINTWISE = (*forms.POINTWISE, "Clip", "PRelu")
_SHAPE_NODES = 3


@dataclass(frozen=True)
class _Transposed:
    order: tuple[int, ...]

    def enter(self, rw: Rewriter, x: Tensor) -> Tensor:
        return forms.transpose(rw, x, self.order)

    def compute(self, rw: Rewriter, node: Node, inputs: Sequence[Tensor]) -> Tensor:
        if node.op == "Pad":
            widths = forms.widths_of(node) or []
            pads = [widths[axis][side] for side in (0, 1) for axis in self.order]
            if "pads" in node.attrs:
                return rw.rebuild(node, inputs[0], pads=pads)
            return rw.rebuild(node, inputs[0], np.array(pads, dtypes.INT64), node.input(2))
        turned = [
            forms.padded(x.values, len(self.order)).transpose(self.order) if _is_laid_out(x, node) else x
            for x in inputs
        ]
        axis = self.order.index(node.attrs["axis"] % len(self.order)) if node.op == "Concat" else None
        return rw.rebuild(node, *turned, axis=axis)

    def leave(self, rw: Rewriter, x: Tensor) -> Tensor:
        return forms.transpose(rw, x, forms.inverse(self.order))


def _is_laid_out(x: Tensor, node: Node) -> TypeGuard[Constant]:
    return isinstance(x, Constant) and (x.size != 1 or node.op == "Concat")


class CancelTransposes(RegionPass):
    name = "cancel-transposes"
    description = "Compute pointwise regions in the axis order of their neighbours, as in models converted from NHWC."
    saved_ops = ("Transpose",)

    def carried(self, rw: Rewriter, node: Node) -> list[Tensor] | None:
        if not forms.is_editable(rw, node, *_POINTWISE, "Concat", "Pad") or len(node.outputs[0].shape or ()) < 2:
            return None
        inputs, rank = [x for x in variables(node) if x.shape != ()], node.outputs[0].info.rank
        if node.op == "Pad":
            widths = forms.widths_of(node)
            plain = widths and all(map(dims.is_static, widths)) and node.attrs.get("mode", "constant") == "constant"
            return inputs if plain and inputs == node.inputs[:1] else None
        if any(_is_laid_out(x, node) and not weights.is_changeable(x, rw) for x in node.inputs):
            return None
        return inputs if all(len(x.shape or ()) == rank for x in inputs) else None

    def choose(self, rw: Rewriter, region: Region) -> Layout | None:
        sources = {x: _order(rw, x.producer) for x in region.entries}
        orders = [forms.inverse(order) for order in sources.values() if order]
        orders += [order for users in region.exits.values() for user in users if (order := _order(rw, user))]
        savings = {order: _saving(rw, region, sources, order) for order in dict.fromkeys(orders) if _moves(order)}
        best = max(savings, key=savings.__getitem__, default=None)
        return _Transposed(best) if best and savings[best] > 0 else None


def _moves(order: tuple[int, ...]) -> bool:
    return list(order) != sorted(order)


def _order(rw: Rewriter, node: Node | None) -> tuple[int, ...] | None:
    return forms.order_of(node) if node and forms.is_editable(rw, node, "Transpose") else None


def _saving(rw: Rewriter, region: Region, sources: dict[Tensor, tuple[int, ...] | None], order: tuple[int, ...]) -> int:
    saving = 0
    for x, source in sources.items():
        saving += (source is not None and region.uses_up(x)) - (source != forms.inverse(order))
    for x, users in region.exits.items():
        orders = [_order(rw, user) for user in users]
        saving += orders.count(order) - (x.is_output or None in orders)
    return saving


class _Rows:
    def __init__(self, lead: Shape) -> None:
        self.lead = lead
        self._witness: Tensor | None = None

    def enter(self, rw: Rewriter, x: Tensor) -> Tensor:
        self._witness = self._witness or x
        return rw.op("Reshape", x, [-1, _width(x)])

    def compute(self, rw: Rewriter, node: Node, inputs: Sequence[Tensor]) -> Tensor:
        flat = [x.values.reshape(-1) if isinstance(x, Constant) and len(x.shape) > 2 else x for x in inputs]
        return rw.rebuild(node, *flat, axis=-1 if node.op in forms.NORMS else None)

    def leave(self, rw: Rewriter, x: Tensor) -> Tensor:
        if (target := forms.constant_target((), (*self.lead, _width(x)))) is not None:
            return rw.op("Reshape", x, target)
        lead = rw.op("Gather", rw.op("Shape", self._witness), list(range(len(self.lead))))
        return rw.op("Reshape", x, rw.op("Concat", lead, [_width(x)], axis=0), allowzero=1)


def _width(x: Tensor) -> int:
    """The size of the last axis; 0 if it is not known."""
    return x.shape[-1] if x.shape and isinstance(x.shape[-1], int) else 0


class FlattenRows(RegionPass):
    name = "flatten-rows"
    description = "Compute row-wise regions on matrices, so that each MatMul and its bias become one Gemm."

    def carried(self, rw: Rewriter, node: Node) -> list[Tensor] | None:
        result, inputs = node.outputs[0], variables(node)
        if rw.options.for_runtime or not forms.is_editable(
            rw, node, *forms.POINTWISE, *forms.NORMS, "MatMul", "ReduceMean"
        ):
            return None
        if result.shape is None or len(result.shape) < 3 or not _width(result) or not _is_row_wise(node):
            return None
        return inputs if all(_width(x) and x.info.dims[:-1] == result.shape[:-1] for x in inputs) else None

    def choose(self, rw: Rewriter, region: Region) -> Layout | None:
        saving = sum(_takes_bias(node, region) for node in region.nodes)
        saving -= sum(not (forms.producer(rw, x, *forms.VIEWS) and region.uses_up(x)) for x in region.entries)
        for x, users in region.exits.items():
            saving -= x.is_output or not all(forms.is_editable(rw, user, *forms.VIEWS) for user in users)
        lead = region.entries[0].info.dims[:-1]
        if forms.constant_target((), lead) is None:
            # Only `allowzero` restores two unknown sizes when one of them is zero.
            saving = saving - _SHAPE_NODES if rw.opset >= 14 else 0
        return _Rows(lead) if saving > 0 and 0 not in lead else None


def _is_row_wise(node: Node) -> bool:
    """Whether each row of the result depends only on the same row of the variables."""
    rank, constants = node.outputs[0].info.rank, [x for x in node.inputs if isinstance(x, Constant)]
    if node.op == "MatMul":
        return constants == node.inputs[1:] and len(constants[0].shape) == 2
    if node.op == "ReduceMean":
        axes = node.attrs.get("axes") or [axis for x in constants for axis in x.values.ravel().tolist()]
        return axes == [-1] and node.attrs.get("keepdims", 1) == 1
    if node.op in forms.NORMS and (len(node.outputs) > 1 or forms.axis_of(node, -1) != rank - 1):
        return False
    return all(x.shape[:-1] == (1,) * len(x.shape[:-1]) for x in constants)


def _takes_bias(node: Node, region: Region) -> bool:
    add = node.outputs[0].only_user
    if node.op != "MatMul" or add not in region.nodes or add is None or not dtypes.is_float(node.outputs[0].dtype):
        return False
    return add.op == "Add" and any(weights.along(x, node.outputs[0].shape, -1) is not None for x in add.inputs)


cancel_transposes = CancelTransposes()
flatten_rows = FlattenRows()
