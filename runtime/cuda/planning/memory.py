"""Gives every buffer that is neither a weight nor state a place in one arena, by its lifetime."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from onnx_opt.runtime import arena
from onnx_opt.runtime.cuda.ir.expressions import Buffer
from onnx_opt.runtime.cuda.ir.program import Layout
from onnx_opt.runtime.cuda.ir.sizes import Point


@dataclass(frozen=True)
class Lifetimes:
    """For each buffer, the first and the last time at which it is touched."""

    times: Mapping[Buffer, tuple[int, int]]

    @staticmethod
    def of(uses: Iterable[tuple[int, Iterable[Buffer]]], first: Iterable[Buffer], last: Iterable[Buffer]) -> Lifetimes:
        """`uses` are in the order of their times. `first` are live from the start, and `last` to the end."""
        times = dict.fromkeys(first, (0, 0))
        end = 0
        for end, buffers in uses:
            for buffer in buffers:
                if buffer.is_in_arena:
                    times[buffer] = times.get(buffer, (end, end))[0], end
        for buffer in last:
            times[buffer] = times.get(buffer, (0, 0))[0], end + 1
        return Lifetimes(times)

    def at(self, point: Point) -> list[arena.Lifetime]:
        elements = {size: point(size) for size in {buffer.size for buffer in self.times}}
        return [arena.Lifetime(buffer.bytes_of(elements[buffer.size]), *span) for buffer, span in self.times.items()]

    def layout(self, point: Point) -> Layout:
        """It holds for all sizes, and wastes least near these."""
        lifetimes = self.at(point)
        offsets, _ = arena.lay_out(lifetimes)
        spans = [(start, start + arena.aligned(each.size)) for start, each in zip(offsets, lifetimes, strict=True)]
        marks = {offset: number for number, offset in enumerate(sorted({0, *(end for span in spans for end in span)}))}
        return Layout(
            {buffer: (marks[start], marks[end]) for buffer, (start, end) in zip(self.times, spans, strict=True)}
        )
