"""Sensitive uses: the places where a small change of a float becomes a large change of the answer.

`uses_of` asks about one tensor of a graph that is being rewritten. `Sensitivity` answers for a whole graph at once.
Both read the same two tables: what a node does with an input itself, and which uses of its result reach that input.
"""

from __future__ import annotations

import enum
import itertools
from collections import defaultdict, deque
from collections.abc import Iterator

import numpy as np

from onnx_opt.passes.analysis.flows import crossings, owner_of
from onnx_opt.passes.analysis.products import PRODUCTS, has_large_weight, is_outer_product
from onnx_opt.rewriter import Constant, Graph, Node, Rewriter, Tensor
from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.dtypes import Array


class Use(enum.Flag):
    NONE = 0
    COMPARISON = enum.auto()
    ROUNDING = enum.auto()
    """Also what becomes an index or a size."""
    RANKING = enum.auto()
    """Only the order of the elements counts, as in ArgMax."""
    GRID = enum.auto()
    """Coordinates at which an image is sampled."""
    ANGLE = enum.auto()
    LOGARITHM = enum.auto()
    """Also a root."""
    DIVISOR = enum.auto()

    STEP = COMPARISON | ROUNDING
    """The last bit can flip the result."""
    POSITION = ROUNDING | GRID | ANGLE
    """The absolute error counts, however large the value is."""
    NEAR_ZERO = LOGARITHM | DIVISOR
    """The relative error counts, however small the value is."""
    ANY = STEP | RANKING | POSITION | NEAR_ZERO


_COMPARISONS = ("Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual")
_ON_EVERY_INPUT = {
    **dict.fromkeys((*_COMPARISONS, "NonZero", "Unique", "Sign", "ThresholdedRelu", "Shrink"), Use.COMPARISON),
    **dict.fromkeys(("Floor", "Ceil", "Round", "Mod", "Range", "BitCast"), Use.ROUNDING),
    **dict.fromkeys(("ArgMax", "ArgMin", "TopK", "Hardmax", "NonMaxSuppression"), Use.RANKING),
    **dict.fromkeys(("Sin", "Cos", "Tan"), Use.ANGLE),
    **dict.fromkeys(("Log", "ReduceLogSum", "Sqrt", "Acosh", "Atanh", "Acos", "Asin"), Use.LOGARITHM),
    "Reciprocal": Use.DIVISOR,
}
_ON_ONE_INPUT = {
    **dict.fromkeys((("Resize", 1), ("Resize", 2), ("Upsample", 1), ("OneHot", 0), ("OneHot", 1)), Use.ROUNDING),
    **dict.fromkeys((("GridSample", 1), ("RoiAlign", 1), ("MaxRoiPool", 1), ("DeformConv", 2)), Use.GRID),
    **dict.fromkeys((("Div", 1), ("BatchNormalization", 4)), Use.DIVISOR),
}
# What comes out of these is no more exact than any activation, whatever went in.
_BARRIERS = frozenset(
    {
        *("Attention", "LSTM", "GRU", "RNN", "DeformConv", "QuantizeLinear", "DynamicQuantizeLinear"),
        *("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"),
        *("InstanceNormalization", "GroupNormalization", "MeanVarianceNormalization"),
    }
)
# A tiny result of these needs no tiny or exact input.
_MAKE_SMALL_VALUES = frozenset(
    {"Exp", "Sigmoid", "Softmax", "Softplus", "ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceMax"}
)
# A rewrite looks no further than this many reads, which keeps its cost constant.
_FARTHEST_READS = 128
# An offset this many times smaller than the one before it is an epsilon, which their sum would round away.
_EPSILON_RATIO = 64


def uses_of(tensor: Tensor, main: Graph) -> Use:
    """The sensitive uses that a tensor reaches. `main` is the model's graph."""
    found = Use.NONE
    seen = {tensor: Use.ANY}
    pending = deque([tensor])
    budget = _FARTHEST_READS
    while pending and budget > 0:
        source = pending.popleft()
        for direct, carried, targets in itertools.islice(_reads(source, main), budget):
            budget -= 1
            found |= direct & seen[source]
            for target in targets:
                known = seen.get(target, Use.NONE)
                seen[target] = known | (carried & seen[source])
                if seen[target] != known:
                    pending.append(target)
    return found


def rounding_matters(rw: Rewriter, result: Tensor, uses: Use = Use.STEP | Use.POSITION) -> bool:
    """Whether a rewrite that changes the last bits of this float could change the answer through one of these uses."""
    return bool(uses_of(result, rw.model.graph) & uses)


def loses_epsilon(rw: Rewriter, result: Tensor, offset: Array, addend: Array) -> bool:
    """Whether `addend` keeps `result` from a sensitive zero, and is too small to be summed with `offset` ahead."""
    size = float(np.abs(addend).max(initial=0))
    return 0 < size * _EPSILON_RATIO < float(np.abs(offset).max(initial=0)) and rounding_matters(rw, result, Use.ANY)


class Sensitivity:
    """The sensitive uses of every float tensor in a graph and its subgraphs, as the graph is now."""

    def __init__(self, graph: Graph) -> None:
        self._uses: dict[Tensor, Use] = {}
        self._noisy = _downstream_of_layers(graph)
        sources: dict[Tensor, list[tuple[Tensor, Use]]] = defaultdict(list)
        pending: list[tuple[Tensor, Use]] = []
        for node in graph.walk():
            for source, target in crossings(node):
                sources[target].append((source, Use.ANY))
            for index, tensor in enumerate(node.inputs):
                if _may_be_float(tensor):
                    pending.append((tensor, direct_use(node, index)))
                    for result in filter(_may_be_float, node.outputs):
                        sources[result].append((tensor, _carried_uses(node, index)))
        while pending:
            tensor, uses = pending.pop()
            if fresh := uses & ~self.uses(tensor):
                self._uses[tensor] = self.uses(tensor) | fresh
                pending += [(source, fresh & carried) for source, carried in sources.get(tensor, ())]

    def uses(self, tensor: Tensor) -> Use:
        return self._uses.get(tensor, Use.NONE)

    def needs_float32(self, tensor: Tensor) -> bool:
        """Whether a coarser type, or quantization, would reach a sensitive use with an error that it did not have."""
        uses = self.uses(tensor)
        node = tensor.producer
        # The result of a layer deep in a network already carries the rounding of the layers before it.
        is_deep = node is not None and _is_layer(node) and any(x in self._noisy for x in node.inputs)
        return bool(uses & Use.NEAR_ZERO if is_deep else uses)


def direct_use(node: Node, index: int) -> Use:
    """What the node itself does with this input."""
    if node.domain:
        return Use.GRID if (node.op, index) == ("GridSample", 1) else Use.NONE
    if node.op in ("Cast", "CastLike"):
        return Use.ROUNDING if index == 0 and not _may_be_float(node.outputs[0]) else Use.NONE
    if node.op == "Pow":
        return _use_of_base(node.inputs[1]) if index == 0 else Use.NONE
    if node.op in _COMPARISONS and any(map(_is_infinity, node.inputs)):
        return Use.NONE
    return _ON_EVERY_INPUT.get(node.op) or _ON_ONE_INPUT.get((node.op, index), Use.NONE)


def is_square(node: Node) -> bool:
    if node.is_op("Pow"):
        exponent = node.inputs[1]
        return isinstance(exponent, Constant) and bool((exponent.values == 2).all())
    return node.is_op("Mul") and node.inputs[0] is node.inputs[1]


def _carried_uses(node: Node, index: int) -> Use:
    """The uses of the node's results that are uses of this input too."""
    if node.domain or node.op in _BARRIERS or node.op in ("If", "Loop", "Scan") or (node.op, index) == ("CastLike", 1):
        return Use.NONE
    if node.op in PRODUCTS and not is_outer_product(node):
        # Small products transform coordinates. Large ones are layers.
        is_small = not has_large_weight(node) and any(map(_is_small, node.inputs[:2]))
        return Use.POSITION if is_small else Use.NONE
    if node.op in _MAKE_SMALL_VALUES or is_square(node):
        return Use.ANY & ~Use.NEAR_ZERO
    return Use.ANY


def _reads(tensor: Tensor, main: Graph) -> Iterator[tuple[Use, Use, list[Tensor]]]:
    """For each read of the tensor: its own use, the uses that it carries back, and the tensors that it writes."""
    for node in tensor.outputs:
        results = list(filter(_may_be_float, node.outputs))
        for index, read in enumerate(node.inputs):
            if read is tensor:
                yield direct_use(node, index), _carried_uses(node, index), results
        if node.op in ("Loop", "Scan"):
            yield Use.NONE, Use.ANY, [target for source, target in crossings(node) if source is tensor]
    home = tensor.producer.graph if tensor.is_output and tensor.producer else None
    if home is not None and home is not main and (owner := owner_of(home, main)):
        yield Use.NONE, Use.ANY, [target for source, target in crossings(owner) if source is tensor]


def _use_of_base(exponent: Tensor) -> Use:
    if not isinstance(exponent, Constant):
        return Use.LOGARITHM
    if (exponent.values < 0).any():
        return Use.DIVISOR
    return Use.LOGARITHM if (exponent.values < 1).any() else Use.NONE


def _downstream_of_layers(graph: Graph) -> set[Tensor]:
    noisy: set[Tensor] = set()
    for node in graph.walk():
        if _is_layer(node) or any(tensor in noisy for tensor in node.inputs):
            noisy.update(filter(_may_be_float, node.outputs))
    return noisy


def _is_layer(node: Node) -> bool:
    return node.is_op(*PRODUCTS) and has_large_weight(node)


def _is_small(operand: Tensor) -> bool:
    """A constant, or matrices no larger than those of homogeneous coordinates."""
    sizes = (operand.shape or (None,))[-2:]
    return isinstance(operand, Constant) or all(isinstance(size, int) and size <= 4 for size in sizes)


def _is_infinity(tensor: Tensor) -> bool:
    if not isinstance(tensor, Constant) or tensor.size != 1 or not dtypes.is_float(tensor.dtype):
        return False
    return bool(np.isinf(tensor.values).all())


def _may_be_float(tensor: Tensor) -> bool:
    return bool(tensor.name) and (tensor.dtype is None or dtypes.is_float(tensor.dtype))
