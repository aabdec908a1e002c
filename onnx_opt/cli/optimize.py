"""`onnx-opt optimize`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from onnx_opt.cli import arguments
from onnx_opt.cli.arguments import names
from onnx_opt.cli.terminal import note, progress


def optimize(
    model: arguments.ModelPath,
    output: arguments.OutputModel,
    passes: Annotated[
        list[str] | None,
        typer.Option(
            metavar="A,B", help="Run exactly these: names, FILE.py, FILE.py:NAME, or default for the pipeline."
        ),
    ] = None,
    skip: Annotated[list[str] | None, typer.Option(metavar="A,B", help="Leave out these passes.")] = None,
    target: Annotated[str, typer.Option(metavar="portable|cuda", help="cuda adds the GPU's lowerings.")] = "portable",
    opset: Annotated[int | None, typer.Option(metavar="N", help="Convert to this opset first.")] = None,
    precision: Annotated[str | None, typer.Option(metavar="fp16|bf16", help="Convert float32 to this type.")] = None,
    keep_io_types: Annotated[
        bool, typer.Option("--keep-io-types/--convert-io-types", help="What --precision does to inputs and outputs.")
    ] = True,
    input_shape: arguments.InputShapes = None,
    dim: arguments.Dims = None,
    cut_inputs: Annotated[list[str] | None, typer.Option(metavar="A,B", help="Make these tensors inputs.")] = None,
    cut_outputs: Annotated[list[str] | None, typer.Option(metavar="A,B", help="Make these the only outputs.")] = None,
    freeze_initializers: Annotated[
        bool, typer.Option("--freeze-initializers", help="Treat inputs that have a default as constants.")
    ] = False,
    keep: Annotated[list[str] | None, typer.Option(metavar="A,B", help="Leave these nodes as they are.")] = None,
    fold_limit: Annotated[
        int | None, typer.Option(metavar="BYTES", min=0, help="How much folding one node may add. Default: 65536.")
    ] = None,
    external_data: Annotated[
        bool | None,
        typer.Option("--external-data/--no-external-data", help="Save weights in OUT.data. Default: as they came."),
    ] = None,
    verify: Annotated[
        bool, typer.Option("--verify", help="Write the model only if its outputs are unchanged.")
    ] = False,
    inputs: Annotated[
        Path | None,
        typer.Option(metavar="FEEDS", help="Sample inputs for --verify and --precision: a file or a folder."),
    ] = None,
    explain: Annotated[bool, typer.Option("--explain", help="Say why rules declined the nodes that remain.")] = False,
    report: arguments.ReportPath = None,
    as_json: arguments.Json = False,
) -> None:
    """Rewrite a model into a smaller one that computes the same.

    \b
    Examples:
      onnx-opt optimize model.onnx -o small.onnx --verify
      onnx-opt optimize model.onnx -o small.onnx --opset 23 --dim batch=1 --report report.html
      onnx-opt optimize model.onnx -o small.onnx --passes my_rules.py,default --explain
    """
    shapes, sizes = arguments.parse_shapes(input_shape), arguments.parse_dims(dim)

    from onnx_opt.cli.changes import Changes, Snapshot
    from onnx_opt.optimization import optimizer
    from onnx_opt.optimization.edits import Edits
    from onnx_opt.passes.opset.runtimes import moved_to_the_cpu
    from onnx_opt.rewriter.io.files import load, save

    arguments.require_outputs(output, apart_from=[inputs])
    with progress("Optimizing") as step:
        loaded = load(model)
        arguments.require_outputs(report, apart_from=[model, output, inputs, *loaded.data_files])
        before = Snapshot.of(loaded)
        edits = Edits(shapes, sizes, names(cut_inputs), names(cut_outputs), freeze_initializers)
        edited = edits.apply(loaded)
        feeds = edited.read_feeds(inputs) if inputs else None
        unshaped = edited.cut if verify and shapes else None
        del edited  # its copies would keep the weights that passes replace
        wanted = None if passes is None else names(passes)
        chosen = optimizer.plan(
            wanted, names(skip), target, opset, precision, keep_io_types=keep_io_types, samples=feeds or ()
        )
        outcome = optimizer.apply(
            loaded,
            chosen,
            keep=names(keep),
            fold_limit=fold_limit,
            verify=verify,
            unshaped=unshaped,
            feeds=feeds,
            explain=explain,
            step=step,
        )
        edits.finish(loaded)
        step("saving")
        save(loaded, output, external_data=external_data)
    if ops := moved_to_the_cpu(loaded, before.opset):
        note(
            f"note: in opset {loaded.opset}, some versions of ONNX Runtime's CUDA provider run {', '.join(ops)} on the "
            "CPU; if you deploy there, time the model against its original"
        )
    changes = Changes(model, output, before, Snapshot.of(loaded), outcome)
    if report:
        changes.write_report(report)
    changes.print(as_json=as_json)
