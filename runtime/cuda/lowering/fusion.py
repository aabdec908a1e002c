"""What follows from a graph alone, whatever its shapes: which tensors fuse, steer, or lie inside a Concat."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from onnx_opt.rewriter import Constant, Graph, Node, Tensor
from onnx_opt.rewriter.ir import dims, dtypes
from onnx_opt.rewriter.ir.info import TRACKED_ELEMENTS
from onnx_opt.runtime.support import operator_of

SHAPE_READERS = ("Shape", "Size")
_MOST_PRODUCTS = 3


@dataclass(frozen=True)
class Slot:
    """Where a tensor lies in the result of a Concat."""

    whole: Tensor
    axis: int
    start: int
    length: int
    """The whole's size along the axis."""

    def at(self, start: int) -> Slot:
        return Slot(self.whole, self.axis, start, self.length)


def fused_tensors(graph: Graph) -> set[Tensor]:
    """Tensors that need no memory of their own: one node reads them, or pointwise nodes that end in one result."""
    fused: set[Tensor] = set()
    ends: dict[Node, Node] = {}
    for node in reversed(graph.nodes):
        ends[node] = node
        for tensor in node.outputs:
            users = {user for user in tensor.outputs if not user.is_op(*SHAPE_READERS)}
            if tensor.is_output or any(user not in ends for user in users):
                continue
            rejoining = len({ends[user] for user in users}) == 1 and all(operator_of(u).pointwise for u in users)
            if rejoining or len(users) <= 1:
                fused.add(tensor)
            if rejoining and len(node.outputs) == 1 and operator_of(node).pointwise:
                ends[node] = ends[users.pop()]
    return fused


def first_factors(nodes: Sequence[Node]) -> set[Tensor]:
    """Tensors that only a few products read, each as its first operand."""

    def is_factor(tensor: Tensor) -> bool:
        users = {user for user in tensor.outputs if not user.is_op(*SHAPE_READERS)}
        only_first = all(user.is_op("MatMul", "Gemm") and tensor not in user.inputs[1:] for user in users)
        return only_first and len(users) <= _MOST_PRODUCTS

    return {node.inputs[0] for node in nodes if node.is_op("MatMul", "Gemm") and is_factor(node.inputs[0])}


def host_operands(node: Node) -> list[Tensor]:
    return [tensor for index in operator_of(node).host if (tensor := node.input(index))]


def steering_tensors(nodes: Sequence[Node]) -> set[Tensor]:
    """Tensors that an operator needs on the host, and the small ones that those are computed from."""
    steering: set[Tensor] = set()
    for node in reversed(nodes):
        steering.update(host_operands(node))
        if not node.is_op(*SHAPE_READERS) and any(tensor in steering for tensor in node.outputs):
            sources = [tensor for tensor in node.inputs if tensor.name]
            if all(isinstance(tensor, Constant) or _is_small(tensor) for tensor in sources):
                steering.update(sources)
    return steering


def keyed_tensors(nodes: Sequence[Node], steering: set[Tensor]) -> set[Tensor]:
    """Those that a stage takes on the host. Data that also steers, such as token ids, would differ in each run."""
    sizes: set[Tensor] = set()
    for node in nodes:
        if node.is_op(*SHAPE_READERS) or all(isinstance(t, Constant) or t in sizes for t in node.inputs if t.name):
            sizes.update(node.outputs)

    def is_count(tensor: Tensor) -> bool:
        users = (user for user in tensor.outputs if not user.is_op(*SHAPE_READERS))
        only_steers = all(not steering.isdisjoint(user.outputs) for user in users)
        return not dtypes.is_float(tensor.dtype) and (only_steers or tensor.shape in ((), (1,)))

    return {*filter(is_count, steering), *(sizes & steering), *(t for node in nodes for t in host_operands(node))}


def concat_slots(graph: Graph) -> dict[Tensor, Slot]:
    """Later Concats choose first, so one that repeats the start of another finds its parts already joined."""
    slots: dict[Tensor, Slot] = {}
    for node in reversed(graph.nodes):
        if not node.is_op("Concat") or any(tensor.shape is None or tensor in slots for tensor in node.inputs):
            continue
        axis = node.attrs.get("axis", 1) % max(len(node.inputs[0].info.dims), 1)
        lengths = [
            size for tensor in node.inputs for size in tensor.info.dims[axis : axis + 1] if isinstance(size, int)
        ]
        if len(lengths) == len(set(node.inputs)) == len(node.inputs):
            outer = slots.get(node.outputs[0])
            outer = outer if outer and outer.axis == axis else Slot(node.outputs[0], axis, 0, sum(lengths))
            for number, tensor in enumerate(node.inputs):
                slots[tensor] = outer.at(outer.start + sum(lengths[:number]))
    return slots


def _is_small(tensor: Tensor) -> bool:
    if tensor.shape is None:
        return dtypes.is_integer(tensor.dtype)
    size = dims.volume(tensor.shape)
    return isinstance(size, int) and size <= TRACKED_ELEMENTS
