"""A copy of a graph for half of a batch, where no row can affect another.

A tensor is *halved* if each half of its first axis is computed from that half of the inputs alone.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from onnx_opt.passes.analysis.batches import Place, mixes_rows
from onnx_opt.passes.simplify import forms
from onnx_opt.rewriter import Constant, Model, Node, Options, Rewriter, Tensor, Variable
from onnx_opt.rewriter.inference import forget, infer_again, infer_graph
from onnx_opt.rewriter.ir import dims
from onnx_opt.rewriter.ir.dims import Shape
from onnx_opt.rewriter.ir.info import Info
from onnx_opt.rewriter.ops import definition
from onnx_opt.runtime.engine import HalfGraph

# If one of these works along the first axis, either `mixes_rows` or the shape of its result shows that.
_OF_FIRST_INPUT = (
    *("Conv", "ConvTranspose", "ConvInteger", "QLinearConv", "DepthToSpace", "SpaceToDepth", "Transpose", "Gather"),
    *("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool", "InstanceNormalization", "GroupNormalization"),
    *("Softmax", "LogSoftmax", "LpNormalization", "LRN", "Split", "TopK", "ArgMax", "ArgMin"),
    *("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceL2", "ReduceSumSquare"),
)
_MASK = 3
_RESIZED_SIZES = 3


def halved(model: Model, shapes: Mapping[Tensor, tuple[int, ...]], rows: int) -> HalfGraph | None:
    """For inputs of these shapes, of which those with this many rows are halved. None unless every output then is."""
    if rows % 2 or any(not isinstance(tensor, Variable) or tensor.default for tensor in shapes):
        return None
    twins: dict[Tensor, Tensor] = {}
    graph = model.graph.copy(twins)
    inputs = {twins[tensor]: shape for tensor, shape in shapes.items()}
    for tensor, shape in inputs.items():
        _set_shape(tensor, shape)
    forget(graph)
    infer_graph(graph)
    whole = {tensor: tensor.info for node in graph.nodes for tensor in (*node.inputs, *node.outputs) if tensor.name}
    batched = {tensor for tensor, shape in inputs.items() if shape[:1] == (rows,)}
    for tensor in batched:
        _set_shape(tensor, _half(inputs[tensor]))
    forget(graph)
    rw = Rewriter(replace(model, graph=graph), Options(for_runtime=True))
    halving = _Halving(rw, whole, batched)
    original = set(graph.nodes)
    if all(halving.visit(node) for node in rw.nodes() if node in original) and batched.issuperset(graph.outputs):
        graph.cleanup()
        return HalfGraph(graph, twins)
    return None


class _Halving:
    """`whole` is what holds for the whole batch. `batched` grows by the tensors that are shown to be halved."""

    def __init__(self, rw: Rewriter, whole: Mapping[Tensor, Info], batched: set[Tensor]) -> None:
        self._rw = rw
        self._whole = whole
        self._batched = batched

    def visit(self, node: Node) -> bool:
        """Whether the node can run once for each half."""
        operator = definition(node)
        if operator is None or operator.random or any(node.subgraphs()):
            return False
        if self._batched.isdisjoint(node.inputs):
            return True
        result = self._whole[node.outputs[0]]
        if node.is_op("Shape", "Size") and result.is_constant:  # the model still sees the size of the whole batch
            self._rw.replace(node.outputs[0], self._rw.constant(result.array))
            return True
        shapes = [self._whole[tensor].shape if tensor.name else None for tensor in node.outputs]
        halves = [_half(shape) for shape in shapes if shape and _can_halve(shape)]
        if len(halves) < len(shapes) or (len(halves) > 1 and not node.is_op("Split", "TopK")):
            return False
        if node.is_op(*forms.VIEWS):
            is_shown = self._reshape(node, halves[0])
        else:
            is_shown = self._take_rows(node, result.dims, operator.pointwise and forms.broadcasts(node))
        infer_again(node)
        self._batched.update(node.outputs)
        return is_shown and [tensor.shape for tensor in node.outputs] == halves

    def _reshape(self, node: Node, shape: Shape) -> bool:
        """A view keeps the elements in their order, so each half stays a half."""
        if not self._batched.isdisjoint(node.inputs[1:]):
            return False
        node.op = "Reshape"
        node.attrs = {}
        forms.set_inputs(self._rw, node, node.inputs[0], np.array(shape, np.int64))
        return True

    def _take_rows(self, node: Node, result: Shape, is_pointwise: bool) -> bool:
        if mixes_rows(node, {node.inputs[0]: Place(0)}):
            return False
        ranks = _broadcast_ranks(node, len(result), is_pointwise)
        if ranks is None:
            x, *others = node.inputs
            keeps_rows = self._batched.isdisjoint(others) and self._whole[x].dims[0] == result[0]
            return keeps_rows and self._leave_first_axis(node, result)
        rows = result[0]
        assert isinstance(rows, int)
        for position, tensor in enumerate(node.inputs):
            shape = self._whole[tensor].shape if tensor.name else ()
            if shape is None or not dims.is_static(shape):
                return False
            has_rows = len(shape) == ranks.get(position) and shape[0] == rows
            if tensor in self._batched:
                if not has_rows:
                    return False
            elif has_rows:
                if not _has_equal_halves(tensor):
                    return False
                node.set_input(position, forms.cut(self._rw, tensor, {0: (0, rows // 2, 1)}))
        return True

    def _leave_first_axis(self, node: Node, result: Shape) -> bool:
        """Whether the node treats each row of its first input alike. A size that names the rows is halved."""
        rank = node.inputs[0].info.rank
        if node.is_op("Slice"):
            cuts = forms.cuts_of(node)
            return cuts is not None and 0 not in cuts
        if node.is_op("Pad"):
            widths = forms.widths_of(node)
            return widths is not None and widths[0] == (0, 0)
        if node.is_op("QuantizeLinear", "DequantizeLinear"):
            scale = node.inputs[1].shape
            return scale in ((), (1,)) or (len(scale or ()) == 1 and node.attrs.get("axis", 1) % rank != 0)
        if node.is_op("BatchNormalization"):
            return not node.attrs.get("training_mode")
        if node.is_op("Expand") and rank == len(result):
            node.set_input(1, self._rw.constant(np.array(_half(result), np.int64)))
            return True
        return self._resize(node, result) if node.is_op("Resize") else node.is_op(*_OF_FIRST_INPUT)

    def _resize(self, node: Node, result: Shape) -> bool:
        is_stretched = node.attrs.get("keep_aspect_ratio_policy", "stretch") == "stretch"
        if not is_stretched or node.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize":
            return False
        axes = [axis % len(result) for axis in node.attrs.get("axes", range(len(result)))]
        if (sizes := node.input(_RESIZED_SIZES)) and sizes.shape != (0,):
            node.set_input(_RESIZED_SIZES, self._rw.constant(np.array(_half(result), np.int64)[axes]))
            return True
        scales = node.input(2 if node.opset > 10 else 1)
        return 0 not in axes or bool(scales and scales.info.is_constant and scales.info.array[axes.index(0)] == 1)


def _broadcast_ranks(node: Node, rank: int, is_pointwise: bool) -> dict[int, int] | None:
    """The inputs that are broadcast to the result, each with the rank at which its first axis is the result's."""
    if is_pointwise or node.is_op("Concat", *forms.NORMS):
        return dict.fromkeys(range(len(node.inputs)), rank)
    if node.is_op("MatMul") and min(len(tensor.shape or ()) for tensor in node.inputs) > 1:
        return dict.fromkeys((0, 1) if rank > 2 else (0,), rank)
    if node.is_op("Gemm") and not node.attrs.get("transA"):
        return dict.fromkeys((0, 2), rank)
    if node.is_op("Attention") and len(node.inputs) <= _MASK + 1:
        return dict.fromkeys(range(_MASK), rank) | {_MASK: 4}
    return None


def _has_equal_halves(tensor: Tensor) -> bool:
    """As a class token has, which the model repeats for every row."""
    if isinstance(tensor, Constant):
        first, second = np.split(tensor.values, 2)
        return first.tobytes() == second.tobytes()
    node = tensor.producer
    if node is None or not node.is_op("Expand") or (source := node.inputs[0].shape) is None:
        return False
    return len(source) < tensor.info.rank or source[0] == 1


def _can_halve(shape: Shape) -> bool:
    return dims.is_static(shape) and 0 not in shape and shape[0] % 2 == 0


def _half(shape: Sequence[dims.Dim]) -> Shape:
    return shape[0] // 2, *shape[1:]


def _set_shape(tensor: Tensor, shape: Shape) -> None:
    assert isinstance(tensor, Variable)
    tensor.learn(Info(tensor.dtype, shape))
