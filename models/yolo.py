"""An anchor-free detector."""

import numpy as np

from models.layers import batch_norm, conv, image_input, pool, silu, upsample
from models.net import Example, Net, Value

_CLASSES = 5
_BINS = 8


def yolo() -> Example:
    """A YOLO detector that decodes boxes on grids made by Range. Sides must be multiples of 16."""
    net = Net("yolo")
    x = _layer(_layer(image_input(net), 8, 3, stride=2), 16, 3, stride=2)
    fine = _split_block(_layer(x, 16, 3, stride=2), 16)
    coarse = _pyramid_pool(_split_block(_layer(fine, 32, 3, stride=2), 32))
    fine = _split_block(net.concat([upsample(coarse), fine]), 16)
    coarse = _split_block(net.concat([_layer(fine, 16, 3, stride=2), coarse]), 32)
    detections = net.concat([_detect(fine, 8.0), _detect(coarse, 16.0)], axis=2)
    net.output("boxes", detections.slice(1, 0, 4), np.float32, ["batch", 4, "cells"])
    net.output("scores", detections.slice(1, 4, 4 + _CLASSES), np.float32, ["batch", _CLASSES, "cells"])
    return net.example({"image": net.random(1, 3, 64, 64)}, {"image": net.random(2, 3, 48, 96)})


def _layer(x: Value, width: int, kernel: int = 1, *, stride: int = 1) -> Value:
    return silu(batch_norm(conv(x, width, kernel, stride=stride)))


def _split_block(x: Value, width: int) -> Value:
    half = width // 2
    kept, worked = (part.with_width(half) for part in x.net.ops("Split", _layer(x, width), outputs=2, axis=1))
    return _layer(x.net.concat([kept, worked, worked + _layer(_layer(worked, half, 3), half, 3)]), width)


def _pyramid_pool(x: Value) -> Value:
    levels = [_layer(x, x.width // 2)]
    for _ in range(3):
        levels.append(pool(levels[-1], "MaxPool", 5))
    return _layer(x.net.concat(levels), x.width)


def _detect(x: Value, stride: float) -> Value:
    """Each cell's corners and class scores. A side's distance is the mean of a distribution over bins."""
    bins = conv(_layer(x, 16, 3), 4 * _BINS).reshape(0, 4, _BINS, -1).op("Softmax", axis=2)
    distances = bins.transpose(0, 2, 1, 3).op("Conv", np.arange(_BINS, dtype=np.float32).reshape(1, -1, 1, 1))
    distances = distances.reshape(0, 4, -1)
    centres = _cell_centres(x)
    corners = x.net.concat([centres - distances.slice(1, 0, 2), centres + distances.slice(1, 2, 4)]) * stride
    return x.net.concat([corners, conv(_layer(x, 16, 3), _CLASSES).reshape(0, _CLASSES, -1).op("Sigmoid")])


def _cell_centres(x: Value) -> Value:
    rows, columns = (x.net.op("Range", 0, x.size(axis), 1).cast(np.float32) + 0.5 for axis in (2, 3))
    grid = x.op("Shape", start=2)
    return x.net.concat([axis.op("Expand", grid).reshape(1, 1, -1) for axis in (columns, rows.reshape(-1, 1))])
