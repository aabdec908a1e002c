"""What is kept of the feeds themselves, beside their statistics."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from onnx_opt.quantization.data.feeds import NamedFeed

MOST_HELD_OUT = 4
_FIRST_HELD_OUT = 3
_HELD_OUT_EVERY = 8
# Samples are the first 28 feeds if those fit the larger size, and as many more as fit the smaller, such as token ids.
_USUAL_SAMPLES = 28
_BYTES_FOR_USUAL_SAMPLES = 32 << 20
_BYTES_FOR_MORE_SAMPLES = 1 << 20


@dataclass
class FeedRecord:
    count: int = 0
    """Of the feeds that are calibrated on."""
    held_out: list[NamedFeed] = field(default_factory=list)
    samples: list[NamedFeed] = field(default_factory=list)
    """The first of those that are calibrated on."""
    unvaried: dict[str, str] = field(default_factory=dict)
    """A digest of each input that was the same in all of them."""

    @property
    def checks(self) -> list[NamedFeed]:
        return self.held_out or self.samples[:1]

    @property
    def is_complete(self) -> bool:
        return len(self.samples) == self.count

    def passing(self, feeds: Iterator[NamedFeed]) -> Iterator[NamedFeed]:
        """The feeds to calibrate on. Every eighth of the first 32, or the last of two or three, is held out."""
        first = list(itertools.islice(feeds, _FIRST_HELD_OUT + 1))
        if len(first) > 1:
            self.held_out.append(first.pop())
        for feed in itertools.chain(first, feeds):
            if feed.position % _HELD_OUT_EVERY == _FIRST_HELD_OUT and len(self.held_out) < MOST_HELD_OUT:
                self.held_out.append(feed)
            else:
                self._add(feed)
                yield feed

    def merged(self, other: FeedRecord) -> FeedRecord:
        unvaried = {name: digest for name, digest in self.unvaried.items() if other.unvaried.get(name) == digest}
        merged = FeedRecord(self.count + other.count, [*self.held_out, *other.held_out][:MOST_HELD_OUT], [], unvaried)
        for feed in filter(None, itertools.chain(*itertools.zip_longest(self.samples, other.samples))):
            if merged._has_room_for(feed):
                merged.samples.append(feed)
        return merged

    def _add(self, feed: NamedFeed) -> None:
        if self.is_complete and self._has_room_for(feed):
            self.samples.append(feed)
        digests = {name: _digest(feed.arrays.get(name)) for name in (self.unvaried if self.count else feed.arrays)}
        self.unvaried = {name: each for name, each in digests.items() if each and self.unvaried.get(name, each) == each}
        self.count += 1

    def _has_room_for(self, feed: NamedFeed) -> bool:
        size = sum(getattr(value, "nbytes", 0) for each in (*self.samples, feed) for value in each.arrays.values())
        limit = _BYTES_FOR_USUAL_SAMPLES if len(self.samples) < _USUAL_SAMPLES else _BYTES_FOR_MORE_SAMPLES
        return not self.samples or size <= limit


def _digest(value: object) -> str:
    """The same for arrays of one repeated number, whatever their shape. Empty for what is not a numeric array."""
    if not isinstance(value, np.ndarray) or not value.size or value.dtype.kind in "OUT":
        return ""
    if (value == value.flat[0]).all():
        return f"always {float(value.flat[0]):g}"
    return hashlib.sha256(value.tobytes()).hexdigest()
