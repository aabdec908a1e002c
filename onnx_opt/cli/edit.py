"""`onnx-opt edit` and `onnx-opt join`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import asdict
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from onnx_opt.cli import arguments
from onnx_opt.cli.arguments import names
from onnx_opt.cli.terminal import print_json, print_table, progress, say

if TYPE_CHECKING:
    from onnx_opt.rewriter import Model
    from onnx_opt.surgery.checking import Checked, Edit

Verify = Annotated[bool, typer.Option("--verify", help="Write the model only if it computes what the edits mean.")]
Samples = Annotated[
    Path | None, typer.Option(metavar="FEEDS", help="Sample inputs of the new model, for --verify: a file or a folder.")
]


def edit(
    context: typer.Context,
    model: arguments.ModelPath,
    output: arguments.OutputModel,
    batch: Annotated[
        str | None, typer.Option(metavar="NAME|SIZE", help="Set the inputs' first axis. A name frees it.")
    ] = None,
    uint8: Annotated[bool, typer.Option("--uint8", help="Take the image as bytes.")] = False,
    channels_last: Annotated[bool, typer.Option("--channels-last", help="Take it with its channels last.")] = False,
    bgr: Annotated[bool, typer.Option("--bgr", help="Take its channels in the reverse order.")] = False,
    scale: Annotated[
        str | None, typer.Option(metavar="X", help="First multiply it by this. Default: 1/255 with --uint8, else 1.")
    ] = None,
    mean: Annotated[str | None, typer.Option(metavar="R,G,B", help="Then subtract these.")] = None,
    std: Annotated[str | None, typer.Option(metavar="R,G,B", help="Then divide by these.")] = None,
    image: Annotated[str | None, typer.Option(metavar="NAME", help="The image input, if there are several.")] = None,
    expose: Annotated[list[str] | None, typer.Option(metavar="A,B", help="Return these tensors too.")] = None,
    softmax: Annotated[bool, typer.Option("--softmax", help="Return probabilities.")] = False,
    top_k: Annotated[int | None, typer.Option(metavar="K", help="Return the K best scores and labels.")] = None,
    axis: Annotated[int, typer.Option(metavar="N", help="The axis of the classes, for those two.")] = -1,
    nms: Annotated[str | None, typer.Option(metavar="yolov5|yolov8", help="Return a detector's final boxes.")] = None,
    iou_threshold: Annotated[float, typer.Option(metavar="X", help="For --nms: the overlap that suppresses.")] = 0.45,
    score_threshold: Annotated[float, typer.Option(metavar="X", help="For --nms: the score to exceed.")] = 0.25,
    max_detections: Annotated[int, typer.Option(metavar="N", help="For --nms: the most in one image.")] = 100,
    from_output: Annotated[
        str | None, typer.Option(metavar="NAME", help="The output to post-process, if there are several.")
    ] = None,
    rename: Annotated[
        list[str] | None, typer.Option(metavar="OLD=NEW", help="Rename an input or an output. Repeatable.")
    ] = None,
    metadata: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="Set an entry; KEY= removes it. Repeatable.")
    ] = None,
    verify: Verify = False,
    inputs: Samples = None,
    as_json: arguments.Json = False,
) -> None:
    """Add pre- and post-processing to a model, or change its inputs, outputs and metadata.

    The edits are made in the order of the options below.

    \b
    Examples:
      onnx-opt edit model.onnx -o photos.onnx --batch N --uint8 --channels-last \\
          --mean 0.485,0.456,0.406 --std 0.229,0.224,0.225 --softmax --top-k 5 --verify
      onnx-opt edit yolo.onnx -o boxes.onnx --uint8 --nms yolov8 --verify
      onnx-opt edit model.onnx -o named.onnx --rename input.1=image --expose pooled --metadata author=me
    """
    new_names = _pairs(rename, "--rename")
    entries = {key: value or None for key, value in _pairs(metadata, "--metadata").items()}
    factors = _numbers(scale, "--scale")
    factor = factors[0] if factors else None
    means = _numbers(mean, "--mean") or [0]
    deviations = _numbers(std, "--std") or [1]
    prepares = bool(uint8 or channels_last or bgr or scale or mean or std)
    processes = bool(softmax or top_k is not None or nms)
    if len(factors) > 1:
        raise typer.BadParameter("give one number", param_hint="--scale")
    if nms and (softmax or top_k is not None):
        raise typer.BadParameter("it cannot be combined with --softmax or --top-k", param_hint="--nms")
    for parameter, is_used in {
        "image": prepares,
        "axis": softmax or top_k is not None,
        "from_output": processes,
        **dict.fromkeys(("iou_threshold", "score_threshold", "max_detections"), nms),
    }.items():
        origin = context.get_parameter_source(parameter)
        if not is_used and origin and origin.name == "COMMANDLINE":
            flag = f"--{parameter.replace('_', '-')}"
            raise typer.BadParameter("the edit that it belongs to is not named; see --help", param_hint=flag)
    if not (batch or prepares or expose or processes or new_names or entries):
        raise typer.BadParameter("no edit is named; see --help")

    from onnx_opt.feeds.files import read_checked_feeds
    from onnx_opt.passes.surgery.postprocessing import raw_output
    from onnx_opt.rewriter.io.files import load, save
    from onnx_opt.surgery import edits
    from onnx_opt.surgery.batch import set_batch
    from onnx_opt.surgery.checking import check

    arguments.require_outputs(output, apart_from=[inputs])
    with progress("Editing") as step:
        result = load(model)
        checked = set_batch(result, arguments.parse_size(batch, "--batch"), verify=verify) if batch else []
        made: list[Edit] = []

        def apply(make: Callable[[Model], Edit]) -> None:
            made.append(make(made[-1].model if made else result))

        source = raw_output(result, from_output).name if processes else None
        if prepares:
            layout = {"uint8": uint8, "channels_last": channels_last, "bgr": bgr}
            apply(lambda each: edits.preprocess(each, image, scale=factor, mean=means, std=deviations, **layout))
        if expose:
            apply(lambda each: edits.expose(each, names(expose)))
        if softmax:
            apply(lambda each: edits.softmax(each, source, axis))
        if top_k is not None:
            apply(lambda each: edits.top_k(each, top_k, "probabilities" if softmax else source, axis))
        if nms:
            apply(lambda x: edits.nms(x, nms, source, iou=iou_threshold, score=score_threshold, most=max_detections))
        if new_names:
            apply(lambda each: edits.rename(each, new_names))
        if entries:
            apply(lambda each: edits.set_metadata(each, entries))
        result = made[-1].model if made else result
        feeds = read_checked_feeds(inputs, result) if inputs else None
        for each in made if verify else ():
            step(f"verifying {each.label}")
            # The inputs keep their places through every edit, though not their names.
            twins = {new.name: old.name for new, old in zip(result.graph.inputs, each.model.graph.inputs, strict=False)}
            checked.append(check(each, feeds and [{twins[name]: feed[name] for name in feed} for feed in feeds]))
        save(result, output)
    _report(result, output, checked, as_json=as_json)


def join(
    first: Annotated[Path, typer.Argument(metavar="FIRST", help="The model that runs first.", show_default=False)],
    second: Annotated[Path, typer.Argument(metavar="SECOND", help="The model that it feeds.", show_default=False)],
    output: arguments.OutputModel,
    connect: Annotated[
        list[str] | None,
        typer.Option(metavar="OUTPUT=INPUT", help="Repeatable. Default: those of one name, or the only two."),
    ] = None,
    verify: Verify = False,
    inputs: Samples = None,
    as_json: arguments.Json = False,
) -> None:
    """Join two models into one, in which the first one's outputs feed the second.

    \b
    Examples:
      onnx-opt join encoder.onnx head.onnx -o whole.onnx --verify
      onnx-opt join encoder.onnx head.onnx -o whole.onnx --connect last_hidden_state=features
    """
    pairs = _pairs(connect, "--connect")

    from onnx_opt.feeds.files import read_checked_feeds
    from onnx_opt.rewriter.io.files import load, save
    from onnx_opt.surgery import edits
    from onnx_opt.surgery.checking import check

    arguments.require_outputs(output, apart_from=[inputs])
    with progress("Joining"):
        made = edits.join(load(first), load(second), pairs)
        feeds = read_checked_feeds(inputs, made.model) if inputs else None
        checked = [check(made, feeds)] if verify else []
        save(made.model, output)
    _report(made.model, output, checked, as_json=as_json)


def _pairs(values: Iterable[str] | None, flag: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for value in values or ():
        key, sign, rest = value.partition("=")
        if not key or not sign:
            raise typer.BadParameter(f"{value!r} is not A=B", param_hint=flag)
        if pairs.setdefault(key, rest) != rest:
            raise typer.BadParameter(f"{key!r} is given twice", param_hint=flag)
    return pairs


def _numbers(text: str | None, flag: str) -> list[float]:
    """Takes 1/255 too, and a list as Python prints it."""
    parts = (text or "").strip("[]() ").replace(",", " ").split()
    try:
        return [float(Fraction(part)) if "/" in part else float(part) for part in parts]
    except (ValueError, ArithmeticError):
        raise typer.BadParameter(f"{text!r} is not a number or a list of them", param_hint=flag) from None


def _report(model: Model, path: Path, checked: list[Checked], *, as_json: bool) -> None:
    from onnx_opt.feeds.signature import describe
    from onnx_opt.passes.surgery.interface import required_inputs

    sides = {"inputs": required_inputs(model), "outputs": model.graph.outputs}
    described = {side: [describe(t.name, t, t.dtype) for t in tensors] for side, tensors in sides.items()}
    if as_json:
        interface = {side: list(map(asdict, entries)) for side, entries in described.items()}
        print_json({"output": str(path), **interface, "verification": list(map(asdict, checked))})
        return
    rows = [
        (
            side[:-1],
            entry.name,
            entry.type,
            f"[{', '.join('?' if size is None else str(size) for size in entry.shape)}]",
        )
        for side, entries in described.items()
        for entry in entries
    ]
    print_table(("", "Name", "Type", "Shape"), rows)
    for each in checked:
        say(f"Verified {each.edit} with {each.engine} on {each.feeds} feed(s): error {each.error:.1e}.")
    say(f"Wrote {path}")
