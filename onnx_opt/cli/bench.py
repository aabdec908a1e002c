"""`onnx-opt bench`."""

from __future__ import annotations

import re
import time
from pathlib import Path
from typing import Annotated

import typer

from onnx_opt.cli import arguments
from onnx_opt.cli.terminal import progress


def bench(
    model: arguments.ModelPath,
    inputs: Annotated[
        Path | None,
        typer.Option(metavar="FEEDS", help="A feed, or a folder of feeds to replay. Default: generated inputs."),
    ] = None,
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
    warm_up: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=LOW:HIGH", help="Compile for this range of a named dimension first. Repeatable."),
    ] = None,
    program: Annotated[
        bool, typer.Option("--program", help="Print the GPU's programs, with their cuts and slow operators.")
    ] = False,
) -> None:
    """Time one feed, with its inputs and outputs staying on the device, or a folder of feeds as a service gets them.

    \b
    Examples:
      onnx-opt bench model.onnx --dim batch=8
      onnx-opt bench model.onnx --inputs feed.npz --device cuda --precision fp16 --profile --report bench.html
      onnx-opt bench model.onnx --inputs feeds/ --device cuda --warm-up batch=1:32 --program
    """
    shapes = arguments.parse_shapes(input_shape)
    sizes = arguments.parse_dims(dim)
    ranges = _parse_ranges(warm_up)
    if program and device == "cpu":
        raise typer.BadParameter("the CPU compiles no program; add --device cuda", param_hint="--program")
    if profile and not trace:
        trace = Path(f"{model.stem}.trace.json")

    from onnx_opt.cli.feeding import run_once
    from onnx_opt.cli.timings import Timings, time_requests, time_runs
    from onnx_opt.feeds.files import feed_paths, read_feed
    from onnx_opt.rewriter.io.files import load
    from onnx_opt.sessions.session import Session, compiled_programs
    from onnx_opt.verification.feeds import feed_shapes

    with progress("Timing") as step:
        start = time.perf_counter()
        loaded = load(model)
        paths = feed_paths(inputs) if inputs else []
        arguments.require_outputs(trace, report, apart_from=[model, inputs, *paths, *loaded.data_files])
        step("preparing")
        session = Session(loaded, device=device, precision=precision)
        if ranges:
            session.warm_up(ranges, example=read_feed(paths[0], loaded) if paths else None)
        feed, _ = run_once(session, loaded, next(iter(paths), None), shapes, sizes)
        first_result = time.perf_counter() - start
        step("running")
        is_traffic = len(paths) > 1
        seconds = time_requests(session, loaded, paths, runs) if is_traffic else time_runs(session.bind(feed), runs)
        kernels = session.profile(feed) if trace or report else []
    listing = compiled_programs(session) if program else None
    timings = Timings(model.name, device, precision, feed_shapes(feed), first_result, seconds, kernels, listing)
    if report:
        timings.write_report(report)
    if trace:
        timings.write_trace(trace)
    timings.print(as_json=as_json, trace=trace)


def _parse_ranges(values: list[str] | None) -> dict[str, tuple[int, int]]:
    ranges = {}
    for value in arguments.names(values):
        if not (found := re.fullmatch(r"(.+?)\s*=\s*([0-9]{1,18})(?::([0-9]{1,18}))?", value)):
            raise typer.BadParameter(f"{value!r} is not NAME=LOW:HIGH or NAME=SIZE", param_hint="--warm-up")
        ranges[found[1]] = int(found[2]), int(found[3] or found[2])
    return ranges
