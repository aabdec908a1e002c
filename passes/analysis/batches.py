"""Where the batch lies in each tensor of a model that was exported at a fixed batch size."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from onnx_opt.rewriter import Node, Tensor
from onnx_opt.rewriter.ir import dims
from onnx_opt.rewriter.ir.dims import Dim, Shape
from onnx_opt.rewriter.patterns import attribute

_BATCH_NAME = re.compile(r"n|b|bs|.*batch.*", re.IGNORECASE)
_OTHER_NAME = re.compile(r"[tslhw]|.*(seq|time|len|frame|sample|step|token|height|width).*", re.IGNORECASE)
# They work along their `axis`.
_ALONG_AXIS = (
    *("Softmax", "LogSoftmax", "Hardmax", "LpNormalization", "TopK", "Concat", "Split"),
    *("Gather", "GatherElements", "ScatterElements", "Scatter", "Compress"),
)
_FROM_AXIS_ON = ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
_NEED_IT_FIRST = (
    *("Conv", "ConvTranspose", "ConvInteger", "QLinearConv", "MaxPool", "AveragePool", "LpPool", "LRN"),
    *("InstanceNormalization", "GroupNormalization", "Attention", "GridSample"),
)
RECURRENT = ("LSTM", "GRU", "RNN")


class Place(NamedTuple):
    """The batch is a factor of this axis. `outer` is the size of the factors that come before it there."""

    axis: int
    outer: Dim = 1


def is_batch_axis(axis: int, name: str) -> bool:
    """Whether a user who gives this axis this name means a batch, whose rows do not affect one another."""
    return _BATCH_NAME.fullmatch(name) is not None or (axis == 0 and _OTHER_NAME.fullmatch(name) is None)


def places_after_view(source: Shape, place: Place, target: Shape, batch: int) -> list[Place]:
    """Where the batch can lie once `source` is reshaped to `target`, the likeliest first.

    At a batch of 1 there are several ways. An axis of its own is likelier than a shared one, and the last axis,
    which holds the features, is the least likely.
    """
    before = dims.volume(source[: place.axis]) * place.outer
    ends = [dims.volume(target[:axis]) for axis in range(len(target) + 1)]
    found = []
    for axis in range(len(target)):
        outer = dims.exact_quotient(before, ends[axis])
        if outer is not None and dims.exact_quotient(ends[axis + 1], before * batch) is not None:
            found.append(Place(axis, outer))

    def unlikeliness(each: Place) -> tuple[bool, ...]:
        stays = each.axis == place.axis and source[: place.axis + 1] == target[: place.axis + 1]
        return target[each.axis] != batch, not stays, each.axis == len(target) - 1, each.outer != 1

    return sorted(found, key=unlikeliness)


def mixes_rows(node: Node, places: Mapping[Tensor, Place]) -> bool:
    """Whether the node works along the batch, in a way that the shape of its result need not show."""
    x = node.inputs[0]
    if node.domain or x not in places or not x.shape:
        return False
    axis = places[x].axis
    rank = len(x.shape)
    is_old_softmax = node.op in _ALONG_AXIS[:3] and node.opset < 13
    if node.op in _FROM_AXIS_ON or is_old_softmax:
        return bool(axis >= node.attrs.get("axis", 1 if is_old_softmax else -1) % rank)
    if node.op in _ALONG_AXIS:
        return bool(axis == (attribute(node, "axis") or 0) % rank)
    if node.op in ("CumSum", "CumProd", "DFT"):
        along = node.input(2 if node.op == "DFT" else 1)
        known = along.info.array.item() if along and along.info.is_constant else node.attrs.get("axis", -2)
        return bool(axis == known % rank)
    if node.op in RECURRENT:
        return bool(axis != 1 - node.attrs.get("layout", 0))
    if node.op in _NEED_IT_FIRST:
        return axis != 0
    if node.op == "MeanVarianceNormalization":
        return axis in [each % rank for each in node.attrs.get("axes", (0, 2, 3))]
    if node.op == "Trilu":
        return axis >= rank - 2
    return node.op == "ScatterND" or (node.op == "GatherND" and axis >= node.attrs.get("batch_dims", 0))


def changed_axes(old: Sequence[Dim], new: Sequence[Dim]) -> list[int]:
    """The axes whose size differs, leaving out those that inference knows in neither shape."""
    return [axis for axis, (a, b) in enumerate(zip(old, new, strict=True)) if a != b and not is_unknown(a)]


def is_unknown(size: Dim) -> bool:
    return dims.vagueness(size)[0] >= 0
