"""`onnx-opt verify`."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from onnx_opt.cli import arguments
from onnx_opt.cli.terminal import print_json, print_table, progress, say, shapes_text

if TYPE_CHECKING:
    from onnx_opt.verification.trial import Verification

_LISTED_GAPS = 8


def verify(
    original: Annotated[Path, typer.Argument(metavar="A", help="The original model.", show_default=False)],
    candidate: Annotated[Path, typer.Argument(metavar="B", help="The model that should match it.", show_default=False)],
    inputs: arguments.ManyInputs = None,
    input_shape: arguments.InputShapes = None,
    tolerance: Annotated[
        float | None, typer.Option(metavar="X", help="The largest relative error. Default: by the models' precision.")
    ] = None,
    engine: Annotated[
        str | None, typer.Option(metavar="onnxruntime|builtin", help="Default: ONNX Runtime if it is installed.")
    ] = None,
    as_json: arguments.Json = False,
) -> None:
    """Check that two models give the same outputs.

    Exits with 3 if they differ, and with 4 if they cannot be run.

    \b
    Examples:
      onnx-opt verify model.onnx small.onnx
      onnx-opt verify model.onnx small.onnx --inputs feeds/ --tolerance 1e-3
    """
    shapes = arguments.parse_shapes(input_shape)

    from onnx_opt import verification
    from onnx_opt.feeds.files import read_checked_feeds
    from onnx_opt.rewriter.errors import MismatchError, NotVerifiedError
    from onnx_opt.rewriter.io.files import load
    from onnx_opt.rewriter.io.spill import page_out

    try:
        with progress("Verifying"):
            first = load(original)
            page_out(first.graph)
            feeds = read_checked_feeds(inputs, first) if inputs else None
            result = verification.verify(
                first, candidate, feeds=feeds, input_shapes=shapes, tolerance=tolerance, engine=engine
            )
    except (MismatchError, NotVerifiedError) as error:
        if as_json:
            print_json(
                {"status": "mismatch" if isinstance(error, MismatchError) else "not verified", "why": str(error)}
            )
        raise
    if as_json:
        print_json({"status": "verified", **asdict(result)})
        return
    rows = [(shapes_text(feed.shapes), f"{max(feed.errors.values(), default=0):.1e}") for feed in result.feeds]
    print_table(("Inputs", "Largest error"), rows, right=(1,))
    say_verdict(result)


def say_verdict(result: Verification) -> None:
    largest = result.largest_error
    within = (
        f"the tolerance of {result.tolerance:g}" if largest <= result.tolerance else "the original's rounding noise"
    )
    say(f"Verified with {result.engine} on {len(result.feeds)} feed(s): error {largest:.1e}, within {within}.")
    for line in result.accepted:
        say(f"Accepted: {line}.")
    for line in result.uncovered[:_LISTED_GAPS]:
        say(f"Not covered: {line}.")
    if len(result.uncovered) > _LISTED_GAPS:
        say(f"Not covered: {len(result.uncovered) - _LISTED_GAPS} more, which --json lists.")
