"""What a run costs. Only products and convolutions count as arithmetic, two operations for each multiply-add."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple

from onnx_opt.rewriter import Constant, Graph, Node, Variable
from onnx_opt.rewriter.ir import dims
from onnx_opt.rewriter.ir.dims import Dim
from onnx_opt.rewriter.ir.info import NotKnownError

# A size that depends on data, such as the length of generated speech, is taken to be this many times the inputs'.
_UNKNOWN_SIZE_FACTOR = 16


class Cost(NamedTuple):
    flops: float
    elements: float
    """Of the largest tensor that is not a weight."""

    def is_within(self, limit: Cost) -> bool:
        return self.flops <= limit.flops and self.elements <= limit.elements


def cost_of(graph: Graph, shapes: Mapping[Variable, tuple[int, ...]]) -> Cost:
    """An estimate for inputs of these shapes, once the graph's shapes are inferred. A loop's body counts once."""
    free = {
        dim.atom: size
        for tensor, shape in shapes.items()
        for dim, size in zip(tensor.shape or (), shape, strict=False)
        if isinstance(dim, dims.Sym) and dim.atom
    }
    guess = max(free.values(), default=1) * _UNKNOWN_SIZE_FACTOR
    sizes = defaultdict(lambda: guess, free)
    flops = 0
    elements = max((dims.evaluate(dims.volume(shape), sizes) for shape in shapes.values()), default=0)
    for node in graph.walk():
        shape = node.outputs[0].shape if node.outputs else None
        if shape is not None and _unknown_sizes(shape, free) <= 1:
            with suppress(ZeroDivisionError):
                flops += dims.evaluate(node_flops(node) or 0, sizes)
                if not all(isinstance(x, Constant) for x in node.inputs):
                    elements = max(elements, dims.evaluate(_output_size(node), sizes))
    return Cost(flops, elements)


def _unknown_sizes(shape: dims.Shape, known: Mapping[dims.Atom, int]) -> int:
    count = 0
    for dim in shape:
        try:
            dims.evaluate(dim, known)
        except (KeyError, ZeroDivisionError):
            count += 1
    return count


def node_flops(node: Node) -> Dim | None:
    """0 for operators that are not counted, and None where a rank is unknown."""
    count = _MULTIPLY_ADDS.get(node.op) if node.domain in ("", "com.microsoft") else None
    try:
        return 2 * count(node) if count else 0
    except (NotKnownError, IndexError):
        return None


def _shape(node: Node, index: int) -> dims.Shape:
    return node.inputs[index].info.dims


def _output_size(node: Node) -> Dim:
    return dims.volume(node.outputs[0].info.dims)


def _product(node: Node) -> Dim:
    return _output_size(node) * _shape(node, 0)[-2 if node.attrs.get("transA") else -1]


def _convolution(node: Node) -> Dim:
    return _output_size(node) * dims.volume(_shape(node, 3 if node.op == "QLinearConv" else 1)[1:])


def _transposed_convolution(node: Node) -> Dim:
    return dims.volume(_shape(node, 0)) * dims.volume(_shape(node, 1)[1:])


def _attention(node: Node) -> Dim:
    if node.domain:
        raise NotKnownError
    keys = _shape(node, 1)[-2] + (_shape(node, 4)[-2] if node.input(4) else 0)
    return (dims.volume(_shape(node, 0)) + _output_size(node)) * keys


def _recurrence(node: Node) -> Dim:
    return dims.volume(_shape(node, 0)[:2]) * (dims.volume(_shape(node, 1)) + dims.volume(_shape(node, 2)))


def _einsum(node: Node) -> Dim:
    """Exact for two operands: one multiply-add for each combination of their axes."""
    sizes: dict[str | int, Dim] = {}
    terms = str(node.attrs["equation"]).replace(" ", "").partition("->")[0].split(",")
    for index, term in enumerate(terms):
        shape, (head, _, tail) = _shape(node, index), term.partition("...")
        labels: list[str | int] = [*head, *range(len(head) + len(tail) - len(shape), 0), *tail]
        sizes |= {label: size for label, size in zip(labels, shape, strict=False) if size != 1}
    return dims.volume(sizes.values()) if len(terms) > 1 else 0


_PRODUCTS = ("MatMul", "MatMulInteger", "QLinearMatMul", "Gemm", "QGemm", "FusedGemm", "MatMulNBits")
_MULTIPLY_ADDS: dict[str, Callable[[Node], Dim]] = {
    **dict.fromkeys(_PRODUCTS, _product),
    **dict.fromkeys(("Conv", "ConvInteger", "QLinearConv", "FusedConv"), _convolution),
    **dict.fromkeys(("RNN", "GRU", "LSTM"), _recurrence),
    "ConvTranspose": _transposed_convolution,
    "Attention": _attention,
    "Einsum": _einsum,
}
