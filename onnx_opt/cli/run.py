"""`onnx-opt run`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from onnx_opt.cli.arguments import Device, ModelPath
from onnx_opt.cli.terminal import print_table


def run(
    model: ModelPath,
    inputs: Annotated[Path, typer.Option(metavar="FEED", help="A .npz or .npy file, or a test_data_set folder.")],
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="OUT.npz", help="Save the outputs.")] = None,
    device: Device = "cpu",
) -> None:
    """Run a model once."""
    from onnx_opt.feed_files import read_feed, write_arrays
    from onnx_opt.rewriter.io.files import load
    from onnx_opt.session import Session

    loaded = load(model)
    results = Session(loaded, device=device).run(None, read_feed(inputs, loaded))
    named = dict(zip((tensor.name for tensor in loaded.graph.outputs), results, strict=True))
    if output:
        write_arrays(output, named)
    print_table(("Output", "Type", "Shape"), [(name, y.dtype, list(y.shape)) for name, y in named.items()])
