"""`onnx-opt bench`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from onnx_opt.cli.arguments import Device, ModelPath
from onnx_opt.cli.terminal import say


def bench(
    model: ModelPath,
    inputs: Annotated[Path, typer.Option(metavar="FEED", help="A .npz or .npy file, or a test_data_set folder.")],
    device: Device = "cpu",
) -> None:
    """Time a model."""
    import timeit

    from onnx_opt.feed_files import read_feed
    from onnx_opt.rewriter.io.files import load
    from onnx_opt.session import Session

    loaded = load(model)
    session, feed = Session(loaded, device=device), read_feed(inputs, loaded)
    say(f"{1e3 * min(timeit.repeat(lambda: session.run(None, feed), number=1)):.3f} ms")
