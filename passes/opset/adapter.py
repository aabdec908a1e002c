"""What the adapters for raising and lowering an opset share."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeAlias

from onnx_opt.rewriter import Node, Rewriter, Tensor
from onnx_opt.rewriter.ir.dtypes import Array

Adapter: TypeAlias = Callable[[Rewriter, Node], None]
"""Carries a node across one change of its operator: edits it in place, or replaces its outputs."""

REDUCTIONS_WITH_AXES_FROM_18 = tuple(
    f"Reduce{kind}" for kind in ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
)


class CannotConvertError(Exception):
    """The node has no equivalent in the other opset. The message says why."""


class Adapters(dict[tuple[str, int], Adapter]):
    """Adapters by operator and by the opset in which it changed."""

    def add(self, ops: str | Iterable[str], opset: int) -> Callable[[Adapter], Adapter]:
        def register(adapter: Adapter) -> Adapter:
            self.update(dict.fromkeys([(op, opset) for op in ([ops] if isinstance(ops, str) else ops)], adapter))
            return adapter

        return register


def require(condition: object, reason: str) -> None:
    if not condition:
        raise CannotConvertError(reason)


def known_values(tensor: Tensor, role: str) -> Array:
    require(tensor.info.is_constant, f"its {role} must be constant")
    return tensor.info.array


def known_rank(tensor: Tensor) -> int:
    require(tensor.shape is not None, f"the rank of {tensor.name!r} is unknown")
    return tensor.info.rank


def attention_mask_is_whole(node: Node) -> bool:
    """Whether the mask covers every key. A shorter one is broadcast in opset 23, and padded from 24 on."""
    key, mask, past = node.inputs[1], node.input(3), node.input(4)
    if mask is None:
        return True
    if not mask.shape or not key.shape or (past and not past.shape):
        return False
    return mask.shape[-1] == key.shape[-2] + (past.info.dims[-2] if past else 0)
