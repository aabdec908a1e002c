"""Attention's two products, whether MatMul or Einsum, as MatMul takes its operands.

The Transpose nodes made here only describe layouts: the fusion reads through them, and they are removed unused.
"""

from __future__ import annotations

from onnx_opt.passes.fuse.matching import refuse
from onnx_opt.rewriter import Node, Rewriter, Tensor

PRODUCTS = ("MatMul", "Einsum")

_NO_PRODUCT = "the Einsum is not a product of two stacks of matrices"
_ELLIPSIS_LETTERS = "0123456789"


def queries_and_keys(rw: Rewriter, node: Node) -> tuple[Tensor, Tensor]:
    """[..., queries, size] and [..., size, keys]."""
    if node.op == "MatMul":
        return node.inputs[0], node.inputs[1]
    *terms, scores = _letters(node)
    first = 0 if scores[-2] in terms[0] else 1
    size = _other_letters(terms[first], scores)
    query = _arranged(rw, node.inputs[first], terms[first], scores[:-1] + size)
    return query, _arranged(rw, node.inputs[1 - first], terms[1 - first], scores[:-2] + size + scores[-1])


def values_and_order(rw: Rewriter, node: Node, weights: Tensor) -> tuple[Tensor, list[int] | None]:
    """[..., keys, size], and the permutation, if any, that turns [..., queries, size] into the node's result."""
    if node.op == "MatMul":
        return node.inputs[1], None
    *terms, result = _letters(node)
    index = node.inputs.index(weights)
    scores, own = terms[index], terms[1 - index]
    size = _other_letters(own, scores)
    value = _arranged(rw, node.inputs[1 - index], own, scores[:-2] + scores[-1] + size)
    return value, _permutation(scores[:-1] + size, result)


def _letters(node: Node) -> list[str]:
    inputs, arrow, output = node.attrs["equation"].replace(" ", "").partition("->")
    tensors = (*node.inputs, *node.outputs)
    if not arrow or len(node.inputs) != 2 or any(len(tensor.shape or ()) < 2 for tensor in tensors):
        refuse(_NO_PRODUCT)
    terms = zip((*inputs.split(","), output), tensors, strict=True)
    return [term.replace("...", _ELLIPSIS_LETTERS[: tensor.info.rank + 3 - len(term)]) for term, tensor in terms]


def _other_letters(term: str, known: str) -> str:
    others = "".join(letter for letter in term if letter not in known)
    if len(others) != 1:
        refuse(_NO_PRODUCT)
    return others


def _permutation(letters: str, wanted: str) -> list[int] | None:
    if sorted(letters) != sorted(set(wanted)) or len(letters) != len(wanted):
        refuse(_NO_PRODUCT)
    return None if letters == wanted else [letters.index(letter) for letter in wanted]


def _arranged(rw: Rewriter, tensor: Tensor, letters: str, wanted: str) -> Tensor:
    order = _permutation(letters, wanted)
    return rw.op("Transpose", tensor, perm=order) if order else tensor
