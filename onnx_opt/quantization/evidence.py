"""What the calibration data, in whichever form it came, gives one run of the quantizer."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass, field

from onnx_opt.passes.quantize.calibration.statistics import Statistics
from onnx_opt.passes.quantize.schemes import Scheme
from onnx_opt.quantization.calibration import Calibration
from onnx_opt.quantization.collection import collect
from onnx_opt.quantization.data.feeds import FeedSource, NamedFeed, checked_feeds
from onnx_opt.quantization.data.record import MOST_HELD_OUT, FeedRecord
from onnx_opt.quantization.preparation import Prepared
from onnx_opt.rewriter.errors import InputError

# Rounding in order holds some tensors for all feeds at once.
_MOST_SWEPT_FEEDS = 256
_MEANT_TO_BE_CONSTANT = ("mask", "position", "token_type", "segment", "use_cache", "length")


@dataclass
class Evidence:
    statistics: Statistics | None = None
    """None if they were not gathered."""
    count: int = 0
    """Of the feeds that are calibrated on."""
    feeds: list[NamedFeed] = field(default_factory=list)
    """All of those, if they are at hand and the scheme wants them."""
    samples: list[NamedFeed] = field(default_factory=list)
    """Some of them, as many as a calibration keeps."""
    checks: list[NamedFeed] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def gather(
    source: FeedSource | Calibration | None,
    prepared: Prepared,
    scheme: Scheme,
    device: str,
    executor: Executor | None,
    progress: Callable[[str], None],
) -> Evidence:
    if source is None:
        if scheme.needs_data:
            raise InputError(
                f"the scheme {scheme.name} needs calibration data; pass a few dozen typical feeds, "
                "or choose int8-dynamic or int4"
            )
        return Evidence()
    if isinstance(source, Calibration):
        return _from_calibration(source, prepared, scheme)
    feeds, record = checked_feeds(source, prepared.model), FeedRecord()
    if not scheme.learns_from_data:
        checks = list(itertools.islice(feeds, MOST_HELD_OUT))
        return Evidence(checks=checks)
    if not scheme.rounds_in_order:
        statistics = collect(prepared.model, record.passing(feeds), device, executor, progress)
        return Evidence(statistics, record.count, [], record.samples, record.checks, _remarks(record))
    swept = list(itertools.islice(record.passing(feeds), _MOST_SWEPT_FEEDS))
    notes = _remarks(record)
    if next(feeds, None):
        notes.append(f"only the first {len(swept)} feeds were calibrated on; to use more, save their statistics first")
    return Evidence(None, record.count, swept, record.samples, record.checks, notes)


def _from_calibration(calibration: Calibration, prepared: Prepared, scheme: Scheme) -> Evidence:
    if not calibration._fingerprint.matches(prepared.fingerprint):
        raise InputError("the calibration is of another model or another version of onnx-opt; calibrate again")

    def restored(feeds: list[NamedFeed]) -> list[NamedFeed]:
        """A file holds strings and narrow floats in other types, which checking converts back."""
        return [feed._replace(arrays=next(checked_feeds(feed.arrays, prepared.model)).arrays) for feed in feeds]

    record = calibration._record
    samples, checks = restored(record.samples), restored(record.checks)
    feeds = samples if scheme.rounds_in_order and record.is_complete and record.count <= _MOST_SWEPT_FEEDS else []
    return Evidence(calibration._statistics, record.count, feeds, samples, checks, _remarks(record))


def _remarks(record: FeedRecord) -> list[str]:
    notes = []
    if record.checks and not record.held_out:
        notes.append("the only feed was used for both calibration and the check, which flatters the SQNR")
    for name, digest in record.unvaried.items():
        is_one_number = digest.startswith("always")
        if (record.count > 1 or is_one_number) and not any(word in name.lower() for word in _MEANT_TO_BE_CONSTANT):
            found = digest if is_one_number else "the same in every feed"
            notes.append(f"the input {name!r} was {found} during calibration; if it varies in use, add such feeds")
    if len(notes) > MOST_HELD_OUT:
        notes[MOST_HELD_OUT:] = [f"{len(notes) - MOST_HELD_OUT} more inputs never varied during calibration"]
    return notes
