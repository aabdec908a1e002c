"""Dequantizes weights ahead of time, for the CPU."""

from __future__ import annotations

import numpy as np

from onnx_opt.rewriter import Constant, Node, Pass, Rewriter
from onnx_opt.rewriter.inference import BAD_ARGUMENTS
from onnx_opt.rewriter.ops import definition

_STEPS = ("QuantizeLinear", "DequantizeLinear", "Transpose", "Cast", "Mul")


class UnpackWeights(Pass):
    """NumPy multiplies only floats quickly, so it trades memory for not dequantizing on every run."""

    name = "unpack-weights"
    description = "Replace dequantized constants by their float values."

    def run(self, rw: Rewriter) -> None:
        for node in rw.nodes():
            if node.op in _STEPS and all(isinstance(tensor, Constant) for tensor in node.reads()):
                _unpack(rw, node)


def _unpack(rw: Rewriter, node: Node) -> None:
    operator = definition(node)
    if operator is None or operator.unknown_attributes(node):
        return
    inputs = [tensor.values if isinstance(tensor, Constant) else None for tensor in node.inputs]
    try:
        with np.errstate(all="ignore"):
            (result,) = operator.run(np, inputs, operator.arguments(node, operator.compute))
    except BAD_ARGUMENTS:  # running the node reports it
        return
    rw.replace(node.outputs[0], result)


unpack_weights = UnpackWeights()
