"""A layer that repeats an earlier one with other weights takes over its launches, instead of being traced again."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass

from onnx_opt.rewriter import Constant, Node, Tensor
from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ops.registry import Value
from onnx_opt.runtime.cuda import twins
from onnx_opt.runtime.cuda.trace.arrays import Traced
from onnx_opt.runtime.cuda.trace.builder import Builder, Step
from onnx_opt.runtime.cuda.trace.expressions import Buffer, Load

# What these launch does not depend on the values of their weights.
_BLIND = ("Add", "Conv", "Gemm", "LayerNormalization", "MatMul", "Mul", "RMSNormalization")
_COMPARED_ELEMENTS = 64


@dataclass(frozen=True)
class Layer:
    """Nodes that follow one another. Layers of one `kind` differ only in their operands, weights and names."""

    kind: int
    stop: int
    operands: tuple[Tensor, ...]
    weights: tuple[Constant, ...]
    results: tuple[Tensor, ...]
    names: tuple[str, ...]


def repeated_layers(
    nodes: Sequence[Node], fused: Collection[Tensor], last_read: Mapping[Tensor, int], special: Collection[Tensor]
) -> dict[int, Layer]:
    """By their first position. A layer ends at a tensor in memory. Those that make a `special` one are left out."""
    stops = [at for at, node in enumerate(nodes, 1) if any(t.is_used and t not in fused for t in node.outputs)]
    kinds: dict[Hashable, dict[int, Layer]] = defaultdict(dict)
    for start, stop in itertools.pairwise([0, *stops]):
        members = nodes[start:stop]
        made = [tensor for node in members for tensor in node.outputs]
        if any(tensor in special for tensor in made) or not all(map(_is_comparable, members)):
            continue
        read = dict.fromkeys(tensor for node in members for tensor in node.inputs if tensor.name)
        operands = tuple(t for t in read if not isinstance(t, Constant) and t not in made)
        weights = tuple(t for t in read if isinstance(t, Constant) and t.size > 1 and _are_blind(members, t))
        results = tuple(tensor for tensor in made if last_read.get(tensor, -1) >= stop)
        numbers = {tensor: number for number, tensor in enumerate((*operands, *weights, *made))}
        form = (
            *(_form(node, numbers) for node in members),
            *((tensor.dtype, tensor.shape, tensor in fused, tensor in results) for tensor in (*weights, *made)),
        )
        alike = kinds[form]
        kind = next(iter(alike), start)
        alike[start] = Layer(kind, stop, operands, weights, results, tuple(map(name_of, members)))
    return {start: layer for alike in kinds.values() if len(alike) > 1 for start, layer in alike.items()}


def name_of(node: Node) -> str:
    return node.name or node.outputs[0].name


def _are_blind(nodes: Sequence[Node], weight: Constant) -> bool:
    return dtypes.is_float(weight.dtype) and all(node.is_op(*_BLIND) for node in nodes if weight in node.inputs)


def _is_comparable(node: Node) -> bool:
    listed = (value if isinstance(value, list | tuple) else [value] for value in node.attrs.values())
    return not node.is_op("Concat") and all(isinstance(item, int | float | str) for items in listed for item in items)


def _form(node: Node, numbers: Mapping[Tensor, int]) -> Hashable:
    def operand(tensor: Tensor) -> Hashable:
        if tensor in numbers or not isinstance(tensor, Constant):
            return numbers.get(tensor)
        small = tensor.size <= _COMPARED_ELEMENTS and tensor.dtype != dtypes.STRING
        return (tensor.dtype, tensor.shape, tensor.values.tobytes()) if small else tensor

    return node.domain, node.op, repr(node.attrs), len(node.outputs), *map(operand, node.inputs)


@dataclass(frozen=True)
class _Recording:
    layer: Layer
    operands: list[Buffer]
    start: int
    steps: list[Step]
    results: list[Load]


class Repeater:
    """Remembers the layers of one stage."""

    def __init__(self, builder: Builder, constants: Mapping[Constant, Value]) -> None:
        self._builder, self._constants = builder, constants
        self._recordings: dict[Hashable, _Recording] = {}
        self._begun: tuple[Hashable, list[Buffer], int, list[Step]] | None = None

    def repeat(self, layer: Layer, operands: Sequence[Value]) -> list[Load] | None:
        """The layer's results. If there are none, trace it and `record` them."""
        form, steps, self._begun = twins.Form(), self._builder.steps, None
        if not all(isinstance(x, Traced) and not x.expr.heavy for x in operands):
            return None
        key = layer.kind, tuple(form.of(x.expr) for x in operands), tuple(form.parts)
        self._begun = key, list(form.buffers), len(steps), steps[-1:]
        recording = self._recordings.get(key)
        return self._repeated(recording, layer, list(form.buffers)) if recording else None

    def record(self, layer: Layer, results: Sequence[Value]) -> None:
        views = [x.expr for x in results if isinstance(x, Traced) and isinstance(x.expr, Load)]
        if self._begun and len(views) == len(results):
            (key, operands, start, before), steps = self._begun, self._builder.steps
            if steps[max(start - 1, 0) : start] == before:  # and not joined with the kernel before
                self._recordings[key] = _Recording(layer, operands, start, steps[start:], views)

    def _repeated(self, old: _Recording, layer: Layer, operands: list[Buffer]) -> list[Load] | None:
        builder = self._builder
        if builder.steps[old.start : old.start + len(old.steps)] != old.steps:  # what followed has joined a kernel
            return None
        ours = dict(zip(old.operands, operands, strict=True))
        if any(theirs.contents and theirs is not mine for theirs, mine in ours.items()):
            return None
        for pair in zip(old.layer.weights, layer.weights, strict=True):
            theirs, mine = (builder.context.weights.lift(self._constants[weight]) for weight in pair)
            if not isinstance(theirs, Load) or not isinstance(mine, Load) or theirs.strides != mine.strides:
                return None
            if not _match(theirs.buffer, mine.buffer, ours):
                return None
        for step in old.steps:
            for buffer in step.launch.writes:
                ours.setdefault(buffer, Buffer(buffer.dtype, buffer.size, wide=buffer.wide, owns_gaps=buffer.owns_gaps))
        used = [*(buffer for step in old.steps for buffer in step.launch.reads), *(view.buffer for view in old.results)]
        if not all(buffer in ours for buffer in used):  # a weight that is computed on the host, or not yet packed
            return None
        names = dict(zip(old.layer.names, layer.names, strict=True))
        builder.steps += [
            Step(twins.launch_on(step.launch, ours), tuple(names[name] for name in step.nodes if name in names))
            for step in old.steps
        ]
        return [twins.view_on(view, ours) for view in old.results]


def _match(theirs: Buffer, mine: Buffer, ours: dict[Buffer, Buffer]) -> bool:
    """Pair two weights, and the forms that both have been packed in."""
    if ours.setdefault(theirs, mine) is not mine or (theirs.dtype, theirs.wide) != (mine.dtype, mine.wide):
        return False
    return all(
        _match(buffer, mine.repacked[key], ours) for key, buffer in theirs.repacked.items() if key in mine.repacked
    )
