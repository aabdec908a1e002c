"""Runs calibration feeds, here or on an executor's workers, with the same result."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future

from onnx_opt.passes.quantize.calibration.probes import Probes, Recorder, fingerprint
from onnx_opt.passes.quantize.calibration.statistics import Statistics
from onnx_opt.passes.quantize.layers import find_layers
from onnx_opt.quantization.calibration import Calibration
from onnx_opt.quantization.feeds import FeedSource, NamedFeed, checked_feeds, hold_out
from onnx_opt.quantization.runner import Runner
from onnx_opt.rewriter import Model
from onnx_opt.rewriter.errors import InputError

# The model travels with each task, and waiting results take memory.
_FEEDS_PER_TASK, _TASKS_IN_FLIGHT = 4, 8


def collect(
    model: Model, source: FeedSource, device: str, executor: Executor | None, progress: Callable[[str], None]
) -> Calibration:
    """`model` is optimized. Feeds' statistics are merged in order, so the number of workers changes nothing."""
    held_out: list[NamedFeed] = []
    feeds = hold_out(checked_feeds(source, model), held_out)
    first = next(feeds)
    feeds = itertools.chain([first], feeds)
    total, count = Statistics(), 0
    for statistics in _on_workers(model, device, feeds, executor) if executor else _measure(model, device, feeds):
        total.add(statistics)
        count += 1
        progress(f"calibrating: {count} feeds")
    return Calibration(fingerprint(find_layers(model.graph)), total, count, held_out or [first], bool(held_out))


def _measure(model: Model, device: str, feeds: Iterable[NamedFeed]) -> Iterator[Statistics]:
    probes = Probes(find_layers(model.graph))
    run = Runner(model, device, probes.histogram_keys)
    for feed in feeds:
        recorder = Recorder(probes, feed.arrays, feed.position)
        try:
            run(feed.arrays, recorder)
        except InputError as error:
            raise InputError(f"{feed.label}: {error}") from error
        yield recorder.statistics


def _task(model: Model, device: str, feeds: list[NamedFeed]) -> list[Statistics]:
    return list(_measure(model, device, feeds))


def _on_workers(model: Model, device: str, feeds: Iterator[NamedFeed], executor: Executor) -> Iterator[Statistics]:
    pending: deque[Future[list[Statistics]]] = deque()
    try:
        while batch := list(itertools.islice(feeds, _FEEDS_PER_TASK)):
            pending.append(executor.submit(_task, model, device, batch))
            if len(pending) == _TASKS_IN_FLIGHT:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()
