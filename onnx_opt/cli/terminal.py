"""What commands print. Results go to standard output, all else to standard error, and names stay text."""

from __future__ import annotations

import enum
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

_JSON_VERSION = 1
_LISTED_INPUTS = 4
_SIZE_UNITS = ("B", "kB", "MB", "GB")


class ExitCode(enum.IntEnum):
    """Wrong usage is 2, which typer reports by itself."""

    FAILED = 1
    MISMATCH = 3
    NOT_VERIFIED = 4


def printable(value: object) -> str:
    """Text with its control characters spelled out, so that no name can steer the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(value))


def size_text(size: int) -> str:
    unit = min((len(str(size)) - 1) // 3, len(_SIZE_UNITS) - 1)
    if not unit:
        return f"{size} B"
    return f"{size / 1000**unit:.1f} {_SIZE_UNITS[unit]}"


def shapes_text(shapes: Mapping[str, Sequence[int]]) -> str:
    listed = [f"{name}{list(shape)}" for name, shape in shapes.items()]
    return ", ".join(listed[:_LISTED_INPUTS]) + (", ..." if len(listed) > _LISTED_INPUTS else "") or "none"


def say(line: str = "") -> None:
    print(printable(line))


def note(line: str) -> None:
    print(printable(line), file=sys.stderr)


def print_json(facts: dict[str, Any]) -> None:
    print(json.dumps({"version": _JSON_VERSION, **facts}, indent=2))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], *, right: Iterable[int] = ()) -> None:
    """Print aligned columns and an empty line. Those whose index is in `right` are aligned right."""
    cells = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    signs = dict.fromkeys(right, ">")
    for row in cells:
        print("  ".join(f"{cell:{signs.get(i, '<')}{widths[i]}}" for i, cell in enumerate(row)).rstrip())
    print()


@contextmanager
def progress(label: str, total: int | None = None) -> Iterator[Callable[[str], None]]:
    """Show a bar on standard error, if that is a terminal. Call the result at each step, with what is being done."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = TextColumn(label), BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("", total=total)
        yield lambda step: bar.update(task, advance=1, description=printable(step))
