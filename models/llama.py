"""A Llama-style decoder with a key/value cache."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from models.layers import silu
from models.net import Array, Example, Feed, Net, Value

_ROTARY_BASE = 10_000


@dataclass(frozen=True, kw_only=True)
class LlamaSize:
    layers: int = 2
    width: int = 64
    heads: int = 4
    cached_heads: int = 2
    mlp_width: int = 176
    vocabulary: int = 256

    @property
    def head_width(self) -> int:
        return self.width // self.heads

    @property
    def cache_slots(self) -> list[str]:
        """The inputs are named past.SLOT, and the outputs after the logits present.SLOT, in this order."""
        return [f"{layer}.{kind}" for layer in range(self.layers) for kind in ("key", "value")]


SMALL = LlamaSize()
TINYLLAMA = LlamaSize(layers=22, width=2048, heads=32, cached_heads=4, mlp_width=5632, vocabulary=32_000)


def llama(size: LlamaSize = SMALL, *, data_file: Path | None = None) -> Example:
    """RMS norms, rotary positions, grouped-query attention and gated MLPs. The feeds are a prompt and one later step.

    With `data_file`, weights are written there as they are drawn; save the model in the same folder.
    """
    net = Net("llama", data_file=data_file)
    tokens = net.input("input_ids", np.int64, ["batch", "length"])
    mask = _attention_bias(net.input("attention_mask", np.int64, ["batch", "total"]), tokens.size(1))
    rotation = _rotation(net.input("position_ids", np.int64, ["batch", "length"]), size)
    pasts = [net.input(f"past.{slot}", np.float32, _cache_shape(size, "past")) for slot in size.cache_slots]
    x = net.op("Gather", net.random(size.vocabulary, size.width), tokens).with_width(size.width)
    presents: list[Value] = []
    for layer in range(size.layers):
        attended, cache = _attention(_rms_norm(x), pasts[2 * layer : 2 * layer + 2], rotation, mask, size)
        presents += cache
        x += attended
        normal = _rms_norm(x)
        x += _linear(silu(_linear(normal, size.mlp_width)) * _linear(normal, size.mlp_width), size.width)
    net.output("logits", _linear(_rms_norm(x), size.vocabulary), np.float32, ["batch", "length", size.vocabulary])
    for slot, present in zip(size.cache_slots, presents, strict=True):
        net.output(f"present.{slot}", present, np.float32, _cache_shape(size, "total"))

    cache_of_nine = [net.random(2, size.cached_heads, 9, size.head_width) for _ in size.cache_slots]
    step = step_feed(size, net.rng.integers(0, size.vocabulary, (2, 1)), cache_of_nine)
    step["attention_mask"][0, :3] = 0
    return net.example(step_feed(size, net.rng.integers(0, size.vocabulary, (1, 7))), step)


def step_feed(size: LlamaSize, tokens: Array, cache: Sequence[Any] = ()) -> Feed:
    """The feed for new tokens, given the last run's outputs after the logits, on either device."""
    batch, length = tokens.shape
    cache = cache or [np.zeros((batch, size.cached_heads, 0, size.head_width), np.float32) for _ in size.cache_slots]
    past = cache[0].shape[2]
    return {
        "input_ids": tokens,
        "attention_mask": np.ones((batch, past + length), np.int64),
        "position_ids": np.tile(np.arange(past, past + length), (batch, 1)),
        **{f"past.{slot}": array for slot, array in zip(size.cache_slots, cache, strict=True)},
    }


def _cache_shape(size: LlamaSize, length: str) -> list[int | str]:
    return ["batch", size.cached_heads, length, size.head_width]


def _linear(x: Value, width: int) -> Value:
    return (x @ x.net.random(x.width, width, spread=x.width**-0.5)).with_width(width)


def _rms_norm(x: Value) -> Value:
    root = (x.op("Pow", 2.0).op("ReduceMean", axes=[-1]) + 1e-5).op("Sqrt")
    return x / root * x.net.random(x.width, spread=0.1, mean=1)


def _attention_bias(mask: Value, length: Value) -> Value:
    """Zero where a new token may see a key, and else the lowest float: [batch, 1, length, total]."""
    net = mask.net
    total = mask.size(1)
    causal = net.op("Range", 0, total, 1).op("LessOrEqual", net.op("Range", total - length, total, 1).reshape(-1, 1))
    visible = mask.cast(np.bool_).op("Unsqueeze", [1, 2]).op("And", causal)
    return visible.op("Where", 0.0, float(np.finfo(np.float32).min))


def _rotation(positions: Value, size: LlamaSize) -> tuple[Value, Value]:
    frequencies = _ROTARY_BASE ** -(np.arange(0, size.head_width, 2, dtype=np.float32) / size.head_width)
    angles = positions.cast(np.float32).op("Unsqueeze", [1, 3]) * frequencies
    angles = positions.net.concat([angles, angles], axis=3)
    return angles.op("Cos"), angles.op("Sin")


def _rotate(x: Value, rotation: tuple[Value, Value], width: int) -> Value:
    turned = x.net.concat([x.slice(3, width // 2, width).op("Neg"), x.slice(3, 0, width // 2)], axis=3)
    return x * rotation[0] + turned * rotation[1]


def _attention(
    x: Value, past: Sequence[Value], rotation: tuple[Value, Value], mask: Value, size: LlamaSize
) -> tuple[Value, list[Value]]:
    """The attention's output, and the keys and values with the new ones appended."""
    width = size.head_width
    queries, keys, values = (
        _linear(x, heads * width).reshape(0, 0, heads, width).transpose(0, 2, 1, 3)
        for heads in (size.heads, size.cached_heads, size.cached_heads)
    )
    news = _rotate(keys, rotation, width), values
    cache = [x.net.concat(pair, axis=2) for pair in zip(past, news, strict=True)]
    repeats = [1, 1, size.heads // size.cached_heads, 1, 1]
    keys, values = (each.op("Unsqueeze", [2]).op("Expand", repeats).reshape(0, size.heads, -1, width) for each in cache)
    scores = _rotate(queries, rotation, width) @ keys.transpose(0, 1, 3, 2) * width**-0.5 + mask
    mixed = (scores.op("Softmax", axis=-1) @ values).transpose(0, 2, 1, 3).reshape(0, 0, size.width)
    return _linear(mixed, size.width), cache
