"""Runs passes: in order or to a fixed point, with hooks and statistics."""

from __future__ import annotations

import functools
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from onnx_opt.rewriter.edits import Rewriter
from onnx_opt.rewriter.ir.graph import Graph
from onnx_opt.rewriter.ir.model import Model
from onnx_opt.rewriter.ir.node import Node
from onnx_opt.rewriter.literals import lift_constant_nodes
from onnx_opt.rewriter.options import Options
from onnx_opt.rewriter.passes import Pass
from onnx_opt.rewriter.script_pass import ScriptPass

PassLike: TypeAlias = Pass | Callable[[Graph], Any]
Hook: TypeAlias = Callable[[Pass, Model], None]


class Repeat(Pass):
    """Passes that run in turn until none changes the model, or for `rounds` rounds."""

    def __init__(self, passes: Iterable[Pass], *, rounds: int = 12) -> None:
        self.name, self.passes, self.rounds = "repeat", list(passes), rounds


@dataclass
class PassStatistics:
    """One pass's totals over all its runs."""

    name: str
    runs: int = 0
    changes: int = 0
    nodes_removed: int = 0
    """Negative if it added nodes."""
    seconds: float = 0.0


class PassManager:
    """Runs passes on a model, in place.

    `before` and `after` are called around each run of a pass, `after` only if it changed the model.
    `on_decline` receives the pass, the node and the reason each time a rule matches and declines.
    """

    def __init__(
        self,
        passes: Iterable[PassLike],
        *,
        options: Options | None = None,
        before: Hook | None = None,
        after: Hook | None = None,
        on_decline: Callable[[Pass, Node, str], None] | None = None,
    ) -> None:
        self.passes = [each if isinstance(each, Pass) else ScriptPass(each) for each in passes]
        self._options, self._before, self._after, self._on_decline = options, before, after, on_decline

    def run(self, model: Model) -> list[PassStatistics]:
        self._statistics: dict[str, PassStatistics] = {}
        self._rewriter = Rewriter(model, self._options)
        lift_constant_nodes(self._rewriter)
        model.graph.cleanup()
        self._nodes = count_nodes(model.graph)
        self._run_each(self.passes)
        model.graph.cleanup()
        _drop_stale_declarations(model.graph)
        return list(self._statistics.values())

    def _run_each(self, passes: Sequence[Pass]) -> bool:
        changed = False
        for each in passes:
            changed |= self._repeat(each) if isinstance(each, Repeat) else self._run_one(each)
        return changed

    def _repeat(self, group: Repeat) -> bool:
        quiet = 0
        for step in range(group.rounds * len(group.passes)):
            quiet = 0 if self._run_each([group.passes[step % len(group.passes)]]) else quiet + 1
            if quiet == len(group.passes):
                return step >= quiet
        if group.passes:
            warnings.warn(f"passes still changed the model after {group.rounds} rounds", stacklevel=2)
        return bool(group.passes)

    def _run_one(self, each: Pass) -> bool:
        rw, name = self._rewriter, each.name or type(each).__name__
        if self._before:
            self._before(each, rw.model)
        rw.changes, start = 0, time.perf_counter()
        rw._on_decline = functools.partial(self._on_decline, each) if self._on_decline else None
        each.run(rw)
        row = self._statistics.setdefault(name, PassStatistics(name))
        if rw.changes:
            before, self._nodes = self._nodes, count_nodes(rw.model.graph)
            row.nodes_removed += before - self._nodes
        row.runs, row.changes = row.runs + 1, row.changes + rw.changes
        row.seconds += time.perf_counter() - start
        if rw.changes and self._after:
            self._after(each, rw.model)
        return bool(rw.changes)


def count_nodes(graph: Graph) -> int:
    """Nodes other than Constant, those of subgraphs included."""
    return sum(not node.is_op("Constant") for node in graph.walk())


def _drop_stale_declarations(graph: Graph) -> None:
    """Declared shapes inside a graph are often wrong. They stay only where nothing else tells the type."""
    for node in graph.walk():
        if not node.domain:
            for tensor in node.outputs:
                if tensor.declared and not tensor.is_output:
                    tensor.declared = None
