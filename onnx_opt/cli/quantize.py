"""`onnx-opt quantize`."""

from __future__ import annotations

import dataclasses
import functools
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from onnx_opt.cli.arguments import Device, Json, ModelPath, OutputModel, names, require_outputs
from onnx_opt.cli.terminal import note, print_json, print_table, progress, say

if TYPE_CHECKING:
    from onnx_opt.quantization.results import QuantizationReport

_LISTED_LAYERS, _CHARTED_LAYERS = 5, 40
_LAYER_HEADER = ("Layer", "Operator", "Precision", "Weights", "Own SQNR", "Output SQNR")


def quantize(
    model: ModelPath,
    output: OutputModel,
    scheme: Annotated[
        str, typer.Option(metavar="int8|int8-dynamic|int4|fp8", help="int8 and fp8 need calibration.")
    ] = "int8",
    calibration: Annotated[Path | None, typer.Option(metavar="DIR", help="A folder of typical feeds.")] = None,
    target: Annotated[
        str, typer.Option(metavar="portable|cuda|tensorrt", help="The runtime to lay the graph out for.")
    ] = "portable",
    min_sqnr: Annotated[
        float | None, typer.Option(metavar="DB", help="Keep as few layers float as it takes to reach this.")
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
    device: Device = "cpu",
    report: Annotated[Path | None, typer.Option(metavar="FILE.html", help="Also write a report page.")] = None,
    as_json: Json = False,
) -> None:
    """Quantize a model, and check the result against the float one.

    \b
    Examples:
      onnx-opt quantize model.onnx -o int8.onnx --calibration feeds/
      onnx-opt quantize model.onnx -o int8.onnx --calibration feeds/ --target cuda --min-sqnr 30
      onnx-opt quantize decoder.onnx -o int4.onnx --scheme int4
    """
    from onnx_opt.passes.quantize.settings import Settings
    from onnx_opt.quantization import quantizer
    from onnx_opt.rewriter.errors import InputError
    from onnx_opt.rewriter.io.files import load, save

    Settings.named(scheme=scheme, target=target, ranges=ranges)  # a mistyped choice fails before any long work
    if save_statistics and not (calibration or statistics):
        raise InputError("there are no statistics to save; pass --calibration")
    source = load(model)
    require_outputs(output)
    require_outputs(report, save_statistics, apart_from=[model, output, *source.data_files])
    with progress("Quantizing") as step:
        parts = [quantizer.Calibration.load(path) for path in statistics or ()]
        if calibration and (parts or save_statistics):
            parts.append(quantizer.calibrate(source, calibration, device=device, progress=step))
        merged = functools.reduce(quantizer.Calibration.merge, parts) if parts else None
        if merged and save_statistics:
            merged.save(save_statistics)
        result = quantizer.quantize(
            source,
            scheme=scheme,
            calibration=merged or calibration,
            target=target,
            ranges=ranges,
            include=names(include),
            exclude=names(exclude),
            min_sqnr=min_sqnr,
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


def _decibels(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f} dB"


def _facts(report: QuantizationReport) -> list[tuple[str, str]]:
    measured = (
        f"{_decibels(report.sqnr_db)} on {report.check_feeds or 'a made-up'} feed{'s' * (report.check_feeds > 1)}"
    )
    return [
        ("Scheme", f"{report.scheme} for {report.target}"),
        ("Output SQNR", "not measured" if report.sqnr_db is None else measured),
        ("Weights", f"{report.weight_bytes_before / 1e6:,.1f} MB to {report.weight_bytes_after / 1e6:,.1f} MB"),
        ("Quantized", f"{report.quantized_share:.1%} of weights"),
    ]


def _layer_rows(report: QuantizationReport) -> list[tuple[str, ...]]:
    return [
        (x.name, x.op, x.precision, f"{x.weights:,}", _decibels(x.layer_sqnr_db), _decibels(x.output_sqnr_db))
        for x in report.layers
    ]


def _write_page(report: QuantizationReport, model: Path, path: Path) -> None:
    from onnx_opt.reports.page import Report

    page = Report(f"Quantization of {model.name}")
    page.facts(_facts(report))
    if report.notes:
        page.table("Notes", ("Note",), [(line,) for line in report.notes])
    measured = any(layer.output_sqnr_db is not None for layer in report.layers)
    levels = [(x.name, x.output_sqnr_db if measured else x.layer_sqnr_db) for x in report.layers]
    errors = [(name, [100 * 10 ** (-level / 20)]) for name, level in levels if level is not None]
    series = "Error of the model's output from this layer alone" if measured else "Error of the layer's own output"
    page.bars("Layer sensitivity", [series], errors[:_CHARTED_LAYERS], unit="%")
    outputs = [(name, _decibels(value)) for name, value in report.output_sqnr_db.items()]
    page.table("Outputs", ("Output", "SQNR"), outputs, right=(1,))
    page.table("Layers", _LAYER_HEADER, _layer_rows(report), right=(3, 4, 5))
    page.write(path)
