"""Near ties: decisions that fall another way because their inputs differ by rounding.

The new model's inputs to each ranking, comparison, rounding and quantization are fed to the same node of the original.
If they lie within the tolerance of the original's own, what the original then gives is as right as what it gave before.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from onnx_opt.passes.analysis.sensitivity import Use, direct_use
from onnx_opt.rewriter import Constant, Model, Node, Tensor, Variable
from onnx_opt.rewriter.errors import OnnxOptError
from onnx_opt.rewriter.inference import infer_graph
from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.dtypes import FLOAT32
from onnx_opt.verification.chance import coarsest_precision
from onnx_opt.verification.difference import difference
from onnx_opt.verification.engines import Feed, Outputs, run_once

_DECISIONS = Use.STEP | Use.RANKING
# A value that is rounded to a whole number may move this far. In 16 bits the tolerance alone would allow whole steps.
_LARGEST_SHIFT = 0.05
# If more elements than this share lie exactly on a threshold, they do so by design and not by chance.
_COINCIDENCES = 0.01
_QUANTIZERS = ("QuantizeLinear", "DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM")
# With every quantizer pinned, only float rounding is left. This many tolerances are beyond that.
_CLEAR_FAULT = 10


class Pinned(NamedTuple):
    outputs: Outputs | None = None
    """What the original gives if it decides as the candidate does. None if more than near ties divide them."""
    fault: str | None = None
    """A difference that the noise of quantization would otherwise hide."""


class _Pin(NamedTuple):
    node: Node
    ours: Tensor
    theirs: Tensor
    uses: Use
    """What the node itself does with it; nothing, if the decision lies in a subgraph."""


def with_same_decisions(engine: str, original: Model, candidate: Model, feed: Feed, tolerance: float) -> Pinned:
    if not any(map(_decides, original.graph.walk())):
        return Pinned()
    original = original.copy()
    candidate = candidate.copy()
    pins = _pins(original, candidate)
    if not pins:
        return Pinned()
    is_noiseless = _quantize_alike(original, candidate)
    names = [tensor.name for tensor in original.graph.outputs]
    try:
        answers = {tensor.name: tensor for tensor in candidate.graph.outputs}
        values = _values(engine, candidate, [*(answers[name] for name in names), *(pin.theirs for pin in pins)], feed)
        theirs = values[len(names) :]
        pinned = {}
        for index, (pin, value) in enumerate(zip(pins, theirs, strict=True)):
            name = f"onnx_opt_pinned_{index}"
            _pin(original, pin, name)
            pinned[name] = value
        results = _values(engine, original, [*original.graph.outputs, *(pin.ours for pin in pins)], {**feed, **pinned})
    except OnnxOptError:
        return Pinned()
    if is_noiseless:
        labels = [*(f"output {name!r}" for name in names), *(f"the input of {pin.node.label}" for pin in pins)]
        telling = [index for index, pin in enumerate(pins, len(names)) if pin.node.op in _QUANTIZERS]
        for index in (*telling, *range(len(names))):
            found = difference(values[index], results[index])
            if found.rounded and found.at_level(0) > _CLEAR_FAULT * tolerance:
                return Pinned(fault=f"{labels[index]} {found.detail}")
    ours = dict(zip(((pin.node, pin.ours) for pin in pins), results[len(names) :], strict=True))
    if all(_is_near_tie(pin, value, ours, tolerance) for pin, value in zip(pins, theirs, strict=True)):
        return Pinned(dict(zip(names, results, strict=False)))
    return Pinned()


def _quantize_alike(original: Model, candidate: Model) -> bool:
    """Whether both models quantize the same tensors, as far as names tell, and round nowhere else to so few bits."""
    ours, theirs = ([node for node in model.graph.walk() if node.op in _QUANTIZERS] for model in (original, candidate))
    if not ours or any(node.op == "DynamicQuantizeLSTM" or node.graph is not original.graph for node in ours):
        return False
    names = {node.outputs[0].name for node in ours}
    return names == {node.outputs[0].name for node in theirs} and coarsest_precision(original, candidate) == FLOAT32


def _decides(node: Node) -> bool:
    return any(_decides_on_input(node, index) for index in range(len(node.inputs)))


def _decides_on_input(node: Node, index: int) -> bool:
    return index == 0 if node.op in _QUANTIZERS else bool(direct_use(node, index) & _DECISIONS)


def _decided_on(node: Node) -> list[Tensor]:
    """The computed floats on which a node, or one in its subgraphs, decides."""
    if any(_decides(inner) for graph in node.subgraphs() for inner in graph.walk()):
        tensors = node.reads()
    else:
        tensors = [tensor for index, tensor in enumerate(node.inputs) if _decides_on_input(node, index)]
    return [tensor for tensor in dict.fromkeys(tensors) if tensor.producer and _is_computed_float(tensor)]


def _is_computed_float(tensor: Tensor) -> bool:
    return dtypes.is_float(tensor.dtype) and not tensor.inputs[0].is_op("Constant")


def _pins(original: Model, candidate: Model) -> list[_Pin]:
    """Nodes are paired by their result's name, which rewrites keep, and else by their order."""
    ours, theirs = _by_operator(original), _by_operator(candidate)
    pins = []
    for op, nodes in ours.items():
        named = {node.outputs[0].name: node for node in theirs[op]}
        for position, node in enumerate(nodes):
            twin = named.get(node.outputs[0].name) or (theirs[op][position] if len(theirs[op]) == len(nodes) else None)
            if twin and len(mine := _decided_on(node)) == len(others := _decided_on(twin)):
                pins += [_Pin(node, a, b, _use(node, a)) for a, b in zip(mine, others, strict=True)]
    return pins


def _use(node: Node, tensor: Tensor) -> Use:
    return direct_use(node, node.inputs.index(tensor)) if tensor in node.inputs else Use.NONE


def _by_operator(model: Model) -> dict[str, list[Node]]:
    infer_graph(model.graph)
    found = defaultdict(list)
    for node in model.graph.nodes:
        if _decided_on(node):
            found[node.op].append(node)
    return found


def _pin(model: Model, pin: _Pin, name: str) -> None:
    """Make the node read a new input of this name in place of its own tensor."""
    fed = Variable(name, pin.ours.dtype)
    model.graph.inputs.append(fed)
    for node in (pin.node, *(inner for graph in pin.node.subgraphs() for inner in graph.walk())):
        for index, tensor in enumerate(node.inputs):
            if tensor is pin.ours:
                node.set_input(index, fed)


def _values(engine: str, model: Model, tensors: list[Tensor], feed: Feed) -> list[Any]:
    model.graph.outputs = list(dict.fromkeys(tensors))
    model.graph.claim()
    results = dict(zip(model.graph.outputs, run_once(engine, model, feed).values(), strict=True))
    return [results[tensor] for tensor in tensors]


def _is_near_tie(pin: _Pin, theirs: Any, values: dict[tuple[Node, Tensor], Any], tolerance: float) -> bool:
    ours = values[pin.node, pin.ours]
    if difference(theirs, ours).exceeds(tolerance):
        return False
    moved = ours != theirs
    if not pin.uses & Use.STEP or not moved.any():
        return True
    if pin.uses & Use.ROUNDING and np.abs(ours[moved] - theirs[moved]).max() > _LARGEST_SHIFT:
        return False
    exact = _on_threshold(pin, ours, values) & moved
    return bool(exact.mean() <= _COINCIDENCES)


def _on_threshold(pin: _Pin, ours: Any, values: dict[tuple[Node, Tensor], Any]) -> Any:
    node = pin.node
    if pin.uses & Use.ROUNDING:
        return 2 * ours == np.rint(2 * ours)
    others = [value for (reader, tensor), value in values.items() if reader is node and tensor is not pin.ours]
    others += [tensor.info.array for tensor in node.inputs if tensor.info.is_constant]
    others += [tensor.values for tensor in node.inputs if isinstance(tensor, Constant)]
    return ours == (others[0] if others else 0)
