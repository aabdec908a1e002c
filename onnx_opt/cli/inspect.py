"""`onnx-opt inspect`."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from onnx_opt.cli import arguments
from onnx_opt.cli.terminal import print_json, print_table, progress, say, size_text

if TYPE_CHECKING:
    from onnx_opt.reports.summary import Summary

_LONGEST_FORMULA = 120


def inspect(
    model: arguments.ModelPath,
    other: Annotated[
        Path | None, typer.Argument(metavar="[OTHER]", help="A second model, to compare with.", show_default=False)
    ] = None,
    input_shape: arguments.InputShapes = None,
    dim: arguments.Dims = None,
    as_json: arguments.Json = False,
) -> None:
    """Describe a model, or show how two differ.

    \b
    Examples:
      onnx-opt inspect model.onnx --dim batch=1
      onnx-opt inspect model.onnx small.onnx
    """
    shapes = arguments.parse_shapes(input_shape)
    sizes = arguments.parse_dims(dim)

    from onnx_opt.passes.surgery.interface import set_input_shapes
    from onnx_opt.reports.summary import summarize
    from onnx_opt.rewriter.io.files import load

    summaries = []
    with progress("Reading"):
        for loaded in map(load, filter(None, (model, other))):
            set_input_shapes(loaded, shapes, sizes)
            summaries.append(summarize(loaded))
    if other:
        _print_difference((str(model), str(other)), *summaries, as_json=as_json)
    elif as_json:
        print_json(asdict(summaries[0]))
    else:
        for heading, rows in _sections(summaries[0]).items():
            print_table((heading, ""), rows.items(), right=(1,) if heading == "Operator" else ())


def _print_difference(paths: tuple[str, str], first: Summary, second: Summary, *, as_json: bool) -> None:
    before = _sections(first)
    after = _sections(second)
    differences = {}
    for heading, old in before.items():
        new = after[heading]
        absent = 0 if heading == "Operator" else None
        pairs = {key: (old.get(key, absent), new.get(key, absent)) for key in old | new}
        differences[heading] = {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}
    if as_json:
        by_section = {heading.lower(): rows for heading, rows in differences.items()}
        print_json({"models": [asdict(first), asdict(second)], "differences": by_section})
        return
    for heading, rows in differences.items():
        if rows:
            cells = [(key, *("-" if value is None else value for value in pair)) for key, pair in rows.items()]
            print_table((heading, *paths), cells)
    if not any(differences.values()):
        say("The interfaces, operators and sizes are the same. `onnx-opt verify` compares the outputs.")


def _sections(summary: Summary) -> dict[str, dict[str, Any]]:
    facts = {
        "IR version": summary.ir_version,
        "Opsets": ", ".join(f"{domain} {version}" for domain, version in summary.opsets.items()),
        "Nodes": summary.nodes,
        "Parameters": f"{summary.parameters:,}",
        "Weights": size_text(summary.weight_bytes),
        "FLOPs": _flops_text(summary),
        **{f"Cannot run on {device}": ", ".join(found) or "nothing" for device, found in summary.unsupported.items()},
    }
    if summary.on_host:
        facts["On the host with cuda"] = ", ".join(summary.on_host)
    if summary.overridable_inputs:
        facts["Overridable initializers"] = summary.overridable_inputs
    return {
        "Input": {port.name: str(port) for port in summary.inputs},
        "Output": {port.name: str(port) for port in summary.outputs},
        "Operator": summary.operators,
        "Model": facts,
    }


def _flops_text(summary: Summary) -> str:
    text = f"{summary.flops:,}" if isinstance(summary.flops, int) else summary.flops
    if text == "?" or len(text) > _LONGEST_FORMULA:
        return "depend on the inputs' sizes; fix them with --input-shape or --dim"
    return text + (f", and {summary.uncounted_nodes} node(s) of unknown size" if summary.uncounted_nodes else "")
