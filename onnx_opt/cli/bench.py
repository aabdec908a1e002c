"""`onnx-opt bench`."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Annotated

import typer

from onnx_opt.cli import arguments
from onnx_opt.cli.terminal import progress


def bench(
    model: arguments.ModelPath,
    inputs: arguments.Inputs = None,
    device: arguments.Device = "cpu",
    precision: arguments.Precision = None,
    input_shape: arguments.InputShapes = None,
    dim: arguments.Dims = None,
    runs: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="How many runs to time. Default: about a second's worth.")
    ] = None,
    profile: Annotated[bool, typer.Option("--profile", help="List the kernels, and write a Chrome trace.")] = False,
    trace: Annotated[
        Path | None, typer.Option(metavar="FILE.json", help="Where the trace goes. Default: ./MODEL.trace.json.")
    ] = None,
    report: arguments.ReportPath = None,
    as_json: arguments.Json = False,
) -> None:
    """Time a model, with its inputs and outputs staying on the device.

    \b
    Examples:
      onnx-opt bench model.onnx --dim batch=8
      onnx-opt bench model.onnx --inputs feed.npz --device cuda --precision fp16 --profile --report bench.html
    """
    shapes, sizes = arguments.parse_shapes(input_shape), arguments.parse_dims(dim)
    if profile and not trace:
        trace = Path(f"{model.stem}.trace.json")

    from onnx_opt.cli.feeding import run_once
    from onnx_opt.cli.timings import Timings, time_runs
    from onnx_opt.rewriter.io.files import load
    from onnx_opt.sessions.session import Session
    from onnx_opt.verification.feeds import feed_shapes

    with progress("Timing") as step:
        start, loaded = time.perf_counter(), load(model)
        arguments.require_outputs(trace, report, apart_from=[model, inputs, *loaded.data_files])
        step("preparing")
        session = Session(loaded, device=device, precision=precision)
        feed, _ = run_once(session, loaded, inputs, shapes, sizes)
        first_result = time.perf_counter() - start
        step("running")
        seconds = time_runs(session.bind(feed), runs)
        kernels = session.profile(feed) if trace or report else []
    timings = Timings(model.name, device, precision, feed_shapes(feed), first_result, seconds, kernels)
    if report:
        timings.write_report(report)
    if trace:
        timings.write_trace(trace)
    timings.print(as_json=as_json, trace=trace)
