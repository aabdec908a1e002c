"""Turns Constant nodes into constants, so that rules meet one form."""

from __future__ import annotations

import numpy as np

from onnx_opt.rewriter.edits import Rewriter
from onnx_opt.rewriter.io.weights import Sparse
from onnx_opt.rewriter.ir.dtypes import FLOAT32, INT64, STRING
from onnx_opt.rewriter.ir.node import Node
from onnx_opt.rewriter.ir.tensors import Constant

_LITERAL_TYPES = {"value_float": FLOAT32, "value_int": INT64, "value_string": STRING}


def lift_constant_nodes(rw: Rewriter) -> None:
    for node in rw.nodes():
        if node.is_op("Constant") and len(node.attrs) == 1 and node.name not in rw.options.keep:
            rw.replace(node.outputs[0], _constant_of(node))


def _constant_of(node: Node) -> Constant:
    ((kind, value),) = node.attrs.items()
    if kind == "value":
        return Constant(node.outputs[0].name, value.stored)
    values = Sparse(value).load() if kind == "sparse_value" else np.array(value, _LITERAL_TYPES[kind.removesuffix("s")])
    return Constant(node.outputs[0].name, values)
