"""What `onnx-opt inspect` says of a model."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from onnx_opt.feeds.signature import type_text
from onnx_opt.passes.analysis.costs import node_flops
from onnx_opt.passes.prepare.preparation import prepare, prepare_as_written
from onnx_opt.passes.surgery.interface import overridable_inputs, required_inputs
from onnx_opt.rewriter import Constant, Model, Node, Tensor
from onnx_opt.rewriter.inference import infer_graph
from onnx_opt.rewriter.io.declarations import declaration, declared_info
from onnx_opt.rewriter.ir import dims, dtypes
from onnx_opt.rewriter.ops import definition
from onnx_opt.runtime.support import unsupported


@dataclass(frozen=True)
class Port:
    """An input or an output."""

    name: str
    type: str
    shape: list[int | str] | None
    """Numbers, names and formulas, with "?" for a size that is unknown."""

    def __str__(self) -> str:
        return self.type if self.shape is None else f"{self.type}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class Summary:
    ir_version: int
    opsets: dict[str, int]
    inputs: list[Port]
    overridable_inputs: int
    outputs: list[Port]
    nodes: int
    operators: dict[str, int]
    parameters: int
    weight_bytes: int
    flops: int | str
    """A number, or a formula in the inputs' sizes. Loops count once, and both branches of an If count."""
    uncounted_nodes: int
    """Products and convolutions whose sizes are unknown, which `flops` leaves out."""
    unsupported: dict[str, list[str]]
    """By device, what a Session would refuse."""
    on_host: list[str]
    """The operators that a cuda Session runs on the CPU."""


class Weights(NamedTuple):
    elements: int
    bytes: int


def count_operators(model: Model) -> Counter[str]:
    """Nodes by operator, those of subgraphs included and Constant left out."""
    return Counter(_operator_name(node) for node in model.graph.walk() if not node.is_op("Constant"))


def count_weights(model: Model) -> Weights:
    held = {
        item
        for node in model.graph.walk()
        for item in (*node.inputs, node.attrs.get("value"))
        if isinstance(item, Constant)
    }
    weights = [*held, *(tensor.default for tensor in overridable_inputs(model) if tensor.default)]
    sizes = [(weight.size, dtypes.bits(weight.dtype)) for weight in weights]
    return Weights(sum(size for size, _ in sizes), sum(-(-size * bits // 8) for size, bits in sizes))


def summarize(model: Model) -> Summary:
    operators = count_operators(model)
    flat = model.copy()
    prepare_as_written(flat)
    infer_graph(flat.graph)
    weights = count_weights(flat)
    counts = [node_flops(node) for node in flat.graph.walk()]
    known = [count for count in counts if count is not None and not _has_unknown(count)]
    total = sum(known, start=0)
    return Summary(
        ir_version=model.ir_version,
        opsets={domain or "ai.onnx": version for domain, version in model.opsets.items()},
        inputs=[_port(tensor) for tensor in required_inputs(flat)],
        overridable_inputs=len(overridable_inputs(flat)),
        outputs=[_port(tensor) for tensor in flat.graph.outputs],
        nodes=operators.total(),
        operators=dict(operators.most_common()),
        parameters=weights.elements,
        weight_bytes=weights.bytes,
        flops=_size(total),
        uncounted_nodes=len(counts) - len(known),
        unsupported={device: _refused(flat, device) for device in ("cpu", "cuda")},
        on_host=_host_operators(flat.graph.walk()),
    )


def _operator_name(node: Node) -> str:
    return f"{node.domain}.{node.op}" if node.domain else node.op


def _has_unknown(size: dims.Dim) -> bool:
    return bool(re.search(r"\?\d", repr(size)))


def _size(size: dims.Dim) -> int | str:
    if isinstance(size, int):
        return size
    return "?" if _has_unknown(size) else repr(size)


def _port(tensor: Tensor) -> Port:
    """Inferred sizes, and the declared ones where inference knows none."""
    declared = declaration(tensor).type
    if tensor.dtype is None:
        return Port(tensor.name, type_text(declared), None)
    written = declared_info(declared).shape
    shape = written if tensor.shape is None else tensor.shape
    if shape is not None and written is not None and len(shape) == len(written):
        shape = tuple(old if _has_unknown(new) else new for old, new in zip(written, shape, strict=True))
    element = "string" if tensor.dtype == dtypes.STRING else tensor.dtype.name
    return Port(tensor.name, element, None if shape is None else [_size(size) for size in shape])


def _refused(model: Model, device: str) -> list[str]:
    if not unsupported(model.graph):
        return []
    prepared = model.copy()
    prepare(prepared, device)  # which may remove what has no definition
    return unsupported(prepared.graph)


def _host_operators(nodes: Iterable[Node]) -> list[str]:
    return sorted({_operator_name(node) for node in nodes if (operator := definition(node)) and operator.numpy_only})
