"""Runs passes: in order or to a fixed point, with hooks and statistics."""

from __future__ import annotations

import functools
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from onnx_opt.rewriter.edits import Rewriter
from onnx_opt.rewriter.errors import InputError, OnnxOptError
from onnx_opt.rewriter.io.attributes import schema_of
from onnx_opt.rewriter.io.model import Model
from onnx_opt.rewriter.ir.graph import Graph
from onnx_opt.rewriter.ir.node import Node
from onnx_opt.rewriter.literals import lift_constant_nodes
from onnx_opt.rewriter.options import Options
from onnx_opt.rewriter.passes import Pass
from onnx_opt.rewriter.script_pass import ScriptPass

PassLike: TypeAlias = Pass | Callable[[Graph], Any]
Hook: TypeAlias = Callable[[Pass, Model], None]

_LIBRARIES = frozenset({"onnx_opt", "onnx", "onnx_graphsurgeon", "numpy", "google", *sys.stdlib_module_names})


class Repeat(Pass):
    """Passes that run in turn until none changes the model, or for `rounds` rounds."""

    def __init__(self, passes: Iterable[PassLike], *, rounds: int = 12) -> None:
        self.name = "repeat"
        self.passes = [as_pass(each) for each in passes]
        self.rounds = rounds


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
        self.passes = [as_pass(each) for each in passes]
        self._options = options
        self._before = before
        self._after = after
        self._on_decline = on_decline

    def run(self, model: Model) -> list[PassStatistics]:
        self._statistics: dict[str, PassStatistics] = {}
        self._rewriter = Rewriter(model, self._options)
        self._has_constant_nodes = True
        model.graph.cleanup(keep=self._rewriter.options.keep)
        self._nodes = count_nodes(model.graph)
        self._settled: set[Pass] = set()
        self._run_each(self.passes)
        self._lift_constants()
        model.graph.cleanup(keep=self._rewriter.options.keep)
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
            each = group.passes[step % len(group.passes)]
            quiet = 0 if each not in self._settled and self._run_each([each]) else quiet + 1
            if quiet == len(group.passes):
                return step >= quiet
        if group.passes:
            warnings.warn(f"passes still changed the model after {group.rounds} rounds", stacklevel=2)
        return bool(group.passes)

    def _run_one(self, each: Pass) -> bool:
        rw = self._rewriter
        name = each.name or type(each).__name__
        if isinstance(each, ScriptPass):
            self._has_constant_nodes = True
        else:
            self._lift_constants()
        if self._before:
            self._before(each, rw.model)
        rw.changes = 0
        start = time.perf_counter()
        rw._on_decline = functools.partial(self._on_decline, each) if self._on_decline else None
        try:
            each.run(rw)
        except (OnnxOptError, MemoryError):
            raise
        except Exception as error:
            raise _failure(name, error) from error
        row = self._statistics.setdefault(name, PassStatistics(name))
        # A pass that found nothing will find nothing until another changes the model.
        self._settled = set() if rw.changes else self._settled | {each}
        if rw.changes:
            before = self._nodes
            self._nodes = count_nodes(rw.model.graph)
            row.nodes_removed += before - self._nodes
        row.runs = row.runs + 1
        row.changes = row.changes + rw.changes
        row.seconds += time.perf_counter() - start
        if rw.changes and self._after:
            self._after(each, rw.model)
        return bool(rw.changes)

    def _lift_constants(self) -> None:
        """Not done ahead of a GraphSurgeon function, which may look for Constant nodes."""
        if self._has_constant_nodes:
            lift_constant_nodes(self._rewriter)
            self._has_constant_nodes = False


def as_pass(candidate: PassLike) -> Pass:
    if isinstance(candidate, type) and issubclass(candidate, Pass):
        candidate = candidate()
    if not isinstance(candidate, Pass) and not callable(candidate):
        raise InputError(f"{candidate!r} is not a pass; give a rule, a Pass or a function that takes the graph")
    return candidate if isinstance(candidate, Pass) else ScriptPass(candidate)


def count_nodes(graph: Graph) -> int:
    """Nodes other than Constant, those of subgraphs included."""
    return sum(not node.is_op("Constant") for node in graph.walk())


def _failure(name: str, error: Exception) -> OnnxOptError:
    """Points at the line of a user's own pass, if one is in the traceback."""
    places = [
        f" at {frame.f_code.co_filename}:{line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES
    ]
    remedy = "correct it" if places else "check that the model is valid, or skip that pass"
    return OnnxOptError(f"the pass {name!r} failed{''.join(places[-1:])} ({type(error).__name__}: {error}); {remedy}")


def _drop_stale_declarations(graph: Graph) -> None:
    """Declared shapes inside a graph are often wrong. They stay only where nothing else tells the type."""
    for node in graph.walk():
        if not node.domain and schema_of("", node.op, node.opset):
            for tensor in node.outputs:
                if tensor.declared and not tensor.is_output:
                    tensor.declared = None
