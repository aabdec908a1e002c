"""Decides which reads of a tensor between convolutions go through its quantized form."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnx_opt.passes.quantize.calibration.probes import activated_output
from onnx_opt.passes.quantize.formats.affine import Affine
from onnx_opt.passes.quantize.layers import Layer
from onnx_opt.passes.quantize.targets import Target
from onnx_opt.rewriter import Graph, Node, Tensor
from onnx_opt.rewriter.ir.dtypes import FLOAT32

Reads = dict[Node, dict[int, Affine]]
"""For each node, the positions of the inputs that it reads quantized."""


def place(graph: Graph, convs: Sequence[Layer], affine_of: Callable[[Tensor], Affine | None], target: Target) -> Reads:
    """`convs` run on integers. A tensor has one range, so all its readers share one QuantizeLinear."""
    reads: Reads = {}
    quantized: dict[Tensor, Affine] = {}
    beside_convs = {tensor for layer in convs for tensor in (layer.x, activated_output(layer))}

    def read(node: Node, tensor: Tensor) -> None:
        if affine := quantized.get(tensor) or (affine_of(tensor) if tensor in beside_convs else None):
            quantized[tensor] = affine
            for position in range(len(node.inputs)):
                if node.inputs[position] is tensor:
                    reads.setdefault(node, {})[position] = affine

    for layer in convs:
        read(layer.node, layer.x)
    if target.integer_pools:
        for tensor, affine in list(quantized.items()):
            pool = tensor.producer
            if pool and _passes_integers(pool) and pool.inputs[0].only_user:
                quantized[pool.inputs[0]] = affine
                read(pool, pool.inputs[0])
    if target.integer_results:
        for layer in convs:
            output = activated_output(layer)
            if not output.is_output and output.dtype == FLOAT32:
                for user in output.outputs:
                    read(user, output)
    for add, skip in _residuals(graph, convs):
        read(add, skip)
    return reads


def _passes_integers(node: Node) -> bool:
    """Rounding and clipping commute with a maximum, so the input can have the output's range at no cost."""
    return node.is_op("MaxPool") and node.inputs[0].dtype == FLOAT32 and not any(t.is_used for t in node.outputs[1:])


def _residuals(graph: Graph, convs: Sequence[Layer]) -> list[tuple[Node, Tensor]]:
    """Each Add that a convolution's kernel can apply, with its other input. Of two convolutions, the deeper does."""
    depths: dict[Tensor, int] = {}
    for node in graph.walk():
        depth = node.is_op("Conv") + max((depths.get(tensor, 0) for tensor in node.inputs), default=0)
        depths.update(dict.fromkeys(node.outputs, depth))
    branches: dict[Node, Tensor] = {}
    for layer in convs:
        output = layer.node.outputs[0]
        add = output.only_user
        if add and add.is_op("Add") and (add not in branches or depths[output] > depths[branches[add]]):
            branches[add] = output
    return [(add, next(t for t in add.inputs if t is not branch)) for add, branch in branches.items()]
