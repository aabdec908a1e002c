"""`quantize` and `calibrate`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from concurrent.futures import Executor

from onnx_opt.passes.quantize.settings import Settings
from onnx_opt.quantization.calibration import Calibration
from onnx_opt.quantization.collection import collect
from onnx_opt.quantization.data.feeds import FeedSource, checked_feeds
from onnx_opt.quantization.data.images import ImageFolder
from onnx_opt.quantization.data.record import FeedRecord
from onnx_opt.quantization.data.text import TextFile
from onnx_opt.quantization.job import Job
from onnx_opt.quantization.preparation import prepare
from onnx_opt.quantization.results import QuantizedModel
from onnx_opt.quantization.search import Budget
from onnx_opt.rewriter import Model
from onnx_opt.rewriter.io.files import ModelSource, load

__all__ = ["Calibration", "ImageFolder", "QuantizedModel", "TextFile", "calibrate", "quantize"]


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
    metric: Callable[[Model], float] | None = None,
    max_loss: float | None = None,
    strip_metadata: bool = False,
    device: str = "cpu",
    executor: Executor | None = None,
    progress: Callable[[str], None] | None = None,
) -> QuantizedModel:
    """Return an optimized and quantized copy of the model. Its `report` says how well that went.

    scheme: "int8" or "fp8", which need calibration; "int4", which gains from it; or "int8-dynamic".
    calibration: what `calibrate` takes as feeds, or what it returned.
    target: lay the graph out for "portable" (ONNX Runtime), "cuda" (a Session) or "tensorrt".
    ranges: choose activation ranges by "error", "minmax", "percentile" or "entropy".
    include, exclude: node names, wildcards or operator types, to quantize only those or all but those.
    min_sqnr: keep as few layers float as it takes for every output to reach this many dB.
    metric: scores a model on your task, the higher the better. The report has its value before and after.
    max_loss: keep as few layers float as it takes for `metric` to fall by no more than this. Without a metric, it is
        the share of top-1 answers or detections that may change.
    strip_metadata: drop the stack traces and module paths that the exporter left on nodes and tensors.
    device, executor, progress: as in `calibrate`.

    Raises OnnxOptError if nothing can be quantized, or if the result is ruined.
    """
    settings = Settings.named(scheme=scheme, target=target, ranges=ranges)
    budget = Budget(min_sqnr=min_sqnr, metric=metric, max_loss=max_loss)
    include, exclude = ([each] if isinstance(each, str) else list(each) for each in (include, exclude))
    job = Job(load(model), settings, include=include, exclude=exclude, device=device, progress=progress or _ignore)
    job.calibrate(calibration, executor)
    return job.finish(budget, strip_metadata=strip_metadata)


def calibrate(
    model: ModelSource,
    feeds: FeedSource,
    *,
    device: str = "cpu",
    executor: Executor | None = None,
    progress: Callable[[str], None] | None = None,
) -> Calibration:
    """Gather the statistics that `quantize` needs, to merge, save or use more than once.

    feeds: a folder of feeds or an iterable of them, read one at a time; an `ImageFolder` or a `TextFile`, or just its
        path; or token ids.
    device: where the model runs: "cpu", "cuda" or "cuda:N".
    executor: runs the feeds on its workers, with the same result.
    progress: is called with a description of each step.
    """
    prepared, record = prepare(load(model)), FeedRecord()
    used = record.passing(checked_feeds(feeds, prepared.model))
    statistics = collect(prepared.model, used, device, executor, progress or _ignore)
    return Calibration(prepared.fingerprint, statistics, record)


def _ignore(step: str) -> None:
    pass
