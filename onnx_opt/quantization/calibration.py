"""`Calibration`, and the file that it is saved in."""

from __future__ import annotations

import json
import os
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from onnx_opt.feeds.files import write_arrays
from onnx_opt.passes.quantize.calibration.channels import Channels
from onnx_opt.passes.quantize.calibration.fingerprints import Fingerprint
from onnx_opt.passes.quantize.calibration.histograms import Histogram
from onnx_opt.passes.quantize.calibration.statistics import Moments, Statistics
from onnx_opt.passes.quantize.workspace import file_backed
from onnx_opt.quantization.data.feeds import NamedFeed
from onnx_opt.quantization.data.record import FeedRecord
from onnx_opt.rewriter.errors import InputError
from onnx_opt.rewriter.ir.dtypes import Array

_FORMAT = "onnx-opt calibration"
_VERSION = 2
_MOMENT_ARRAYS = ("mean", "squares", "lows", "highs")
_OPTIONAL_MOMENT_ARRAYS = ("scatter", "first_rows")
# What NumPy, zipfile and json raise for a damaged file.
_DAMAGED = (ValueError, LookupError, TypeError, EOFError, OSError, RuntimeError, SyntaxError, TokenError)


class Calibration:
    """What `calibrate` learned of one model. It serves every scheme and target."""

    def __init__(self, fingerprint: Fingerprint, statistics: Statistics, record: FeedRecord) -> None:
        statistics.settle()
        self._fingerprint = fingerprint
        self._statistics = statistics
        self._record = record
        self.feeds = record.count
        """How many feeds the statistics cover."""

    def merge(self, other: Calibration) -> Calibration:
        """The calibration of both sets of feeds. Neither argument changes."""
        if not self._fingerprint.matches(other._fingerprint):
            raise InputError("these calibrations are of different models; merge only those of one model")
        statistics = Statistics()
        statistics.add(self._statistics)
        statistics.add(other._statistics)
        fingerprint = self._fingerprint if self._fingerprint.graphs else other._fingerprint
        return Calibration(fingerprint, statistics, self._record.merged(other._record))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the statistics, and some of the feeds themselves, as a NumPy archive."""
        arrays: dict[str, Array] = {}
        statistics, record = self._statistics, self._record
        for key, histogram in statistics.histograms.items():
            arrays |= {f"histogram/{key}/bins": histogram.bins, f"histogram/{key}/counts": histogram.counts}
        for key, channels in statistics.channels.items():
            arrays |= {f"channels/{key}/{name}": value for name, value in vars(channels).items()}
        for key, moments in statistics.moments.items():
            named = {name: getattr(moments, name) for name in (*_MOMENT_ARRAYS, *_OPTIONAL_MOMENT_ARRAYS)}
            arrays |= {f"moments/{key}/{name}": value for name, value in named.items() if value is not None}
        header = {
            "format": _FORMAT,
            "version": _VERSION,
            "fingerprint": self._fingerprint.layers,
            "graphs": self._fingerprint.graphs,
            "feeds": self.feeds,
            "held_out": bool(record.held_out),
            "checks": _put_feeds(arrays, "feed", record.checks),
            "samples": _put_feeds(arrays, "sample", record.samples),
            "unvaried": record.unvaried,
            "histograms": {key: [each.low, each.high] for key, each in statistics.histograms.items()},
            "channels": list(statistics.channels),
            "moments": {key: each.count for key, each in statistics.moments.items()},
        }
        write_arrays(Path(path), {"header": np.frombuffer(json.dumps(header).encode(), np.uint8), **arrays})

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Calibration:
        """Read what `save` wrote, in this or an earlier release. Nothing is unpickled."""
        label = repr(os.fspath(path))
        try:
            file = Path(path).open("rb")  # noqa: SIM115
        except OSError as error:
            raise InputError(f"cannot read {label}: {error.strerror or error}; check the path") from error
        try:
            with file:
                return _decode(np.load(file, allow_pickle=False), label)
        except InputError:
            raise
        except (*_DAMAGED, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(f"{label} is damaged or is not a saved calibration; calibrate again") from error

    def __repr__(self) -> str:
        tensors = len(self._statistics.histograms) + len(self._statistics.channels)
        return f"Calibration({self.feeds} feeds, {tensors} tensors)"


def _put_feeds(arrays: dict[str, Array], prefix: str, feeds: Sequence[NamedFeed]) -> list[list[str]]:
    """Returns each feed's names. Those with sequences or maps are left out."""
    plain = [feed for feed in feeds if all(isinstance(value, np.ndarray) for value in feed.arrays.values())]
    for index, feed in enumerate(plain):
        arrays |= {f"{prefix}/{index}/{position}": value for position, value in enumerate(feed.arrays.values())}
    return [list(feed.arrays) for feed in plain]


def _decode(arrays: Mapping[str, Array], label: str) -> Calibration:
    header = json.loads(arrays["header"].tobytes())
    if header["format"] != _FORMAT:
        raise ValueError("another format")
    if header["version"] not in range(1, _VERSION + 1):
        raise InputError(f"{label} has version {header['version']}, not {_VERSION}; calibrate again, or upgrade")

    def feeds(prefix: str, listed: Sequence[Sequence[str]]) -> list[NamedFeed]:
        values = [
            {name: arrays[f"{prefix}/{i}/{at}"] for at, name in enumerate(names)} for i, names in enumerate(listed)
        ]
        return [NamedFeed(index, f"{prefix} {index} of {label}", each) for index, each in enumerate(values)]

    checks, samples = feeds("feed", header["checks"]), feeds("sample", header.get("samples", ()))
    record = FeedRecord(
        count=header["feeds"],
        held_out=checks if header["held_out"] else [],
        samples=samples or ([] if header["held_out"] else checks),
        unvaried=header.get("unvaried", {}),
    )
    fingerprint = Fingerprint(header["fingerprint"], tuple(header.get("graphs", ())))
    return Calibration(fingerprint, _decode_statistics(arrays, header), record)


def _decode_statistics(arrays: Mapping[str, Array], header: Mapping[str, Any]) -> Statistics:
    statistics = Statistics()
    for key, (low, high) in header["histograms"].items():
        bins, counts = arrays[f"histogram/{key}/bins"], arrays[f"histogram/{key}/counts"]
        statistics.histograms[key] = Histogram(low, high, bins, counts)
    for key in header.get("channels", ()):
        statistics.channels[key] = Channels(*(arrays[f"channels/{key}/{name}"] for name in ("peaks", "counts")))
    for key, count in header["moments"].items():
        mean, squares, lows, highs = (arrays[f"moments/{key}/{name}"] for name in _MOMENT_ARRAYS)
        scatter, first_rows = (arrays.get(f"moments/{key}/{name}") for name in _OPTIONAL_MOMENT_ARRAYS)
        scatter = None if scatter is None else file_backed(scatter)
        statistics.moments[key] = Moments(count, mean, squares, lows, highs, scatter, first_rows)
    return statistics
