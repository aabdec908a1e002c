"""Reads a detector's outputs as detections, and matches two sets of them in any order."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnx_opt.quantization.checking.outputs import Nature, Output
from onnx_opt.rewriter.ir.dtypes import Array

_LEAST_OVERLAP = 0.5
_WIDEST_ROW = 7
# Of a detector that does not select by itself, the candidates that count: the best few, down to half the best score.
_MOST_CANDIDATES = 100
# A candidate that only just counted is still found if its score fell a little.
_SCORE_ALLOWANCE = 0.8


@dataclass(frozen=True)
class Matches:
    """Rows of the float model's detections and of the quantized model's, counted over all images of a feed."""

    wanted: int
    first: Array
    second: Array


@dataclass(frozen=True)
class _Detections:
    rows: Array
    images: Array
    corners: Array
    labels: Array
    """[detections, any]: whole numbers that must be equal, such as the class."""


@dataclass(frozen=True)
class SelectingDetector:
    """Its outputs have one row for each detection that it chose."""

    boxes: Output
    aligned: tuple[Output, ...]
    """The outputs that have the same rows, the boxes among them."""

    @staticmethod
    def find(outputs: Sequence[Output], values: Sequence[Any]) -> SelectingDetector | None:
        selected = [each for each in outputs if each.is_selected and each.nature is not Nature.UNCOMPARED]
        for boxes in sorted(selected, key=lambda each: "box" not in each.name.lower()):
            y = values[boxes.position]
            if boxes.nature is Nature.VALUES and _holds_boxes(boxes.name, y):
                aligned = [each for each in selected if values[each.position].shape[: y.ndim - 1] == y.shape[:-1]]
                return SelectingDetector(boxes, tuple(aligned))
        return None

    def rows(self, output: Output, values: Sequence[Any]) -> Array:
        """The output with its rows along one axis."""
        y, leading = values[output.position], values[self.boxes.position].ndim - 1
        return np.asarray(y.reshape(int(np.prod(y.shape[:leading])), *y.shape[leading:]))

    def match(self, want: Sequence[Any], got: Sequence[Any]) -> Matches:
        table = self._table(want)
        start = _box_column(table[:, : want[self.boxes.position].shape[-1]])
        is_label = (table == np.rint(table)).all(0)
        is_label[start : start + 4] = False
        # A score of exactly 1 is no label.
        is_label &= (self._table(got) == np.rint(self._table(got))).all(0)
        as_corners = _are_corners(table[:, start : start + 4])

        def detections(values: Sequence[Any]) -> _Detections:
            rows, shape = self._table(values), values[self.boxes.position].shape
            corners = _corners(rows[:, start : start + 4], as_corners)
            real = np.flatnonzero(_areas(corners) > 0)
            images = real // shape[1] if len(shape) == 3 else np.zeros_like(real)
            return _Detections(real, images, corners[real], rows[real][:, is_label])

        return _match(detections(want), detections(got))

    def _table(self, values: Sequence[Any]) -> Array:
        """The boxes' columns, and then each other output that has one number in a row."""
        others = [self.rows(each, values) for each in self.aligned if each is not self.boxes]
        columns = [self.rows(self.boxes, values), *(y.reshape(-1, 1) for y in others if np.prod(y.shape[1:]) == 1)]
        return np.concatenate([each.astype(np.float64) for each in columns], 1)


@dataclass(frozen=True)
class DenseDetector:
    """It gives a box and class probabilities for every anchor, as two outputs or as two parts of one."""

    boxes: tuple[Output, int]
    scores: tuple[Output, int]
    axis: int
    """That of the four coordinates and of the classes."""

    @staticmethod
    def find(outputs: Sequence[Output], values: Sequence[Any]) -> DenseDetector | None:
        parts = {
            (output, index): part
            for output in outputs
            if output.nature is Nature.VALUES and values[output.position].ndim == 3
            for index, part in enumerate(output.parts(values[output.position]))
        }
        for boxes, box_values in parts.items():
            named = "box" in boxes[0].name.lower() or bool(boxes[0].cuts)
            for axis in (2, 1) if named else ():
                for scores, y in parts.items():
                    fits = box_values.shape[axis] == 4 and y.shape[3 - axis] == box_values.shape[3 - axis]
                    if fits and scores != boxes and y.size and y.min() >= 0 and y.max() <= 1:
                        return DenseDetector(boxes, scores, axis)
        return None

    def match(self, want: Sequence[Any], got: Sequence[Any]) -> Matches:
        best = self._read(self.scores, want).max(2)
        least = np.maximum(np.sort(best, 1)[:, -_MOST_CANDIDATES:][:, :1], best.max(initial=0) / 2)
        as_corners = _are_corners(self._read(self.boxes, want).reshape(-1, 4))

        def detections(values: Sequence[Any], allowance: float, most: int) -> _Detections:
            scores = self._read(self.scores, values)
            best = scores.max(2)
            ranks = np.argsort(np.argsort(-best, 1), 1)
            images, anchors = np.nonzero((best >= least * allowance) & (best > 0) & (ranks < most))
            corners = _corners(self._read(self.boxes, values)[images, anchors], as_corners)
            return _Detections(anchors, images, corners, scores[images, anchors].argmax(1)[:, None])

        return _match(detections(want, 1, _MOST_CANDIDATES), detections(got, _SCORE_ALLOWANCE, 4 * _MOST_CANDIDATES))

    def _read(self, source: tuple[Output, int], values: Sequence[Any]) -> Array:
        output, index = source
        return np.moveaxis(output.parts(values[output.position])[index], self.axis, 2).astype(np.float64)


def _match(want: _Detections, got: _Detections) -> Matches:
    """Each wanted detection takes the free one of its image and label that overlaps it most."""
    free, areas, pairs = np.ones(len(got.rows), bool), _areas(got.corners), []
    for row, image, box, label in zip(want.rows, want.images, want.corners, want.labels, strict=True):
        shared = np.concatenate([np.maximum(box[:2], got.corners[:, :2]), np.minimum(box[2:], got.corners[:, 2:])], 1)
        common = _areas(shared)
        overlaps = np.nan_to_num(common / np.maximum(_areas(box[None]) + areas - common, 1e-30))
        overlaps *= free & (got.images == image) & (got.labels == label).all(1)
        if overlaps.max(initial=0) >= _LEAST_OVERLAP:
            free[overlaps.argmax()] = False
            pairs.append((row, got.rows[overlaps.argmax()]))
    first, second = np.array(pairs, np.int64).reshape(-1, 2).T
    return Matches(len(want.rows), first, second)


def _holds_boxes(name: str, y: Array) -> bool:
    """By its name or by valid corners, since a classifier's five best scores have such a shape too."""
    if y.ndim not in (2, 3) or not 4 <= y.shape[-1] <= _WIDEST_ROW:
        return False
    rows = y.reshape(-1, y.shape[-1])
    if any(word in name.lower() for word in ("box", "det")) or not len(rows):
        return True
    is_sorted = bool((np.diff(rows) >= 0).all()) and y.ndim == 2 and rows.shape[1] > 4
    return not is_sorted and any(_are_corners(rows[:, start : start + 4]) for start in range(rows.shape[1] - 3))


def _box_column(rows: Array) -> int:
    """Where the four coordinates start among an image's number, a class and a score: where they span the most."""
    starts = [start for start in range(rows.shape[1] - 3) if _are_corners(rows[:, start : start + 4])]
    return max(starts, key=lambda start: float(_areas(rows[:, start : start + 4]).sum()), default=0)


def _are_corners(boxes: Array) -> bool:
    return bool((boxes[:, 2:] >= boxes[:, :2]).all())


def _corners(boxes: Array, as_corners: bool) -> Array:
    """Boxes that are not two corners are a centre and a size."""
    if as_corners:
        return boxes
    return np.concatenate([boxes[:, :2] - np.abs(boxes[:, 2:]) / 2, boxes[:, :2] + np.abs(boxes[:, 2:]) / 2], 1)


def _areas(corners: Array) -> Array:
    return np.asarray(np.maximum(corners[:, 2:] - corners[:, :2], 0).prod(1))
