"""Reports as one HTML page that needs no network and runs no script."""

from __future__ import annotations

import html
from collections.abc import Iterable, Sequence
from importlib import resources
from pathlib import Path
from typing import NamedTuple

from onnx_opt.rewriter.io.atomic import replacing

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_TICKS = 5


class Span(NamedTuple):
    """One bar of a timeline. `detail` is shown when the pointer rests on it."""

    lane: str
    start: float
    duration: float
    detail: str


class Report:
    """A page, built section by section. Every value is escaped, so names from a model stay text."""

    def __init__(self, title: str) -> None:
        self._title = _text(title)
        self._sections: list[str] = []

    def facts(self, facts: Iterable[tuple[str, object]]) -> None:
        """Headline figures, side by side."""
        tiles = "".join(f"<div><dt>{_text(label)}</dt><dd>{_text(value)}</dd></div>" for label, value in facts)
        self._sections.append(f"<dl>{tiles}</dl>")

    def table(
        self, heading: str, header: Sequence[str], rows: Iterable[Sequence[object]], *, right: Iterable[int] = ()
    ) -> None:
        """Columns whose index is in `right` are aligned right."""
        classes = dict.fromkeys(right, ' class="number"')
        lines = [
            "".join(f"<{tag}{classes.get(index, '')}>{_text(cell)}</{tag}>" for index, cell in enumerate(row))
            for tag, row in (("th", header), *(("td", row) for row in rows))
        ]
        self._add(heading, f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>")

    def bars(
        self, heading: str, series: Sequence[str], rows: Iterable[tuple[str, Sequence[float]]], *, unit: str = ""
    ) -> None:
        """A bar chart of one or two series. Each row is a label and one value for each series."""
        rows = list(rows)
        longest = max((value for _, values in rows for value in values if value < float("inf")), default=0)
        colours = ("muted", "strong")[-len(series) :]
        legend = "".join(f'<i class="{c}"></i>{_text(name)}' for c, name in zip(colours, series, strict=True))
        lines = []
        for label, values in rows:
            bars = "".join(
                f'<div class="bar"><i class="{colour}" style="width:{0.85 * _percent(value, longest):.2f}%"></i>'
                f"{value:{',' if isinstance(value, int) else '.3g'}} {_text(unit)}</div>"
                for colour, value in zip(colours, values, strict=True)
            )
            lines.append(f"<span>{_text(label)}</span><div>{bars}</div>")
        self._add(heading, f'<p class="legend">{legend}</p><div class="chart">{"".join(lines)}</div>')

    def timeline(self, heading: str, spans: Sequence[Span], *, unit: str) -> None:
        """Spans along one time axis, in a row for each lane."""
        end = max((span.start + span.duration for span in spans), default=0)
        lanes: dict[str, list[str]] = {}
        for span in spans:
            place = f"left:{_percent(span.start, end):.3f}%;width:{_percent(span.duration, end):.3f}%"
            lanes.setdefault(span.lane, []).append(
                f'<i class="strong" style="{place}" title="{_text(span.detail)}"></i>'
            )
        rows = "".join(f'<span>{_text(k)}</span><div class="lane">{"".join(v)}</div>' for k, v in lanes.items())
        ticks = "".join(f"<span>{end * tick / (_TICKS - 1):.4g} {_text(unit)}</span>" for tick in range(_TICKS))
        self._add(heading, f'<div class="chart">{rows}<span></span><div class="axis">{ticks}</div></div>')

    def write(self, path: Path) -> None:
        style = resources.files("onnx_opt.reports").joinpath("page.css").read_text("utf-8")
        page = (
            '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
            f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
            '<meta name="viewport" content="width=device-width, initial-scale=1">'
            f"<title>{self._title}</title><style>{style}</style></head>\n"
            f"<body><h1>{self._title}</h1>\n{''.join(self._sections)}</body></html>\n"
        )
        with replacing(path) as file:
            file.write(page.encode(errors="backslashreplace"))

    def _add(self, heading: str, body: str) -> None:
        self._sections.append(f"<section><h2>{_text(heading)}</h2>{body}</section>\n")


def _text(value: object) -> str:
    return html.escape(str(value))


def _percent(value: float, whole: float) -> float:
    return min(100 * value / whole, 100) if value > 0 and whole > 0 else 0
