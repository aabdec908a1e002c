"""Arguments and flags that several commands share."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

ModelPath = Annotated[Path, typer.Argument(metavar="MODEL", help="An ONNX model, binary or text.", show_default=False)]
OutputModel = Annotated[Path, typer.Option("--output", "-o", metavar="OUT", help="Where to write the model.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")]
Device = Annotated[str, typer.Option(metavar="cpu|cuda", help="Where to run; cuda:1 is the second GPU.")]
Precision = Annotated[
    str | None, typer.Option(metavar="fp32|tf32|fp16|bf16", help="The precision to compute in. Default: as stored.")
]


def names(values: Iterable[str] | None) -> list[str]:
    """The items of a flag that may be repeated and may hold a comma-separated list."""
    return [name.strip() for value in values or () for name in value.split(",") if name.strip()]
