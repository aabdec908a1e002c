"""Inputs that stay on the device between runs, and outputs that become their next values."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from onnx_opt.rewriter import Tensor
from onnx_opt.runtime.cuda.ir import movement
from onnx_opt.runtime.cuda.ir.expressions import Expr, Load
from onnx_opt.runtime.cuda.lowering import operations
from onnx_opt.runtime.cuda.lowering.builder import Builder, Task
from onnx_opt.runtime.cuda.lowering.fusion import SHAPE_READERS
from onnx_opt.runtime.cuda.schedule import bundles
from onnx_opt.runtime.cuda.schedule.choices import Choice

_MOST_TAKEN_OVER = 2


@dataclass(frozen=True)
class State:
    resident: frozenset[Tensor] = frozenset()
    """The inputs that programs read where they lie."""
    updates: Mapping[Tensor, Tensor] = field(default_factory=dict)
    """For each output, the input whose array it is written to."""

    def is_updated_in_place(self, tensor: Tensor) -> bool:
        """Whether the one node that reads this input's values makes its next ones, so that nothing needs the old."""
        readers = [node for node in tensor.outputs if not node.is_op(*SHAPE_READERS)]
        if len(readers) != 1 or tensor.is_output or list(readers[0].inputs).count(tensor) != 1:
            return False
        return self.updates.get(readers[0].outputs[0]) is tensor


def write_back(builder: Builder, pairs: list[tuple[Expr, Load]]) -> None:
    """Write each expression to its array, once all have been computed from the old values."""
    computed = []
    for expr, target in pairs:
        expr = movement.resolved(operations.conformed(builder, expr, target.shape, "the next value of a state"))
        if not isinstance(expr, Load) or expr.pending:
            computed.append((builder.copy(expr, target.buffer.dtype), target))
        elif (expr.buffer, expr.strides, expr.offset) != (target.buffer, target.strides, 0):
            computed.append((builder.copy(expr) if expr.buffer.is_state else expr, target))
    for expr, target in computed:
        builder.write(expr, target)


def bundled(builder: Builder, tasks: list[Task]) -> list[Task]:
    """The same work in fewer launches."""
    joined: list[Task] = []
    for task in _with_writes_taken_over(tasks):
        if joined and bundles.can_join(joined[-1].choice, task.choice):
            earlier = joined.pop()
            task = _together(
                bundles.choice(builder.options, (*earlier.choice.bundle, *task.choice.bundle)), earlier, task
            )
        joined.append(task)
    return joined


def _with_writes_taken_over(tasks: list[Task]) -> list[Task]:
    kept: list[Task] = []
    for task in tasks:
        for count in range(min(_MOST_TAKEN_OVER, len(kept)), -1, -1) if task.choice.taking_over else ():
            start = len(kept) - count
            if choice := _taking_over(task.choice, kept[start:], kept[:start]):
                task = _together(choice, *kept[start:], task)
                del kept[start:]
                break
        kept.append(task)
    return kept


def _taking_over(choice: Choice, taken: list[Task], earlier: list[Task]) -> Choice | None:
    if not choice.taking_over or not all(task.choice.bundle for task in taken):
        return None
    writes = [write for task in taken for write in task.choice.bundle]
    return choice.taking_over(writes, {buffer for task in earlier for buffer in task.choice.writes})


def _together(choice: Choice, *tasks: Task) -> Task:
    return Task(choice, tuple(dict.fromkeys(node for task in tasks for node in task.nodes)))
