"""An encoder whose residual stream passes float16's range, as T5's does."""

import numpy as np

from models.net import Example, Feed, Net, Value

END = 1
"""The token that ends each text. Only it causes the large values, so random tokens rarely show them."""

_VOCABULARY = 1000
_WIDTH = 64
_HIDDEN = 128
_HEADS = 4
_BLOCKS = 3


def t5() -> Example:
    """RMS norms, unscaled attention and gated MLPs. The second block adds about 200,000 to one channel of `END`."""
    net = Net("t5")
    tokens = net.input("input_ids", np.int64, ["batch", "length"])
    mask = net.input("attention_mask", np.int64, ["batch", "length"])
    bias = mask.cast(np.bool_).op("Unsqueeze", [1, 2]).op("Where", 0.0, float(np.finfo(np.float32).min))
    table = net.random(_VOCABULARY, _WIDTH)
    table[:, 0] = 0
    table[END, 0] = 30
    x = net.op("Gather", table, tokens).with_width(_WIDTH)
    for block in range(_BLOCKS):
        x += _attention(_rms_norm(x), bias)
        x += _mlp(_rms_norm(x), has_outlier=block == 1)
    net.output("hidden", _rms_norm(x), np.float32, ["batch", "length", _WIDTH])
    return net.example(_feed(net, [7]), _feed(net, [12, 5, 9]))


def _feed(net: Net, lengths: list[int]) -> Feed:
    ends = np.array(lengths)[:, None] - 1
    positions = np.arange(max(lengths))
    tokens = np.where(positions == ends, END, net.rng.integers(END + 1, _VOCABULARY, (len(lengths), max(lengths))))
    mask = (positions <= ends).astype(np.int64)
    return {"input_ids": tokens * mask, "attention_mask": mask}


def _rms_norm(x: Value) -> Value:
    root = (x.op("Pow", 2.0).op("ReduceMean", axes=[-1]) + 1e-6).op("Sqrt")
    return x * x.net.op("Div", 1.0, root) * x.net.random(_WIDTH, spread=0.1, mean=1)


def _attention(x: Value, bias: Value) -> Value:
    queries, keys, values = (
        (x @ x.net.random(_WIDTH, _WIDTH, spread=spread)).reshape(0, 0, _HEADS, -1).transpose(0, 2, 1, 3)
        for spread in (0.03, 0.12, 0.12)
    )
    weights = (queries @ keys.transpose(0, 1, 3, 2) + bias).op("Softmax", axis=-1)
    mixed = (weights @ values).transpose(0, 2, 1, 3).reshape(0, 0, _WIDTH)
    projection = x.net.random(_WIDTH, _WIDTH, spread=0.1)
    projection[:, 0] = 0
    return mixed @ projection


def _mlp(x: Value, *, has_outlier: bool) -> Value:
    gate, up = (x.net.random(_WIDTH, _HIDDEN, spread=_WIDTH**-0.5) for _ in range(2))
    down = x.net.random(_HIDDEN, _WIDTH, spread=_HIDDEN**-0.5)
    down[:, 0] = 0
    if has_outlier:
        for weight in gate, up:
            weight[:, 0] = 0
            weight[0, 0] = 6
        down[0, 0] = 100
    return ((x @ gate).op("Relu") * (x @ up)) @ down
