"""Runs calibration feeds, here or on an executor's workers, with the same result."""

from __future__ import annotations

import functools
import itertools
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Executor, Future

from onnx_opt.passes.quantize.calibration.probes import Probes, Recorder
from onnx_opt.passes.quantize.calibration.statistics import Statistics
from onnx_opt.passes.quantize.layers import find_layers
from onnx_opt.passes.quantize.steps import find_steps
from onnx_opt.quantization.data.feeds import NamedFeed
from onnx_opt.quantization.runner import Runner, workspace_on
from onnx_opt.rewriter import Model
from onnx_opt.rewriter.errors import InputError

# The model travels with each task, and waiting results take memory.
_FEEDS_PER_TASK = 4
_TASKS_IN_FLIGHT = 8


def collect(
    model: Model,
    feeds: Iterator[NamedFeed],
    device: str,
    executor: Executor | None,
    progress: Callable[[str], None],
    only: Collection[int] | None = None,
) -> Statistics:
    """`model` is prepared. Feeds' statistics are merged in order, so the number of workers changes nothing.

    only: the indices of the layers whose inputs to watch, instead of every tensor.
    """
    total = Statistics()
    measured = _on_workers(model, device, feeds, only, executor) if executor else _measure(model, device, feeds, only)
    # With an executor, only the workers need have the device.
    with workspace_on("cpu" if executor else device) as workspace:
        for count, statistics in enumerate(measured, 1):
            total.add(statistics, workspace)
            progress(f"calibrating: {count} feeds")
        total.settle(workspace)
    return total


def _measure(
    model: Model, device: str, feeds: Iterable[NamedFeed], only: Collection[int] | None
) -> Iterator[Statistics]:
    layers = find_layers(model.graph)
    probes = Probes(layers, find_steps(model.graph, layers))
    if only is not None:
        probes.restrict([layers[index] for index in only])
    run = Runner(model, device, probes.keys)
    whole = functools.cache(lambda: Runner(model, device))
    for feed in feeds:
        recorder = Recorder(probes, feed.arrays, feed.position)
        try:
            run(feed.arrays, recorder)
            yield recorder.finish(whole()(feed.arrays) if recorder.has_met_nan else ())
        except InputError as error:
            raise InputError(f"{feed.label}: {error}") from error


def _task(model: Model, device: str, feeds: list[NamedFeed], only: Collection[int] | None) -> list[Statistics]:
    return list(_measure(model, device, feeds, only))


def _on_workers(
    model: Model, device: str, feeds: Iterator[NamedFeed], only: Collection[int] | None, executor: Executor
) -> Iterator[Statistics]:
    pending: deque[Future[list[Statistics]]] = deque()
    try:
        while batch := list(itertools.islice(feeds, _FEEDS_PER_TASK)):
            pending.append(executor.submit(_task, model, device, batch, only))
            if len(pending) == _TASKS_IN_FLIGHT:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()
