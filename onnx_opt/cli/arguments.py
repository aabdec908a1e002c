"""Arguments and flags that several commands share."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

ModelPath = Annotated[Path, typer.Argument(metavar="MODEL", help="An ONNX model, binary or text.", show_default=False)]
OutputModel = Annotated[Path, typer.Option("--output", "-o", metavar="OUT", help="Where to write the model.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")]
ReportPath = Annotated[Path | None, typer.Option("--report", metavar="FILE.html", help="Also write a page of charts.")]
Device = Annotated[str, typer.Option(metavar="cpu|cuda", help="Where to run; cuda:1 is the second GPU.")]
Precision = Annotated[
    str | None, typer.Option(metavar="fp32|tf32|fp16|bf16", help="The precision to compute in. Default: as stored.")
]
Inputs = Annotated[
    Path | None,
    typer.Option(metavar="FEED", help="A .npz or .npy file, or a test_data_set folder. Default: generated inputs."),
]
ManyInputs = Annotated[
    Path | None,
    typer.Option(metavar="FEEDS", help="A .npz or .npy file, or a folder of feeds. Default: generated inputs."),
]
InputShapes = Annotated[
    list[str] | None,
    typer.Option("--input-shape", metavar="NAME:1,3,H,W", help="An input's shape, in numbers and names. Repeatable."),
]
Dims = Annotated[
    list[str] | None, typer.Option("--dim", metavar="NAME=SIZE", help="Fix or rename a named dimension. Repeatable.")
]

_QUOTED = re.compile(r'"(?:[^"]|"")*"')
_ITEM = re.compile(rf"\s*{_QUOTED.pattern}\s*(?=,|\Z)|(?:\[[^][]*\]|\([^()]*\)|[^,])+")
# Other tools take several shapes in one argument, as in a:1,3 b:1,3.
_HOLDS_A_SHAPE = re.compile(r":\[?-?\w+([,x]-?\w+)*\]?[,; ]\s*[^\W\d]")


def names(values: Iterable[str] | None) -> list[str]:
    """The items of a flag that may be repeated and may hold a comma-separated list.

    A comma within brackets or double quotes separates nothing. Within the quotes, two stand for one.
    """
    items = (item.strip() for value in values or () for item in _ITEM.findall(value))
    return [_unquoted(item) for item in items if item]


def parse_shapes(values: Iterable[str] | None) -> dict[str, list[int | str]]:
    """Reads NAME:1,3,H,W. Also takes the forms of other tools: NAME:[1,3,H,W] and NAME:1x3x224x224."""
    shapes = {}
    for value in values or ():
        name, _, sizes = value.rpartition(":")
        sizes = sizes.strip("[]() ")
        parts = sizes.split("x") if re.fullmatch(r"-?[0-9]+(x-?[0-9]+)+", sizes) else names([sizes])
        if not name or (_HOLDS_A_SHAPE.search(name) and not _QUOTED.fullmatch(name)):
            raise typer.BadParameter(f"{value!r} is not one NAME:1,3,H,W", param_hint="--input-shape")
        shapes[_unquoted(name)] = [parse_size(part, "--input-shape") for part in parts]
    return shapes


def parse_dims(values: Iterable[str] | None) -> dict[str, int | str]:
    sizes = {}
    for value in names(values):
        name, _, size = value.rpartition("=")
        if not name or not size:
            raise typer.BadParameter(f"{value!r} is not NAME=SIZE", param_hint="--dim")
        sizes[name.strip()] = parse_size(size.strip(), "--dim")
    return sizes


def require_outputs(*outputs: Path | None, apart_from: Iterable[Path | None] = ()) -> None:
    """Before any work, refuse outputs that cannot be written or that would overwrite these files or one another."""
    from onnx_opt.rewriter.errors import InputError
    from onnx_opt.rewriter.io.atomic import is_stream, require_writable

    taken = {os.path.realpath(path) for path in apart_from if path}
    for path in filter(None, outputs):
        require_writable(path)
        if os.path.realpath(path) in taken and not is_stream(path):
            raise InputError(f"writing {str(path)!r} would destroy another file of this command; choose another path")
        taken.add(os.path.realpath(path))


def _unquoted(name: str) -> str:
    return name[1:-1].replace('""', '"') if _QUOTED.fullmatch(name) else name


def parse_size(text: str, flag: str) -> int | str:
    if re.fullmatch(r"-?[0-9]{1,18}", text):
        return int(text)
    if not re.fullmatch(r"\?|[^\W\d].*", text):
        raise typer.BadParameter(f"{text!r} is neither a whole number nor a name", param_hint=flag)
    return text
