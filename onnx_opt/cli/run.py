"""`onnx-opt run`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from onnx_opt.cli import arguments
from onnx_opt.cli.terminal import print_json, print_table, progress, say


def run(
    model: arguments.ModelPath,
    inputs: arguments.Inputs = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="OUT.npz", help="Save the outputs.")] = None,
    device: arguments.Device = "cpu",
    precision: arguments.Precision = None,
    input_shape: arguments.InputShapes = None,
    dim: arguments.Dims = None,
    as_json: arguments.Json = False,
) -> None:
    """Run a model once, and describe or save its outputs.

    \b
    Examples:
      onnx-opt run model.onnx --inputs feed.npz -o outputs.npz
      onnx-opt run model.onnx --inputs test_data_set_0 --device cuda --precision fp16
    """
    shapes = arguments.parse_shapes(input_shape)
    sizes = arguments.parse_dims(dim)

    from onnx_opt.cli.feeding import run_once
    from onnx_opt.feeds.files import flatten, write_arrays
    from onnx_opt.rewriter.io.files import load
    from onnx_opt.sessions.session import Session

    with progress("Running"):
        loaded = load(model)
        arguments.require_outputs(output, apart_from=[model, inputs, *loaded.data_files])
        _, results = run_once(Session(loaded, device=device, precision=precision), loaded, inputs, shapes, sizes)
    arrays = flatten(dict(zip((tensor.name for tensor in loaded.graph.outputs), results, strict=True)))
    if output:
        write_arrays(output, arrays)
    described = [_describe(name, array) for name, array in arrays.items()]
    if as_json:
        print_json({"outputs": described})
        return
    rows = [[f"{cell:.6g}" if isinstance(cell, float) else cell for cell in row.values()] for row in described]
    header = ("Output", "Type", "Shape", "Min", "Mean", "Max", "Not finite")
    print_table(header, [["-" if cell is None else cell for cell in row] for row in rows], right=range(3, 7))
    if output:
        say(f"Wrote {output}")


def _describe(name: str, array: Any) -> dict[str, Any]:
    """The statistics are those of the finite elements."""
    import numpy as np

    numbers = array.astype(np.float64) if array.dtype.kind not in "OUSc" else np.empty(0)
    finite = numbers[np.isfinite(numbers)]
    statistics = {key: float(getattr(finite, key)()) if finite.size else None for key in ("min", "mean", "max")}
    facts = {"name": name, "type": array.dtype.name, "shape": list(array.shape)}
    return facts | statistics | {"not_finite": numbers.size - finite.size}
