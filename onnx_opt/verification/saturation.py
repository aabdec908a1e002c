"""Outputs that say little: those of a saturated Sigmoid, and those that overflow in the original."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import numpy as np

from onnx_opt.passes.analysis.sensitivity import is_square
from onnx_opt.rewriter import Model, Node, Tensor, Variable
from onnx_opt.rewriter.errors import OnnxOptError
from onnx_opt.rewriter.inference import infer_graph
from onnx_opt.rewriter.ir import dtypes
from onnx_opt.verification.difference import is_float_array
from onnx_opt.verification.engines import Builtin, Feed, Outputs

_KEEP_VALUES = ("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose")


def sigmoids(model: Model) -> dict[str, Node]:
    """The outputs that a Sigmoid writes, and that node."""
    found = {}
    for output in model.graph.outputs:
        node = output.producer
        while node and node.is_op(*_KEEP_VALUES):
            node = node.inputs[0].producer
        if node and node.is_op("Sigmoid"):
            found[output.name] = node
    return found


def logits_name(output: str) -> str:
    return f"{output}, before its Sigmoid"


def with_logits(model: Model, outputs: list[str]) -> Model:
    """A copy that also returns what goes into the Sigmoid of these outputs."""
    if not outputs:
        return model
    model = model.copy()
    infer_graph(model.graph)
    nodes = sigmoids(model)
    for name in outputs:
        logits = Variable(logits_name(name), dtypes.FLOAT32)
        cast = {"to": dtypes.to_onnx(dtypes.FLOAT32)}
        model.graph.nodes.append(Node("Cast", "", cast, nodes[name].inputs[:1], [logits], opset=nodes[name].opset))
        model.graph.outputs.append(logits)
    model.graph.claim()
    return model


def without_overflows(original: Model, feed: Feed, expected: Outputs, actual: Outputs) -> Outputs | None:
    """`expected` with the new model's finite values wherever a power that overflows left the original without any."""
    repaired = {}
    for name, want in expected.items():
        got = actual[name]
        if is_float_array(want) and is_float_array(got) and got.shape == want.shape:
            lost = ~np.isfinite(want) & np.isfinite(got)
            if lost.any():
                repaired[name] = np.where(lost, got, want)
    return expected | repaired if repaired and _overflows(original, feed) else None


def _overflows(model: Model, feed: Feed) -> bool:
    infinite: dict[Tensor, int] = {}
    found = False

    def observe(tensor: Tensor, value: Any) -> None:
        nonlocal found
        if is_float_array(value):
            infinite[tensor] = int(np.isinf(value).sum())
            node = tensor.inputs[0]
            if node.is_op("Exp", "Sinh", "Cosh") or is_square(node):
                found |= infinite[tensor] > infinite.get(node.inputs[0], 0)

    with suppress(OnnxOptError):
        Builtin(model).run(feed, observe)
    return found
