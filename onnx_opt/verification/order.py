"""The same detections in another order."""

from __future__ import annotations

import numpy as np

from onnx_opt.rewriter import Model, Tensor
from onnx_opt.rewriter.ir.dtypes import STRING, Array
from onnx_opt.verification.engines import Outputs

_MOST_ROWS = 4096


def unordered_outputs(model: Model) -> list[str]:
    """The outputs that hold what NonMaxSuppression or an unsorted TopK selected, whose order carries no meaning."""
    selected: set[Tensor] = set()
    for node in model.graph.nodes:
        inside = (node, *(inner for graph in node.subgraphs() for inner in graph.walk()))
        selects = any(n.is_op("NonMaxSuppression") or (n.is_op("TopK") and n.attrs.get("sorted") == 0) for n in inside)
        if selects or (selected and any(tensor in selected for tensor in node.reads())):
            selected.update(node.outputs)
    return [tensor.name for tensor in model.graph.outputs if tensor in selected]


def reorderings(actual: Outputs, expected: Outputs, names: list[str], wrong: list[str]) -> list[Outputs]:
    """`actual` with its rows matched to the expected ones, for each axis that may list the detections.

    All outputs with that many rows move together, so a box must still come with its own score and class.
    """
    arrays = [
        name
        for name in names
        if all(isinstance(each[name], np.ndarray) and each[name].dtype != STRING for each in (actual, expected))
        and actual[name].shape == expected[name].shape
    ]
    if wrong[0] not in arrays:
        return []
    results = []
    for axis in range(min(expected[wrong[0]].ndim, 2)):
        lead = expected[wrong[0]].shape[: axis + 1]
        group = [name for name in arrays if expected[name].shape[: axis + 1] == lead]
        if 1 < lead[-1] <= _MOST_ROWS:
            ours, theirs = _rows(actual, expected, group, lead)
            order = np.array(list(map(_matching, ours, theirs))).reshape(lead)
            index = order if axis == 0 else (np.arange(lead[0])[:, None], order)
            results.append(actual | {name: actual[name][index] for name in group})
    return results


def _rows(actual: Outputs, expected: Outputs, group: list[str], lead: tuple[int, ...]) -> tuple[Array, Array]:
    """Both sides as [images, detections, columns], with each column on a scale of 1."""
    images = lead[0] if len(lead) > 1 else 1
    ours, theirs = (
        np.nan_to_num(
            np.concatenate([side[name].reshape(images, lead[-1], -1).astype(np.float32) for name in group], 2)
        )
        for side in (actual, expected)
    )
    scale = np.maximum(np.abs(theirs).max((0, 1)), 1e-30)
    return ours / scale, theirs / scale


def _matching(ours: Array, theirs: Array) -> list[int]:
    """For each expected row, the nearest of ours that is still free."""
    taken = np.zeros(len(ours), bool)
    order = []
    for row in theirs:
        nearest = int(np.where(taken, np.inf, np.abs(ours - row).sum(1)).argmin())
        nearest = nearest if not taken[nearest] else int(taken.argmin())
        taken[nearest] = True
        order.append(nearest)
    return order
