"""Captures launches as a CUDA graph."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

import cupy

from onnx_opt.rewriter.errors import OnnxOptError
from onnx_opt.runtime.cuda.driver.collector import collector_paused
from onnx_opt.runtime.cuda.driver.device import Action
from onnx_opt.runtime.cuda.ir.program import Turn

_CAPTURE_SPOILED = 901
_ATTEMPTS = 8
_capturing = threading.Lock()


def record(streams: Sequence[Any], actions: Sequence[Action], turns: Sequence[Turn]) -> Any:
    """The graph, on the device already so that its first launch is as quick as any."""
    for _ in range(_ATTEMPTS):
        if graph := _attempt(streams, actions, turns):
            graph.upload()
            return graph
    raise OnnxOptError("other threads keep synchronizing the GPU, so no graph can be captured; warm up without them")


def _attempt(streams: Sequence[Any], actions: Sequence[Action], turns: Sequence[Turn]) -> Any:
    """None if the capture was spoiled by a wait for the whole device. Finalizers do that, and so may another thread."""
    with _capturing, collector_paused(), streams[0] as stream:
        stream.begin_capture()
        failure = None
        try:
            _queue(streams, actions, turns)
        except Exception as error:  # the capture must be ended whatever happens
            failure = error
        try:
            graph = stream.end_capture()
        except cupy.cuda.runtime.CUDARuntimeError as error:
            if error.status == _CAPTURE_SPOILED and not _is_refusal(failure):
                return None
            raise failure or error from None
        if failure:
            raise failure
        return graph


def _is_refusal(failure: Exception | None) -> bool:
    """A launch that the driver refuses spoils the capture too, but is not cured by trying again."""
    return isinstance(failure, OnnxOptError) and "STREAM_CAPTURE" not in str(failure)


def _queue(streams: Sequence[Any], actions: Sequence[Action], turns: Sequence[Turn]) -> None:
    main = streams[0]
    others = [streams[number] for number in {turn.stream for turn in turns} - {0}]
    awaited = {number for turn in turns for number in turn.waits}
    finished: dict[int, Any] = {}
    for stream in others:
        stream.wait_event(_mark(main))
    for number, (action, turn) in enumerate(zip(actions, turns, strict=True)):
        with streams[turn.stream] as stream:
            for earlier in turn.waits:
                stream.wait_event(finished[earlier])
            action()
            if number in awaited:
                finished[number] = _mark(stream)
    for stream in others:
        main.wait_event(_mark(stream))


def _mark(stream: Any) -> Any:
    return stream.record(cupy.cuda.Event(disable_timing=True))
