"""The span of each float32 tensor on sample inputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from onnx_opt.passes.analysis.costs import Cost, cost_of
from onnx_opt.passes.analysis.flows import crossings
from onnx_opt.passes.analysis.samples import Span, Style, make_sample, sample_shapes
from onnx_opt.rewriter import Graph, Tensor, Variable
from onnx_opt.rewriter.errors import InputError, OnnxOptError
from onnx_opt.rewriter.ir.dtypes import FLOAT32
from onnx_opt.rewriter.ir.scans import finite_span
from onnx_opt.runtime.cpu.interpreter import Interpreter
from onnx_opt.runtime.support import require_support, unsupported

Spans = dict[Tensor, Span]

# The first of these that the model accepts is used. T5's largest values come only from its special tokens.
_STYLES = tuple(
    Style(1, size, 0, tied=tied, spans=((-2, 2),), edges=True)
    for size, tied in ((18, False), (18, True), (64, True), (224, True), (16_000, True))
)
# A loop may never end on inputs that it was not made for.
_MOST_RESULTS_IN_LOOPS = 20_000
# Other operators may be the user's, and do more than compute.
_KNOWN_DOMAINS = ("", "com.microsoft", "ai.onnx.ml")


def observe(graph: Graph, samples: Sequence[Mapping[str, Any]]) -> Spans:
    """The spans on these feeds."""
    require_support(graph)
    spans: Spans = {}
    interpreter = Interpreter(graph)
    for sample in samples:
        _run(interpreter, sample, spans, lambda: None)
    return _across_subgraphs(graph, spans)


def observe_generated(graph: Graph, limit: Cost) -> Spans:
    """The spans on one generated feed. There are none if the model accepts no feed within the limit."""
    nodes = list(graph.walk())
    if unsupported(graph) or any(node.domain not in _KNOWN_DOMAINS for node in nodes):
        return {}
    for style in _STYLES:
        spans: Spans = {}
        try:
            shapes = sample_shapes(graph, style)
            if not cost_of(graph, shapes).is_within(limit):
                break
            tick = _countdown(sum(len(node.outputs) for node in nodes) + _MOST_RESULTS_IN_LOOPS)
            _run(Interpreter(graph), make_sample(shapes, style, 0), spans, tick)
        except (OnnxOptError, MemoryError):
            continue
        except TimeoutError:
            pass
        return _across_subgraphs(graph, spans)
    return {}


def _countdown(count: int) -> Callable[[], None]:
    left = iter(range(count))

    def tick() -> None:
        if next(left, None) is None:
            raise TimeoutError

    return tick


def _run(interpreter: Interpreter, sample: Mapping[str, Any], spans: Spans, tick: Callable[[], None]) -> None:
    def note(tensor: Tensor, value: Any) -> None:
        if isinstance(value, np.ndarray) and value.dtype == FLOAT32:
            _widen(spans, tensor, finite_span(value))

    def note_result(tensor: Tensor, value: Any) -> None:
        note(tensor, value)
        tick()

    inputs: dict[Tensor, Any] = {x: _fed(x, sample) for x in interpreter.graph.inputs if isinstance(x, Variable)}
    for tensor, value in inputs.items():
        note(tensor, value)
    interpreter.run(inputs, observe=note_result)


def _across_subgraphs(graph: Graph, spans: Spans) -> Spans:
    """The interpreter shows no input of a body, but each is a tensor that it has shown."""
    for node in graph.walk():
        for source, target in crossings(node):
            if source in spans and target.producer is None:
                _widen(spans, target, spans[source])
    return spans


def _widen(spans: Spans, tensor: Tensor, span: Span) -> None:
    low, high = spans.get(tensor, span)
    spans[tensor] = min(low, span[0]), max(high, span[1])


def _fed(tensor: Variable, sample: Mapping[str, Any]) -> Any:
    if tensor.name in sample:
        return sample[tensor.name]
    if tensor.default is None:
        raise InputError(f"a sample has no value for the input {tensor.name!r}; add one")
    return tensor.default.values
