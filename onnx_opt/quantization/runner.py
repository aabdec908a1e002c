"""Runs a model on either device, and shows the tensors inside it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeAlias

from onnx_opt.passes.quantize.algorithms.lockstep import graph_inputs
from onnx_opt.passes.quantize.workspace import HOST, Workspace
from onnx_opt.rewriter import Graph, Model, Node, Tensor, Variable
from onnx_opt.rewriter.errors import InputError
from onnx_opt.runtime.cpu.interpreter import Interpreter, Observer
from onnx_opt.runtime.support import require_support
from onnx_opt.sessions.session import Session

Feed: TypeAlias = Mapping[str, Any]


class Runner:
    """Takes feeds that were already checked. An observer sees each value of the `watched` tensors.

    If there are any, a run gives no outputs and ends at the last of them, which spares a decoder its head.
    """

    def __init__(self, model: Model, device: str, watched: Iterable[Tensor] = ()) -> None:
        twins: dict[Tensor, Tensor] = {}
        graph = self._graph = model.graph.copy(twins)
        tensors = {twins[tensor]: tensor for tensor in watched}
        self._taps = {tap: tensors[twin] for tap, twin in _tap(graph, tensors, model.opset).items()}
        self._outputs = 0 if self._taps else len(graph.outputs)
        is_nested = any(tap.producer and tap.producer.graph is not graph for tap in self._taps)
        if self._taps and not is_nested:
            graph.outputs = [*self._taps]
            graph.cleanup()
            graph.outputs = []
        self._engine: Interpreter | Session
        # Only a graph's outputs leave the GPU, and a tensor inside a subgraph cannot be made one.
        if device == "cpu" or is_nested:
            require_support(graph)
            self._engine = Interpreter(graph)
        else:
            graph.outputs += self._taps
            graph.claim()
            self._engine = Session(replace(model, graph=graph), device=device)

    def __call__(self, feed: Feed, observe: Observer | None = None) -> list[Any]:
        def forward(tensor: Tensor, value: Any) -> None:
            if observe and tensor in self._taps:
                observe(self._taps[tensor], value)

        if isinstance(self._engine, Interpreter):
            return self._engine.run(graph_inputs(self._graph, feed), forward)[: self._outputs]
        results = self._engine.run(None, feed)
        for tap, value in zip(self._taps, results[self._outputs :], strict=True):
            forward(tap, value)
        return results[: self._outputs]


@contextmanager
def workspace_on(device: str) -> Iterator[Workspace]:
    """For the quantizer's own algebra."""
    if not isinstance(device, str) or not re.fullmatch(r"cpu|cuda(:[0-9]+)?", device):
        raise InputError(f"unknown device {device!r}; choose cpu, cuda or cuda:N")
    if device == "cpu":
        yield HOST
        return
    from onnx_opt.runtime.cuda.execution.engine import open_device

    gpu = open_device(int(device.partition(":")[2] or 0))
    with gpu.working():
        yield Workspace(gpu.xp)


def _tap(main: Graph, watched: Mapping[Tensor, object], opset: int) -> dict[Tensor, Tensor]:
    """Put an Identity right where each watched tensor appears, be it a result or a graph's input."""
    taps: dict[Tensor, Tensor] = {}

    def tapping(tensors: Iterable[Tensor]) -> list[Node]:
        nodes = []
        for tensor in tensors:
            if tensor in watched:
                tap = Variable(f"calibration_tap_{len(taps)}", tensor.dtype, tensor.shape)
                taps[tap] = tensor
                nodes.append(Node("Identity", "", {}, [tensor], [tap], opset=opset))
        return nodes

    for graph in [main, *main.subgraphs(recursive=True)]:
        entering = tapping(graph.inputs)
        graph.nodes = [*entering, *(each for node in graph.nodes for each in (node, *tapping(node.outputs)))]
        graph.claim()
    return taps
