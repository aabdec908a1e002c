"""What a model consists of. `io.model.Model` adds its conversion to ONNX's message."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import onnx

from onnx_opt.rewriter.ir.graph import Graph
from onnx_opt.rewriter.ir.node import Node


@dataclass(eq=False, repr=False)
class ModelData:
    """A graph with its opsets, local functions and metadata."""

    graph: Graph
    opsets: dict[str, int]
    """Version by domain; the standard domain is ""."""
    ir_version: int
    functions: dict[tuple[str, str, str], onnx.FunctionProto] = field(default_factory=dict)
    """Local functions by domain, name and overload."""
    extras: onnx.ModelProto = field(default_factory=onnx.ModelProto)
    """The fields of the stored model that are not modelled here."""
    path: Path | None = None
    data_files: frozenset[Path] = frozenset()
    """The files that its external weights were mapped from."""

    @property
    def opset(self) -> int:
        return self.opsets.get("", 0)

    def function_of(self, node: Node) -> onnx.FunctionProto | None:
        return self.functions.get((node.domain, node.op, node.overload)) if self.functions else None

    def copy(self) -> Self:
        """A copy that can be edited freely. Weights are shared, and read-only."""
        extras = onnx.ModelProto()
        extras.CopyFrom(self.extras)
        graph = self.graph.copy()
        return replace(self, graph=graph, opsets=dict(self.opsets), functions=dict(self.functions), extras=extras)

    def __repr__(self) -> str:
        return f"Model({self.graph.name!r}, opset {self.opset}, {len(self.graph.nodes)} nodes)"
