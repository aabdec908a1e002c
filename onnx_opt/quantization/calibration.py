"""`Calibration`, and the file that it is saved in."""

from __future__ import annotations

import json
import os
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from onnx_opt.feeds.files import write_arrays
from onnx_opt.passes.quantize.calibration.statistics import Histogram, Moments, Statistics
from onnx_opt.quantization.feeds import MOST_HELD_OUT, NamedFeed
from onnx_opt.rewriter.errors import InputError
from onnx_opt.rewriter.ir.dtypes import Array

_FORMAT, _VERSION = "onnx-opt calibration", 1
_MOMENT_ARRAYS = ("mean", "squares", "lows", "highs")


class Calibration:
    """What `calibrate` learned of one model. It serves every scheme and target."""

    def __init__(self, fingerprint: str, statistics: Statistics, feeds: int, checks: list[NamedFeed], fresh: bool):
        statistics.settle()
        self._fingerprint, self._statistics, self._checks = fingerprint, statistics, checks
        self._checks_are_fresh = fresh
        self.feeds = feeds
        """How many feeds the statistics cover."""

    def merge(self, other: Calibration) -> Calibration:
        """The calibration of both sets of feeds. Neither argument changes."""
        if other._fingerprint != self._fingerprint:
            raise InputError("these calibrations are of different models; merge only those of one model")
        statistics = Statistics()
        statistics.add(self._statistics)
        statistics.add(other._statistics)
        fresh = self._checks_are_fresh or other._checks_are_fresh
        checks = [feed for each in (self, other) if each._checks_are_fresh == fresh for feed in each._checks]
        return Calibration(self._fingerprint, statistics, self.feeds + other.feeds, checks[:MOST_HELD_OUT], fresh)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the statistics, and the few feeds that were kept out of them, as a NumPy archive."""
        arrays: dict[str, Array] = {}
        for key, histogram in self._statistics.histograms.items():
            arrays |= {f"histogram/{key}/bins": histogram.bins, f"histogram/{key}/counts": histogram.counts}
        for key, moments in self._statistics.moments.items():
            arrays |= {f"moments/{key}/{name}": getattr(moments, name) for name in _MOMENT_ARRAYS}
            if moments.scatter is not None:
                arrays[f"moments/{key}/scatter"] = moments.scatter
        checks = [feed for feed in self._checks if all(isinstance(v, np.ndarray) for v in feed.arrays.values())]
        for index, feed in enumerate(checks):
            arrays |= {f"feed/{index}/{position}": value for position, value in enumerate(feed.arrays.values())}
        header = {
            "format": _FORMAT,
            "version": _VERSION,
            "fingerprint": self._fingerprint,
            "feeds": self.feeds,
            "held_out": self._checks_are_fresh,
            "checks": [list(feed.arrays) for feed in checks],
            "histograms": {key: [each.low, each.high] for key, each in self._statistics.histograms.items()},
            "moments": {key: each.count for key, each in self._statistics.moments.items()},
        }
        write_arrays(Path(path), {"header": np.frombuffer(json.dumps(header).encode(), np.uint8), **arrays})

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Calibration:
        """Read what `save` wrote. Nothing is unpickled."""
        label = repr(os.fspath(path))
        try:
            with Path(path).open("rb") as file:
                return _decode(np.load(file, allow_pickle=False), label)
        except OSError as error:
            raise InputError(f"cannot read {label}: {error.strerror or error}; check the path") from error
        except (ValueError, LookupError, TypeError, EOFError, zipfile.BadZipFile) as error:
            raise InputError(f"{label} is damaged or is not a saved calibration; calibrate again") from error

    def __repr__(self) -> str:
        return f"Calibration({self.feeds} feeds, {len(self._statistics.histograms)} tensors)"


def _decode(arrays: Mapping[str, Array], label: str) -> Calibration:
    header = json.loads(arrays["header"].tobytes())
    if header["format"] != _FORMAT:
        raise ValueError("another format")
    if header["version"] != _VERSION:
        raise InputError(f"{label} has version {header['version']}, not {_VERSION}; calibrate again, or upgrade")
    statistics = Statistics()
    for key, (low, high) in header["histograms"].items():
        bins, counts = arrays[f"histogram/{key}/bins"], arrays[f"histogram/{key}/counts"]
        statistics.histograms[key] = Histogram(low, high, bins, counts)
    for key, count in header["moments"].items():
        mean, squares, lows, highs = (arrays[f"moments/{key}/{name}"] for name in _MOMENT_ARRAYS)
        statistics.moments[key] = Moments(count, mean, squares, lows, highs, arrays.get(f"moments/{key}/scatter"))

    def feed(index: int, names: Iterable[str]) -> NamedFeed:
        values = {name: arrays[f"feed/{index}/{position}"] for position, name in enumerate(names)}
        return NamedFeed(index, f"feed {index} of {label}", values)

    checks = [feed(index, names) for index, names in enumerate(header["checks"])]
    return Calibration(header["fingerprint"], statistics, header["feeds"], checks, header["held_out"])
