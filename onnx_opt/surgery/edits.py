"""Each edit, together with a statement of what the edited model should compute."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from onnx_opt.passes.surgery import joining, naming, postprocessing, preprocessing
from onnx_opt.passes.surgery.interface import cut
from onnx_opt.passes.surgery.postprocessing import HEAD_INPUT
from onnx_opt.rewriter import Model, Tensor
from onnx_opt.rewriter.errors import InputError
from onnx_opt.rewriter.ir.dtypes import Array
from onnx_opt.surgery import meanings
from onnx_opt.surgery.checking import Edit, Judge, Values
from onnx_opt.verification.engines import Feed

# Stand in for the sizes of a detector's output that are not fixed.
_BATCH = 2
_FREE_SIZE = 300


def preprocess(
    model: Model,
    name: str | None,
    *,
    uint8: bool,
    channels_last: bool,
    bgr: bool,
    scale: float | None,
    mean: Sequence[float] | float,
    std: Sequence[float] | float,
) -> Edit:
    means = _numbers(mean, "mean")
    deviations = _numbers(std, "deviation")
    if scale is None and uint8 and max(*means, *deviations) > 1:
        raise InputError(
            "a mean or deviation above 1 looks meant for pixels from 0 to 255, but these are scaled to 1 first; "
            "give the scale 1 if so, and else 1/255"
        )
    if scale is None:
        scale = 1 / 255 if uint8 else 1
    steps = preprocessing.plan_steps(
        model, name, uint8=uint8, channels_last=channels_last, bgr=bgr, scale=scale, mean=means, std=deviations
    )
    image = steps.target.name
    piece = preprocessing.as_model(model, steps)

    def expect(judge: Judge, feed: Feed) -> Values:
        meant = meanings.preprocess(
            feed[image], steps.axis, channels_last=channels_last, bgr=bgr, scale=scale, mean=means, std=deviations
        )
        (prepared,) = judge.confirm(piece, feed, {piece.graph.outputs[0].name: meant}).values()
        return judge.run(model, {**feed, image: prepared})

    taken_in, left = preprocessing.folded(model, steps)
    unfolded = preprocessing.prepended(model, steps)
    if left is steps:
        return Edit("preprocessing", unfolded, expect)
    return Edit("preprocessing", preprocessing.prepended(taken_in, left), expect, unfolded)


def softmax(model: Model, output: str | None, axis: int) -> Edit:
    source = postprocessing.raw_output(model, output)
    head = postprocessing.softmax_head(model, source, axis)
    return _with_head("softmax", model, source, head, functools.partial(meanings.softmax, axis=axis))


def top_k(model: Model, k: int, output: str | None, axis: int) -> Edit:
    source = postprocessing.raw_output(model, output)
    head = postprocessing.top_k_head(model, source, k, axis)
    return _with_head("top-k", model, source, head, functools.partial(meanings.top_k, k=k, axis=axis))


def nms(model: Model, layout: str, output: str | None, *, iou: float, score: float, most: int) -> Edit:
    source = postprocessing.raw_output(model, output)
    head = postprocessing.nms_head(model, source, layout, iou=iou, score=score, most=most)
    meaning = functools.partial(meanings.nms, layout=layout, iou=iou, score=score, most=most)
    sizes = zip(joining.known_shape(source) or (), (_BATCH, _FREE_SIZE, _FREE_SIZE), strict=True)
    shape = [size if isinstance(size, int) else stand_in for size, stand_in in sizes]
    crowd = meanings.crowded_detections(shape, layout).astype(source.dtype)
    return _with_head("NMS", model, source, head, meaning, [crowd])


def rename(model: Model, names: Mapping[str, str]) -> Edit:
    result = model.copy()
    naming.rename(result, names)
    old_names = {new: old for old, new in names.items()}

    def expect(judge: Judge, feed: Feed) -> Values:
        outputs = judge.run(model, {old_names.get(name, name): value for name, value in feed.items()})
        return {names.get(name, name): value for name, value in outputs.items()}

    return Edit("renaming", result, expect)


def expose(model: Model, names: Sequence[str]) -> Edit:
    if isinstance(names, str):
        raise InputError(f"expected a list, not a single name; pass [{names!r}]")
    result = model.copy()
    naming.expose(result, names)
    part = model.copy()
    cut(part, [], names)
    return Edit("exposing", result, lambda judge, feed: judge.run(model, feed) | judge.run(part, feed))


def set_metadata(model: Model, entries: Mapping[str, str | None]) -> Edit:
    result = model.copy()
    naming.set_metadata(result, entries)
    return Edit("metadata", result, lambda judge, feed: judge.run(model, feed))


def join(first: Model, second: Model, connect: Mapping[str, str]) -> Edit:
    sources = joining.connections(first, second, connect)

    def expect(judge: Judge, feed: Feed) -> Values:
        middle = judge.run(first, feed)
        passed_on = {name: middle[source] for name, source in sources.items()}
        kept = {name: value for name, value in middle.items() if name not in sources.values()}
        return kept | judge.run(second, {**feed, **passed_on})

    return Edit("joining", joining.joined(first, second, sources), expect)


def _with_head(
    label: str,
    model: Model,
    source: Tensor,
    head: Model,
    meaning: Callable[[Array], Values],
    more: Sequence[Array] = (),
) -> Edit:
    """`more` are values of `source` on which the head is tried by itself."""
    untried = list(more)

    def expect(judge: Judge, feed: Feed) -> Values:
        while untried:
            raw = untried.pop()
            judge.confirm(head, {HEAD_INPUT: raw}, meaning(raw))
        outputs = judge.run(model, feed)
        raw = outputs.pop(source.name)
        return outputs | meaning(raw)

    return Edit(label, postprocessing.appended(model, source, head), expect)


def _numbers(values: Sequence[float] | float, kind: str) -> list[float]:
    array = np.ravel(values)
    if array.dtype.kind not in "iuf" or not array.size:
        raise InputError(f"{values!r} is no {kind}; give a number, or one for each channel")
    return list(map(float, array))
