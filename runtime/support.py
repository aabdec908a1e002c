"""What can run, and when each value is last needed."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from onnx_opt.rewriter import Constant, Graph, Node, Tensor
from onnx_opt.rewriter.errors import UnsupportedError
from onnx_opt.rewriter.ops import Operator, definition


def unsupported(graph: Graph) -> list[str]:
    """Every operator, or attribute of one, that has no definition."""
    found = set()
    for node in graph.walk():
        name = f"{node.domain + '.' if node.domain else ''}{node.op}"
        operator = definition(node)
        if operator is None:
            found.add(f"{name} (opset {node.opset})")
        else:
            found.update(f"{name} with attribute {attribute}" for attribute in operator.unknown_attributes(node))
    return sorted(found)


def require_support(graph: Graph) -> None:
    if missing := unsupported(graph):
        raise UnsupportedError(
            f"cannot run {', '.join(missing)}; see docs/operators.md, or add yours with onnx_opt.register_operator"
        )


def operator_of(node: Node) -> Operator:
    operator = definition(node)
    assert operator is not None, "require_support comes first"
    return operator


def last_uses(reads: Sequence[Iterable[Tensor]], kept: Iterable[Tensor]) -> list[list[Tensor]]:
    """For each step, given what each touches, the variables that no later step needs."""
    last = {tensor: step for step, tensors in enumerate(reads) for tensor in tensors}
    for tensor in kept:
        last.pop(tensor, None)
    freed: list[list[Tensor]] = [[] for _ in reads]
    for tensor, step in last.items():
        if not isinstance(tensor, Constant):
            freed[step].append(tensor)
    return freed
