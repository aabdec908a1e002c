"""A recommender."""

import numpy as np

from models.layers import dense
from models.net import Example, Net

_TABLE_ROWS = (1000, 40, 300, 7)
_DENSE_FEATURES = 13
_WIDTH = 16


def dlrm() -> Example:
    """DLRM: summed embedding bags and an MLP's features, whose pairwise products feed a second MLP."""
    net = Net("dlrm")
    numbers = net.input("dense", np.float32, ["batch", _DENSE_FEATURES], width=_DENSE_FEATURES)
    bottom = dense(dense(numbers, 32).op("Relu"), _WIDTH).op("Relu")
    features = [bottom.op("Unsqueeze", [1])]
    for index, rows in enumerate(_TABLE_ROWS):
        bag = net.input(f"sparse_{index}", np.int64, ["batch", f"bag_{index}"])
        features.append(net.op("Gather", net.random(rows, _WIDTH, spread=0.2), bag).op("ReduceSum", [1]))
    stacked = net.concat(features)
    pairs = np.flatnonzero(np.tri(len(features), k=-1))
    products = (stacked @ stacked.transpose(0, 2, 1)).op("Flatten").op("Gather", pairs, axis=1)
    top = dense(net.concat([bottom, products.with_width(len(pairs))]), 32).op("Relu")
    net.output("click", dense(top, 1).op("Sigmoid"), np.float32, ["batch", 1])
    feeds = [
        {"dense": net.random(batch, _DENSE_FEATURES)}
        | {f"sparse_{i}": net.rng.integers(0, rows, (batch, bag + i)) for i, rows in enumerate(_TABLE_ROWS)}
        for batch, bag in ((4, 1), (19, 3))
    ]
    return net.example(*feeds)
