"""Writes the parts of a Concat straight into its result, so that joining them costs nothing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from onnx_opt.rewriter import Node, Tensor
from onnx_opt.runtime.cuda.ir import movement
from onnx_opt.runtime.cuda.ir.expressions import Expr, Load, Scalar
from onnx_opt.runtime.cuda.ir.sizes import fixed
from onnx_opt.runtime.cuda.lowering.builder import Builder
from onnx_opt.runtime.cuda.lowering.fusion import Slot


class Joins:
    def __init__(self, builder: Builder, slots: Mapping[Tensor, Slot]) -> None:
        self._builder = builder
        self._slots = slots
        self._wholes: dict[Tensor, Load] = {}
        self._placed: set[Tensor] = set()

    def place(self, tensor: Tensor, expr: Expr) -> Load | None:
        """Write the tensor where it lies in a Concat, if it does."""
        view = self._view(tensor, expr)
        if view and tensor not in self._placed:
            self._builder.write(expr, view)
            self._placed.add(tensor)
        return view

    def is_begun(self, concat: Node) -> bool:
        first = self._slots.get(concat.inputs[0])
        return first is not None and first.whole in self._wholes

    def complete(self, concat: Node, parts: Sequence[Expr]) -> Load | None:
        """The result of a Concat that `is_begun`, if its parts' places follow one another."""
        first = self._slots[concat.inputs[0]]
        if first.axis != concat.attrs["axis"] % len(parts[0].shape):
            return None
        end = first.start
        for tensor, part in zip(concat.inputs, parts, strict=True):
            if self._slots.get(tensor) != first.at(end) or self._view(tensor, part) is None:
                return None
            end += fixed(part.shape[first.axis])
        for tensor, part in zip(concat.inputs, parts, strict=True):
            self.place(tensor, part)
        if self._slots.get(concat.outputs[0]) == first:
            self._placed.add(concat.outputs[0])
        return movement.narrow(self._wholes[first.whole], first.axis, first.start, end - first.start)

    def _view(self, tensor: Tensor, expr: Expr) -> Load | None:
        if (slot := self._slots.get(tensor)) is None or not isinstance(expr.shape[slot.axis], int):
            return None
        if slot.whole not in self._wholes:
            like = Scalar(0, expr.dtype, (*expr.shape[: slot.axis], slot.length, *expr.shape[slot.axis + 1 :]))
            like.half = expr.half
            like.may_overflow_fp16 = expr.may_overflow_fp16
            self._wholes[slot.whole] = self._builder.allocate(like, order=movement.memory_order(expr))
        view = movement.narrow(self._wholes[slot.whole], slot.axis, slot.start, expr.shape[slot.axis])
        return view if view.shape == expr.shape and (view.may_overflow_fp16 or not expr.may_overflow_fp16) else None
