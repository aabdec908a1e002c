"""`quantize` and `calibrate`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from concurrent.futures import Executor

from onnx_opt.optimization.optimizer import optimize
from onnx_opt.passes.quantize.settings import Settings
from onnx_opt.quantization.calibration import Calibration
from onnx_opt.quantization.collection import collect
from onnx_opt.quantization.feeds import FeedSource
from onnx_opt.quantization.job import Job
from onnx_opt.quantization.results import QuantizedModel
from onnx_opt.rewriter.errors import InputError
from onnx_opt.rewriter.io.files import ModelSource, load

__all__ = ["Calibration", "QuantizedModel", "calibrate", "quantize"]


def quantize(
    model: ModelSource,
    *,
    scheme: str = "int8",
    calibration: FeedSource | Calibration | None = None,
    target: str = "portable",
    ranges: str = "error",
    include: Iterable[str] = (),
    exclude: Iterable[str] = (),
    min_sqnr: float | None = None,
    device: str = "cpu",
    executor: Executor | None = None,
    progress: Callable[[str], None] | None = None,
) -> QuantizedModel:
    """Return an optimized and quantized copy of the model. Its `report` says how well that went.

    scheme: "int8" or "fp8", which need calibration; "int4", which gains from it; or "int8-dynamic".
    calibration: a folder of feeds, an iterable of them, or what `calibrate` returned.
    target: lay the graph out for "portable" (ONNX Runtime), "cuda" (a Session) or "tensorrt".
    ranges: choose activation ranges by "error", "minmax", "percentile" or "entropy".
    include, exclude: node names, wildcards or operator types, to quantize only those or all but those.
    min_sqnr: keep as few layers float as it takes for every output to reach this many dB.
    device, executor, progress: as in `calibrate`.

    Raises OnnxOptError if nothing can be quantized, or if the result is ruined.
    """
    settings = Settings.named(scheme=scheme, target=target, ranges=ranges)
    if min_sqnr is not None and not math.isfinite(min_sqnr):
        raise InputError(f"the least SQNR is {min_sqnr}; give a number of decibels, such as 25")
    include, exclude = ([each] if isinstance(each, str) else list(each) for each in (include, exclude))
    job = Job(load(model), settings, include=include, exclude=exclude, device=device, progress=progress or _ignore)
    job.calibrate(calibration, executor)
    return job.finish(min_sqnr)


def calibrate(
    model: ModelSource,
    feeds: FeedSource,
    *,
    device: str = "cpu",
    executor: Executor | None = None,
    progress: Callable[[str], None] | None = None,
) -> Calibration:
    """Gather the statistics that `quantize` needs, to merge, save or use more than once.

    feeds: a folder of feeds or an iterable of them, read one at a time.
    device: where the model runs: "cpu", "cuda" or "cuda:N".
    executor: runs the feeds on its workers, with the same result.
    progress: is called with a description of each step.
    """
    return collect(optimize(model), feeds, device, executor, progress or _ignore)


def _ignore(step: str) -> None:
    pass
