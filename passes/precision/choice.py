"""Decides which nodes work in 16 bits."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from onnx_opt.passes.analysis.products import PRODUCTS, has_large_weight
from onnx_opt.passes.analysis.ranges import Ranges, squares
from onnx_opt.passes.analysis.sensitivity import Sensitivity, Use, direct_use
from onnx_opt.passes.precision.signatures import Signature, narrow_signature
from onnx_opt.rewriter import Constant, Node, Rewriter, Tensor
from onnx_opt.rewriter.ir.dtypes import FLOAT32, DType

# These give the same result on either type, so they read their input as it is.
TYPE_BLIND = ("Cast", "Shape", "Size", "ArgMax", "ArgMin", "NonZero", "IsNaN")


class Choice:
    """`narrow` holds the nodes that change their type, and `narrow_io` the model's inputs and outputs that do."""

    def __init__(self, rw: Rewriter, dtype: DType, ranges: Ranges, keep_io_types: bool) -> None:
        self._ranges, self._graph = ranges, rw.model.graph
        interface = () if keep_io_types else (*self._graph.inputs, *self._graph.outputs)
        self._sensitivity = Sensitivity(self._graph)
        self.narrow_io = {t for t in interface if t.dtype == FLOAT32 and not self._keeps_its_type(t)}
        self.narrow: dict[Node, Signature] = {}
        for node in rw.nodes():
            if node.is_op(*TYPE_BLIND) or not any(t.dtype == FLOAT32 for t in (*node.inputs, *node.outputs)):
                continue
            signature = narrow_signature(node, dtype, for_runtime=rw.options.for_runtime)
            if rw.keeps(node):
                rw.decline("the node is to be kept")
            elif signature is None:
                rw.decline(f"the operator needs float32, or has no {dtype} in opset {node.opset}")
            elif _multiplies_integers(node):
                rw.decline("casts between it and its DequantizeLinear nodes would hide the quantized product")
            elif not self._fits(node, signature):
                rw.decline(f"its values may not fit {dtype}")
            elif self._is_sensitive(node, signature):
                rw.decline("its values reach a comparison, a rounding, a position, a logarithm or a divisor")
            else:
                self.narrow[node] = signature
        self._widen_islands()

    def _keeps_its_type(self, interface: Tensor) -> bool:
        """An output that is also used inside is narrowed by a cast of its own, which those uses do not see."""
        is_input = interface.producer is None
        is_position = bool(self._sensitivity.uses(interface) & Use.POSITION)
        return self._ranges.must_stay_wide(interface) or (is_input and is_position)

    def _is_sensitive(self, node: Node, signature: Signature) -> bool:
        if any(self._sensitivity.needs_float32(node.outputs[index]) for index in signature.outputs):
            return True
        for index in signature.inputs:
            tensor = node.inputs[index]
            if direct_use(node, index) and (not isinstance(tensor, Constant) or self._ranges.vanishes(tensor)):
                return True
        return False

    def _fits(self, node: Node, signature: Signature) -> bool:
        return not squares(node) and not any(self._ranges.is_wide(tensor, node) for tensor in _slots(node, signature))

    def _widen_islands(self) -> None:
        """Light nodes between wide ones stay wide where that needs fewer casts."""
        touching: dict[Tensor, list[Node]] = defaultdict(list)
        for node, signature in self.narrow.items():
            for tensor in _slots(node, signature):
                if not isinstance(tensor, Constant):
                    touching[tensor].append(node)
        seen: set[Node] = set()
        for start in list(self.narrow):
            if start not in seen:
                island = self._connected(start, touching)
                seen |= island
                if not any(map(_is_heavy, island)) and self._wide_saves_casts(island):
                    for node in island:
                        del self.narrow[node]

    def _connected(self, start: Node, touching: dict[Tensor, list[Node]]) -> set[Node]:
        """Each tensor leaves `touching` as it is crossed, so all islands together take one walk."""
        island = {start}
        pending = [start]
        while pending:
            node = pending.pop()
            for tensor in _slots(node, self.narrow[node]):
                fresh = set(touching.pop(tensor, ())) - island
                island |= fresh
                pending += fresh
        return island

    def _wide_saves_casts(self, island: set[Node]) -> bool:
        tensors = {t for node in island for t in _slots(node, self.narrow[node]) if not isinstance(t, Constant)}
        beside_wide = {
            tensor
            for tensor in tensors
            if any(other not in island and not other.is_op(*TYPE_BLIND) for other in (*tensor.inputs, *tensor.outputs))
        }
        interface = {tensor for tensor in tensors if tensor.is_output or tensor.producer is None}
        if_narrow, if_wide = beside_wide | (interface - self.narrow_io), interface & self.narrow_io
        return bool(beside_wide) and len(if_wide) < len(if_narrow)


def _multiplies_integers(node: Node) -> bool:
    sources = [tensor.producer for tensor in node.inputs[:2]]
    return node.is_op("MatMul", "Gemm", "Conv") and all(each and each.is_op("DequantizeLinear") for each in sources)


def _slots(node: Node, signature: Signature) -> Iterator[Tensor]:
    """The tensors that the node reads and writes in 16 bits."""
    yield from (node.inputs[index] for index in signature.inputs)
    yield from (node.outputs[index] for index in signature.outputs)
    yield from (branch.outputs[index] for branch in node.subgraphs() for index in signature.outputs)


def _is_heavy(node: Node) -> bool:
    return node.is_op(*PRODUCTS, "If") or has_large_weight(node)
