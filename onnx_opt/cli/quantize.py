"""`onnx-opt quantize`."""

from __future__ import annotations

import dataclasses
import functools
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from onnx_opt.cli.arguments import Device, Json, ModelPath, OutputModel, names, require_outputs
from onnx_opt.cli.terminal import note, print_json, print_table, progress, say

if TYPE_CHECKING:
    from onnx_opt.quantization.data.feeds import FeedSource
    from onnx_opt.quantization.results import QuantizationReport

_LISTED_LAYERS = 5
_CHARTED_LAYERS = 40
_LAYER_HEADER = ("Layer", "Operator", "Precision", "Weights", "Own SQNR", "Output SQNR")
_PHOTOS = "Calibrating from photos"
_TEXT = "Calibrating from text"


def quantize(
    model: ModelPath,
    output: OutputModel,
    scheme: Annotated[
        str, typer.Option(metavar="int8|int8-dynamic|int4|fp8", help="int8 and fp8 need calibration.")
    ] = "int8",
    calibration: Annotated[
        Path | None,
        typer.Option(metavar="PATH", help="A folder of typical feeds or photos, a text file, or token ids."),
    ] = None,
    target: Annotated[
        str, typer.Option(metavar="portable|cuda|tensorrt", help="The runtime to lay the graph out for.")
    ] = "portable",
    min_sqnr: Annotated[
        float | None, typer.Option(metavar="DB", help="Keep as few layers float as it takes to reach this.")
    ] = None,
    max_loss: Annotated[
        float | None,
        typer.Option(metavar="SHARE", help="The same, for the share of top-1 answers or detections that may change."),
    ] = None,
    ranges: Annotated[
        str, typer.Option(metavar="error|minmax|percentile|entropy", help="How activation ranges are chosen.")
    ] = "error",
    include: Annotated[
        list[str] | None, typer.Option(metavar="A,B", help="Quantize only these nodes, wildcards or operators.")
    ] = None,
    exclude: Annotated[list[str] | None, typer.Option(metavar="A,B", help="Leave these float.")] = None,
    statistics: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Use a saved calibration; several are merged.")
    ] = None,
    save_statistics: Annotated[Path | None, typer.Option(metavar="FILE", help="Save the calibration.")] = None,
    strip_metadata: Annotated[
        bool, typer.Option("--strip-metadata", help="Drop the exporter's stack traces and module paths.")
    ] = False,
    preprocessor: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="A preprocessor_config.json. Default: beside the photos or the model.",
            rich_help_panel=_PHOTOS,
        ),
    ] = None,
    image_size: Annotated[
        str | None, typer.Option(metavar="SIDE|H,W", help="Default: what the model fixes.", rich_help_panel=_PHOTOS)
    ] = None,
    resize: Annotated[
        int | None,
        typer.Option(
            metavar="SIDE", help="Scale the short side to this, then crop the centre.", rich_help_panel=_PHOTOS
        ),
    ] = None,
    pixel_range: Annotated[
        float | None,
        typer.Option(metavar="1|255", help="White, before mean and std. Default: 1.", rich_help_panel=_PHOTOS),
    ] = None,
    mean: Annotated[
        str | None, typer.Option(metavar="R,G,B", help="Subtracted from the pixels.", rich_help_panel=_PHOTOS)
    ] = None,
    std: Annotated[
        str | None, typer.Option(metavar="R,G,B", help="Then divides them.", rich_help_panel=_PHOTOS)
    ] = None,
    bgr: Annotated[bool, typer.Option("--bgr", help="The model takes blue first.", rich_help_panel=_PHOTOS)] = False,
    layout: Annotated[
        str | None,
        typer.Option(metavar="nchw|nhwc", help="Default: what the input's shape shows.", rich_help_panel=_PHOTOS),
    ] = None,
    tokenizer: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="A tokenizer.json. Default: beside the text or the model.", rich_help_panel=_TEXT
        ),
    ] = None,
    length: Annotated[
        int | None,
        typer.Option(metavar="TOKENS", help="Of a window, or at most of a line. Default: 256.", rich_help_panel=_TEXT),
    ] = None,
    device: Device = "cpu",
    report: Annotated[Path | None, typer.Option(metavar="FILE.html", help="Also write a report page.")] = None,
    as_json: Json = False,
) -> None:
    """Quantize a model, and check the result against the float one.

    \b
    Examples:
      onnx-opt quantize model.onnx -o int8.onnx --calibration feeds/
      onnx-opt quantize model.onnx -o int8.onnx --calibration feeds/ --target cuda --min-sqnr 30
      onnx-opt quantize model.onnx -o int8.onnx --calibration photos/ --image-size 224 --mean 0.5 --std 0.5
      onnx-opt quantize decoder.onnx -o int4.onnx --scheme int4 --calibration text.txt
    """
    # OpenBLAS's idle threads spin between products, which can double the CPU time. It reads this as NumPy loads.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")
    from onnx_opt.passes.quantize.settings import Settings
    from onnx_opt.quantization import quantizer
    from onnx_opt.rewriter.errors import InputError
    from onnx_opt.rewriter.io.files import load, save

    Settings.named(scheme=scheme, target=target, ranges=ranges)  # a mistyped choice fails before any long work
    if save_statistics and not (calibration or statistics):
        raise InputError("there are no statistics to save; pass --calibration")
    for_photos = {
        "config": preprocessor,
        "size": _numbers(image_size, int, "--image-size"),
        "resize": resize,
        "pixel_range": pixel_range,
        "mean": _numbers(mean, float, "--mean"),
        "std": _numbers(std, float, "--std"),
        "bgr": bgr or None,
        "layout": layout,
    }
    data = _data(calibration, for_photos, {"tokenizer": tokenizer, "length": length})
    source = load(model)
    require_outputs(output)
    require_outputs(report, save_statistics, apart_from=[model, output, *source.data_files])
    with progress("Quantizing") as step:
        parts = [quantizer.Calibration.load(path) for path in statistics or ()]
        if data is not None and (parts or save_statistics):
            parts.append(quantizer.calibrate(source, data, device=device, progress=step))
        merged = functools.reduce(quantizer.Calibration.merge, parts) if parts else None
        if merged and save_statistics:
            merged.save(save_statistics)
        result = quantizer.quantize(
            source,
            scheme=scheme,
            calibration=merged or data,
            target=target,
            ranges=ranges,
            include=names(include),
            exclude=names(exclude),
            min_sqnr=min_sqnr,
            max_loss=max_loss,
            strip_metadata=strip_metadata,
            device=device,
            progress=step,
        )
    save(result, output)
    if report:
        _write_page(result.report, model, report)
    for line in result.report.notes:
        note(f"note: {line}")
    if as_json:
        print_json(dataclasses.asdict(result.report))
        return
    print_table(_LAYER_HEADER, _layer_rows(result.report)[:_LISTED_LAYERS], right=(3, 4, 5))
    for label, value in _facts(result.report):
        say(f"{label}: {value}")


def _numbers(text: str | None, kind: type, flag: str) -> list[Any] | None:
    try:
        return None if text is None else [kind(part) for part in re.split(r"[,x\s]+", text.strip("[]() "))]
    except ValueError as error:
        raise typer.BadParameter(f"{text!r} is not numbers with commas between them", param_hint=flag) from error


def _data(path: Path | None, for_photos: dict[str, Any], for_text: dict[str, Any]) -> FeedSource | None:
    """Flags for photos or text say what the path holds. Without any, its content does."""
    from onnx_opt.quantization.quantizer import ImageFolder, TextFile
    from onnx_opt.rewriter.errors import InputError

    for_photos, for_text = ({k: v for k, v in each.items() if v is not None} for each in (for_photos, for_text))
    if not (for_photos or for_text):
        return path
    if path is None:
        raise InputError("the flags for photos and text describe the calibration data; pass --calibration too")
    if for_photos and for_text:
        raise InputError("flags for both photos and text were given; for such a model, pass feeds instead")
    return ImageFolder(path, **for_photos) if for_photos else TextFile(path, **for_text)


def _decibels(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f} dB"


def _facts(report: QuantizationReport) -> list[tuple[str, str]]:
    from onnx_opt.quantization.checking.score import metric_text

    feeds = f"{report.check_feeds} feeds" if report.check_feeds > 1 else f"{report.check_feeds or 'a made-up'} feed"
    facts = [
        ("Scheme", f"{report.scheme} for {report.target}"),
        ("Output SQNR", "not measured" if report.sqnr_db is None else f"{_decibels(report.sqnr_db)} on {feeds}"),
    ]
    for metric in report.task_metrics:
        label = metric.name[0].upper() + metric.name[1:]
        facts.append((label, f"{metric_text(metric)} on {metric.samples:,} samples of {metric.output}"))
    facts += [
        ("Weights", f"{report.weight_bytes_before / 1e6:,.1f} MB to {report.weight_bytes_after / 1e6:,.1f} MB"),
        ("Quantized", f"{report.quantized_share:.1%} of weights"),
    ]
    if speed := report.speed:
        part = "" if speed.timed_share == 1 else f", for the first {speed.timed_share:.0%} of the model"
        facts.append(("Time", f"{speed.float_ms:.3g} ms to {speed.quantized_ms:.3g} ms in {speed.runtime}{part}"))
    return facts


def _layer_rows(report: QuantizationReport) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = []
    for layer in report.layers:
        at_output = _decibels(layer.output_sqnr_db)
        if layer.output_sqnr_db is None and layer.estimated_sqnr_db is not None:
            at_output = f"about {layer.estimated_sqnr_db:.0f} dB"
        rows.append(
            (layer.name, layer.op, layer.precision, f"{layer.weights:,}", _decibels(layer.layer_sqnr_db), at_output)
        )
    return rows


def _write_page(report: QuantizationReport, model: Path, path: Path) -> None:
    from onnx_opt.reports.page import Report

    page = Report(f"Quantization of {model.name}")
    page.facts(_facts(report))
    if report.notes:
        page.table("Notes", ("Note",), [(line,) for line in report.notes])
    estimated = any(layer.estimated_sqnr_db is not None for layer in report.layers)
    levels = [(x.name, x.estimated_sqnr_db if estimated else x.layer_sqnr_db) for x in report.layers]
    errors = [(name, [100 * 10 ** (-level / 20)]) for name, level in levels if level is not None]
    series = "Estimated error of the model's output from this layer" if estimated else "Error of the layer's output"
    page.bars("Layer sensitivity", [series], errors[:_CHARTED_LAYERS], unit="%")
    outputs = [(name, _decibels(value)) for name, value in report.output_sqnr_db.items()]
    page.table("Outputs", ("Output", "SQNR"), outputs, right=(1,))
    rows = [(*row, layer.reason or "") for row, layer in zip(_layer_rows(report), report.layers, strict=True)]
    page.table("Layers", (*_LAYER_HEADER, "Why it is wider"), rows, right=(3, 4, 5))
    page.write(path)
