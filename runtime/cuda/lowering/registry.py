"""The one table from an operator to its lowering.

A lowering takes what the operator's definition takes, with a `Tracer` as `xp`, and returns its results as
expressions or raises `DeclinedError` with the reason. An operator that is neither here nor among the rules of
`padded/` is lowered by tracing its definition. Any other exception means bad input or a bug, and is never answered
with a slower path.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

from onnx_opt.rewriter import Node
from onnx_opt.rewriter.ops import Operator

F = TypeVar("F", bound=Callable[..., Any])

_LOWERINGS: dict[str, Callable[..., Any]] = {}
HAVE_OWN_KERNELS = ("NonMaxSuppression",)
"""They run on the device, although their definitions need NumPy."""
_LOOPS = ("Loop", "Scan", "SequenceMap")


def lowering(*names: str) -> Callable[[F], F]:
    """Lower these standard operators otherwise than by tracing. Operands on the host may arrive as `SizeArray`."""

    def register(function: F) -> F:
        _LOWERINGS.update(dict.fromkeys(names, function))
        return function

    return register


def has_lowering(node: Node) -> bool:
    return node.is_op(*_LOWERINGS)


def lowering_of(node: Node, definition: Operator) -> Operator:
    return dataclasses.replace(definition, compute=_LOWERINGS[node.op]) if has_lowering(node) else definition


def why_never_lowered(node: Node, definition: Operator) -> str:
    """Empty if it can be."""
    if node.is_op(*_LOOPS):
        return "it runs its body many times"
    if definition.numpy_only and not node.is_op(*HAVE_OWN_KERNELS):
        return "it runs only on the host"
    return "it is random, or an operator of yours" if definition.random else ""
