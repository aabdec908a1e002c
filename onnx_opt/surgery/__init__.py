"""The edits that prepare a model for deployment. Each returns a copy.

With `verify=True` the copy is compared with what the edit should mean, and a difference raises MismatchError.
`feeds` are sample inputs for that, as the copy takes them. By default they are generated.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from onnx_opt.rewriter import Model
from onnx_opt.rewriter.io.files import ModelSource, load
from onnx_opt.surgery import edits
from onnx_opt.surgery.checking import Edit, check
from onnx_opt.verification.engines import Feed

__all__ = ["expose", "join", "nms", "preprocess", "rename", "set_metadata", "softmax", "top_k"]

_Feeds: TypeAlias = Iterable[Feed] | None


def preprocess(
    model: ModelSource,
    *,
    input: str | None = None,
    uint8: bool = False,
    channels_last: bool = False,
    bgr: bool = False,
    scale: float | None = None,
    mean: Sequence[float] | float = 0,
    std: Sequence[float] | float = 1,
    verify: bool = False,
    feeds: _Feeds = None,
) -> Model:
    """Make an image input take pixels, from which the graph computes `(pixels * scale - mean) / std`.

    input: its name, if the model has several images.
    uint8, channels_last, bgr: the pixels are bytes; have their channels last; have them in the reverse order.
    scale: by default 1/255 with `uint8`, and else 1.
    mean, std: one number, or one for each channel in the model's order.
    """
    edit = edits.preprocess(
        load(model), input, uint8=uint8, channels_last=channels_last, bgr=bgr, scale=scale, mean=mean, std=std
    )
    return _result(edit, verify, feeds)


def softmax(
    model: ModelSource, *, output: str | None = None, axis: int = -1, verify: bool = False, feeds: _Feeds = None
) -> Model:
    """Replace an output by its softmax, named "probabilities"."""
    return _result(edits.softmax(load(model), output, axis), verify, feeds)


def top_k(
    model: ModelSource, k: int, *, output: str | None = None, axis: int = -1, verify: bool = False, feeds: _Feeds = None
) -> Model:
    """Replace an output by its `k` largest values and their places, named "scores" and "labels"."""
    return _result(edits.top_k(load(model), k, output, axis), verify, feeds)


def nms(
    model: ModelSource,
    layout: str,
    *,
    output: str | None = None,
    iou_threshold: float = 0.45,
    score_threshold: float = 0.25,
    max_detections: int = 100,
    verify: bool = False,
    feeds: _Feeds = None,
) -> Model:
    """Replace a detector's output by "boxes", "scores" and "labels", padded to `max_detections`, and their "counts".

    layout: "yolov8" for [batch, 4 + classes, boxes], or "yolov5" for [batch, boxes, 5 + classes].
    """
    edit = edits.nms(load(model), layout, output, iou=iou_threshold, score=score_threshold, most=max_detections)
    return _result(edit, verify, feeds)


def rename(model: ModelSource, names: Mapping[str, str], *, verify: bool = False, feeds: _Feeds = None) -> Model:
    """Give inputs and outputs new names. `names` maps the old to the new."""
    return _result(edits.rename(load(model), names), verify, feeds)


def expose(model: ModelSource, tensors: Sequence[str], *, verify: bool = False, feeds: _Feeds = None) -> Model:
    """Return these tensors too, after the present outputs."""
    return _result(edits.expose(load(model), tensors), verify, feeds)


def set_metadata(
    model: ModelSource, entries: Mapping[str, str | None], *, verify: bool = False, feeds: _Feeds = None
) -> Model:
    """Add or replace entries of the model's metadata. None removes one."""
    return _result(edits.set_metadata(load(model), entries), verify, feeds)


def join(
    first: ModelSource,
    second: ModelSource,
    *,
    connect: Mapping[str, str] | None = None,
    verify: bool = False,
    feeds: _Feeds = None,
) -> Model:
    """One model that runs `first` and feeds its outputs to `second`.

    connect: the input of `second` that each output feeds. By default those of one name, or the only two.
    """
    return _result(edits.join(load(first), load(second), connect or {}), verify, feeds)


def _result(edit: Edit, verify: bool, feeds: _Feeds) -> Model:
    if verify:
        check(edit, feeds)
    return edit.model
