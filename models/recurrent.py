"""Recurrent language models, whose states are inputs and outputs."""

import numpy as np

from models.layers import dense
from models.net import Example, Net

_VOCABULARY = 100
_WIDTH = 24
_LAYERS = 2


def lstm() -> Example:
    """A two-layer LSTM language model."""
    return _language_model("LSTM", gates=4, states=("hidden", "cell"))


def gru() -> Example:
    """A two-layer GRU language model, in PyTorch's variant."""
    return _language_model("GRU", gates=3, states=("hidden",), linear_before_reset=1)


def _language_model(op: str, *, gates: int, states: tuple[str, ...], **attributes: int) -> Example:
    net = Net(op.lower())
    state_shape: list[int | str] = [_LAYERS, "batch", _WIDTH]
    tokens = net.input("tokens", np.int64, ["batch", "length"])
    initial = [net.input(name, np.float32, state_shape) for name in states]
    x = net.op("Gather", net.random(_VOCABULARY, _WIDTH), tokens).transpose(1, 0, 2)
    finals = []
    for layer in range(_LAYERS):
        weights = [net.random(1, gates * _WIDTH, _WIDTH, spread=_WIDTH**-0.5) for _ in range(2)]
        bias = net.random(1, 2 * gates * _WIDTH, spread=0.1)
        starts = [s.slice(0, layer, layer + 1) for s in initial]
        steps, *final = net.ops(
            op, x, *weights, bias, None, *starts, outputs=1 + len(states), hidden_size=_WIDTH, **attributes
        )
        x = steps.op("Squeeze", [1]).with_width(_WIDTH)
        finals.append(final)
    net.output("logits", dense(x.transpose(1, 0, 2), _VOCABULARY), np.float32, ["batch", "length", _VOCABULARY])
    for name, layers in zip(states, zip(*finals, strict=True), strict=True):
        net.output(f"next_{name}", net.concat(layers, axis=0), np.float32, state_shape)
    feeds = [
        {"tokens": net.rng.integers(0, _VOCABULARY, (batch, length))}
        | {name: net.random(_LAYERS, batch, _WIDTH, spread=0.5) for name in states}
        for batch, length in ((1, 5), (3, 12))
    ]
    return net.example(*feeds)
