"""Joins routines that differ only in their arguments and need nothing of each other, as a detector's classes do."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from onnx_opt.runtime.cuda.codegen.routines import batch_kernel, most_copies
from onnx_opt.runtime.cuda.ir.expressions import Buffer
from onnx_opt.runtime.cuda.ir.sizes import fixed
from onnx_opt.runtime.cuda.ir.target import Target
from onnx_opt.runtime.cuda.lowering.builder import Task
from onnx_opt.runtime.cuda.schedule.choices import only


def batched(target: Target, tasks: Sequence[Task]) -> list[Task]:
    """The tasks keep their order, except that a batch moves ahead whatever it reads."""
    sources = _sources(tasks)
    members = _members(target, tasks, sources)
    ordered = []
    done: set[int] = set()
    pending = list(reversed(range(len(tasks))))
    while pending:
        number = pending.pop()
        if number in done:
            continue
        batch = members.get(number, [number])
        if missing := {source for member in batch for source in sources[member]} - done:
            pending += [number, *sorted(missing, reverse=True)]
        else:
            done.update(batch)
            ordered.append(_joined([tasks[member] for member in batch]))
    return ordered


def _sources(tasks: Sequence[Task]) -> list[set[int]]:
    """For each task, the earlier ones that write what it reads."""
    writers: dict[Buffer, list[int]] = defaultdict(list)
    found = []
    for number, task in enumerate(tasks):
        found.append({writer for buffer in task.choice.reads for writer in writers[buffer]})
        for buffer in task.choice.writes:
            writers[buffer].append(number)
    return found


def _members(target: Target, tasks: Sequence[Task], sources: Sequence[set[int]]) -> dict[int, list[int]]:
    """Each routine's batch. Tasks that follow equally long chains of others cannot depend on one another."""
    depths: list[int] = []
    filling: dict[tuple[int, str], list[int]] = {}
    members = {}
    for number, task in enumerate(tasks):
        depths.append(max((depths[source] + 1 for source in sources[number]), default=0))
        if task.routine and fixed(task.routine.blocks) <= 2 * target.multiprocessors:
            key = depths[number], task.routine.source
            if key not in filling or len(filling[key]) == most_copies(task.routine):
                filling[key] = []
            filling[key].append(number)
            members[number] = filling[key]
    return members


def _joined(tasks: Sequence[Task]) -> Task:
    if len(tasks) == 1:
        return tasks[0]
    kernel = batch_kernel([task.routine for task in tasks if task.routine])
    return Task(only(kernel, reads=set(kernel.reads)), tuple(dict.fromkeys(n for task in tasks for n in task.nodes)))
