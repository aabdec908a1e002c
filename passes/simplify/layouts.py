"""Two changes of layout: undoing the Transposes around a region, and flattening its leading axes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from onnx_opt.passes.simplify import forms, weights
from onnx_opt.passes.simplify.regions import Layout, Region, RegionPass, variables
from onnx_opt.passes.simplify.transposed import (
    REDUCTIONS,
    Order,
    axes_before_transpose,
    can_turn,
    compute_turned,
    turned_inputs,
)
from onnx_opt.rewriter import Constant, Node, Rewriter, Tensor
from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.dims import Shape

_SHAPE_NODES = 3


@dataclass(frozen=True)
class _Transposed:
    order: Order

    def enter(self, rw: Rewriter, x: Tensor) -> Tensor:
        shape = _padded_shape(x, self.order)
        if forms.moves_only_ones(shape, self.order) and not _order(rw, x.producer):
            return forms.move_ones(rw, x, tuple(shape[axis] for axis in self.order))
        return forms.transpose(rw, forms.move_ones(rw, x, shape), self.order)

    def compute(self, rw: Rewriter, node: Node, inputs: Sequence[Tensor]) -> list[Tensor]:
        return compute_turned(rw, node, inputs, self.order)

    def leave(self, rw: Rewriter, x: Tensor) -> Tensor:
        return forms.transpose(rw, x, forms.inverse(self.order))


class CancelTransposes(RegionPass):
    name = "cancel-transposes"
    description = "Compute regions in the axis order of their neighbours, as in models converted from NHWC."
    exact = False  # a reduction sums in another order
    saved_ops = ("Transpose",)

    def carried(self, rw: Rewriter, node: Node) -> list[Tensor] | None:
        return turned_inputs(rw, node)

    def choose(self, rw: Rewriter, region: Region) -> Layout | None:
        rank = next(iter(region.nodes)).outputs[0].info.rank
        sources = {x: _order(rw, x.producer) for x in region.entries}
        orders = [forms.inverse(order) for order in sources.values() if order and len(order) == rank]
        orders += [order for users in region.exits.values() for user in users if (order := _order(rw, user))]
        savings = {order: _saving(rw, region, sources, order) for order in dict.fromkeys(orders) if _moves(order)}
        best = max(savings, key=savings.__getitem__, default=None)
        return _Transposed(best) if best and savings[best] > 0 else None


def _moves(order: Order) -> bool:
    return list(order) != sorted(order)


def _order(rw: Rewriter, node: Node | None) -> Order | None:
    return forms.order_of(node) if node and forms.is_editable(rw, node, "Transpose") else None


def _padded_shape(x: Tensor, order: Order) -> Shape:
    return (1,) * (len(order) - x.info.rank) + x.info.dims


def _saving(rw: Rewriter, region: Region, sources: dict[Tensor, Order | None], order: Order) -> int:
    """How many nodes fewer the region's edges have in this order."""
    if not all(can_turn(node, order) for node in region.nodes):
        return 0
    saving = 0
    for x, source in sources.items():
        is_view = forms.moves_only_ones(_padded_shape(x, order), order)
        if x.info.rank < len(order):
            saving -= 1 if is_view else 2
        elif not (is_view and forms.producer(rw, x, *forms.VIEWS) and region.uses_up(x)):
            saving += (source is not None and region.uses_up(x)) - (source != forms.inverse(order))
    for x, users in region.exits.items():
        needy = [user for user in users if not _takes_any_order(rw, user, x, order)]
        orders = [_order(rw, user) for user in needy]
        saving += orders.count(order) - (x.is_output or None in orders)
    return saving


def _takes_any_order(rw: Rewriter, user: Node, x: Tensor, order: Order) -> bool:
    """Whether another rule merges a Transpose into this reader."""
    if forms.is_editable(rw, user, *forms.VIEWS):
        return forms.moves_only_ones(x.info.dims, order)
    if forms.is_editable(rw, user, *REDUCTIONS):
        return axes_before_transpose(user, forms.inverse(order)) is not None
    return user.is_op("Shape")


class _Rows:
    def __init__(self, lead: Shape) -> None:
        self.lead = lead
        self._witness: Tensor | None = None

    def enter(self, rw: Rewriter, x: Tensor) -> Tensor:
        self._witness = self._witness or x
        return rw.op("Reshape", x, [-1, _width(x)])

    def compute(self, rw: Rewriter, node: Node, inputs: Sequence[Tensor]) -> list[Tensor]:
        flat = [x.values.reshape(-1) if isinstance(x, Constant) and len(x.shape) > 2 else x for x in inputs]
        return [rw.rebuild(node, *flat, axis=-1 if node.op in forms.NORMS else None)]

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
