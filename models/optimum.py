"""Language models in the layouts that Optimum exports: GPT-2, T5 and Whisper in miniature."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
import onnx

from models.net import Net, Value

Family: TypeAlias = Literal["gpt2", "t5", "whisper"]

VOCABULARY = 260
POSITIONS = 96
"""The rows of GPT-2's and Whisper's tables of positions."""
FEATURES = (8, 12)
"""The channels and the frames that Whisper's encoder takes."""

_LAYERS = 2
_HEADS = 2
_HEAD_WIDTH = 16
_WIDTH = _HEADS * _HEAD_WIDTH
_LOWEST = float(np.finfo(np.float32).min)
_EXACT_DISTANCES = 4
_BUCKETS = 8
_KINDS = ("key", "value")


class _Layers:
    """Weights are drawn from their names, so that all graphs of one export agree. One model stores each once."""

    def __init__(self, net: Net) -> None:
        self.net = net
        self._weights: dict[str, Value] = {}

    def weight(self, name: str, *shape: int, spread: float = 1.0, mean: float = 0.0) -> Value:
        if name not in self._weights:
            self.net.rng = np.random.default_rng(list(name.encode()))
            self._weights[name] = self.net.constant(self.net.random(*shape, spread=spread, mean=mean))
        return self._weights[name]

    def linear(self, name: str, x: Value, width: int = _WIDTH) -> Value:
        return x @ self.weight(name, _WIDTH, width, spread=1.5 * _WIDTH**-0.5)

    def norm(self, name: str, x: Value) -> Value:
        return x.op("LayerNormalization", self.weight(name, _WIDTH, spread=0.1, mean=1))

    def heads(self, name: str, x: Value) -> Value:
        return self.linear(name, x).reshape(0, 0, _HEADS, _HEAD_WIDTH).transpose(0, 2, 1, 3)

    def attend(self, name: str, x: Value, keys: Value, values: Value, masked: Callable[[Value], Value]) -> Value:
        scores = self.heads(f"{name}.query", x) @ keys.transpose(0, 1, 3, 2) * _HEAD_WIDTH**-0.5
        mixed = masked(scores).op("Softmax", axis=-1) @ values
        return self.linear(f"{name}.out", mixed.transpose(0, 2, 1, 3).reshape(0, 0, _WIDTH))

    def feed_forward(self, name: str, x: Value) -> Value:
        return x + self.linear(f"{name}.down", self.linear(f"{name}.up", self.norm(f"{name}.norm", x)).op("Tanh"))


@dataclass(frozen=True)
class Decoder:
    family: Family = "gpt2"
    window: int | None = None
    """How many keys a token sees."""
    evicts: bool = False
    """Whether the keys that have left the window are dropped from the cache."""

    def single(self) -> onnx.ModelProto:
        """One graph for prompts and later tokens, whose cache may be empty."""
        return self._model(with_past=True, one_token=False)

    def first(self) -> onnx.ModelProto:
        return self._model(with_past=False, one_token=False)

    def with_past(self) -> onnx.ModelProto:
        """Traced with one token, so it has no causal mask."""
        return self._model(with_past=True, one_token=True)

    def merged(self) -> onnx.ModelProto:
        """`first` and `with_past` as the branches of an If."""
        layers = _Layers(net := Net("merged"))
        inputs = self._inputs(net, with_past=True, length="sequence_length", with_states=True)
        branches = {}
        for name, with_past in (("else_branch", False), ("then_branch", True)):
            with net.subgraph(name) as branches[name]:
                results = self._body(layers, inputs, with_past=with_past, one_token=with_past)
                nothing = net.constant(np.zeros((0, _HEADS, 1, _HEAD_WIDTH), np.float32))
                for output in self._output_names():
                    net.output(f"{name}/{output}", results.get(output, nothing), np.float32, self._shape(output))
        switch = net.input("use_cache_branch", np.bool_, [1])
        chosen = net.ops("If", switch, outputs=len(self._output_names()), **branches)
        for output, value in zip(self._output_names(), chosen, strict=True):
            net.output(output, value, np.float32, self._shape(output))
        return net.example().model

    def _model(self, *, with_past: bool, one_token: bool) -> onnx.ModelProto:
        net = Net("decoder")
        inputs = self._inputs(
            net, with_past=with_past, length=1 if one_token else "sequence_length", with_states=not with_past
        )
        for name, value in self._body(_Layers(net), inputs, with_past=with_past, one_token=one_token).items():
            net.output(name, value, np.float32, self._shape(name))
        return net.example().model

    def _slots(self) -> list[str]:
        parts = [""] if self.family == "gpt2" else [".decoder", ".encoder"]
        return [f"{layer}{part}.{kind}" for layer in range(_LAYERS) for part in parts for kind in _KINDS]

    def _output_names(self) -> list[str]:
        return ["logits", *(f"present.{slot}" for slot in self._slots())]

    @staticmethod
    def _shape(output: str) -> list[int | str | None]:
        return [None, None, VOCABULARY] if output == "logits" else [None, _HEADS, None, _HEAD_WIDTH]

    def _inputs(self, net: Net, *, with_past: bool, length: int | str, with_states: bool) -> dict[str, Value]:
        integers: dict[str, list[int | str]] = {"input_ids": ["batch_size", length]}
        floats: dict[str, list[int | str]] = {}
        if self.family == "gpt2":
            integers["attention_mask"] = ["batch_size", "past_sequence_length + 1"]
            integers["position_ids"] = ["batch_size", length]
        elif with_states:
            floats["encoder_hidden_states"] = ["batch_size", "encoder_sequence_length", _WIDTH]
        if self.family == "t5":
            integers["encoder_attention_mask"] = ["batch_size", "encoder_sequence_length"]
        for slot in self._slots() if with_past else ():
            size = "encoder_sequence_length_out" if "encoder" in slot else "past_sequence_length"
            floats[f"past_key_values.{slot}"] = ["batch_size", _HEADS, size, _HEAD_WIDTH]
        inputs = {name: net.input(name, np.int64, shape) for name, shape in integers.items()}
        return inputs | {name: net.input(name, np.float32, shape) for name, shape in floats.items()}

    def _body(
        self, layers: _Layers, inputs: Mapping[str, Value], *, with_past: bool, one_token: bool
    ) -> dict[str, Value]:
        net = layers.net
        tokens = inputs["input_ids"]
        own = "" if self.family == "gpt2" else ".decoder"
        past = inputs[f"past_key_values.0{own}.key"].size(2) if with_past else net.constant(np.array(0))
        total = past + tokens.size(1)
        x = net.op("Gather", layers.weight("embedding", VOCABULARY, _WIDTH), tokens)
        if self.family == "gpt2":
            x += net.op("Gather", layers.weight("positions", POSITIONS, _WIDTH), inputs["position_ids"])
        elif self.family == "whisper":
            x += net.op("Slice", layers.weight("positions", POSITIONS, _WIDTH), _vector(past), _vector(total), [0])
        masked = self._own_mask(layers, inputs, past, total, is_causal=not one_token)
        results = {}
        for layer in range(_LAYERS):
            normal = layers.norm(f"{layer}.norm", x)
            cache = [layers.heads(f"{layer}.{kind}", normal) for kind in _KINDS]
            for at, kind in enumerate(_KINDS):
                if with_past:
                    cache[at] = net.concat([inputs[f"past_key_values.{layer}{own}.{kind}"], cache[at]], axis=2)
                kept = cache[at].slice(2, 1 - self.window, POSITIONS) if self.window and self.evicts else cache[at]
                results[f"present.{layer}{own}.{kind}"] = kept
            x += layers.attend(f"{layer}", normal, cache[0], cache[1], masked)
            if self.family != "gpt2":
                x += self._cross_attention(layers, inputs, f"{layer}.encoder", x, results, with_past)
            x = layers.feed_forward(f"{layer}.mlp", x)
        return {"logits": layers.linear("head", layers.norm("norm", x), VOCABULARY), **results}

    def _own_mask(
        self, layers: _Layers, inputs: Mapping[str, Value], past: Value, total: Value, *, is_causal: bool
    ) -> Callable[[Value], Value]:
        net = layers.net
        distance = net.op("Range", past, total, 1).reshape(-1, 1) - net.op("Range", 0, total, 1)
        triangle = net.constant(np.tri(POSITIONS, dtype=bool)[None, None])
        earlier = triangle.op("Slice", _vector(past), _vector(total), [2]).op("Slice", [0], _vector(total), [3])
        biases = [distance.op("Less", self.window).op("Where", 0.0, _LOWEST)] if self.window else []
        if self.family == "gpt2" and not self.evicts:
            biases.append(_padding_bias(inputs["attention_mask"]))
        if self.family == "t5":
            biases.append(_relative_bias(layers, distance))

        def masked(scores: Value) -> Value:
            scores = earlier.op("Where", scores, _LOWEST) if is_causal else scores
            return sum(biases, scores)

        return masked

    def _cross_attention(
        self,
        layers: _Layers,
        inputs: Mapping[str, Value],
        name: str,
        x: Value,
        results: dict[str, Value],
        with_past: bool,
    ) -> Value:
        if with_past:
            keys, values = (inputs[f"past_key_values.{name}.{kind}"] for kind in _KINDS)
        else:
            keys, values = (layers.heads(f"{name}.{kind}", inputs["encoder_hidden_states"]) for kind in _KINDS)
            results.update({f"present.{name}.key": keys, f"present.{name}.value": values})
        biases = [_padding_bias(inputs["encoder_attention_mask"])] if self.family == "t5" else []
        return layers.attend(name, layers.norm(f"{name}.norm", x), keys, values, lambda scores: sum(biases, scores))


def encoder(family: Family) -> onnx.ModelProto:
    """Of T5, which reads tokens, or of Whisper, which reads features."""
    layers = _Layers(net := Net("encoder"))
    biases = []
    if family == "t5":
        shape = ["batch_size", "encoder_sequence_length"]
        x = net.op("Gather", layers.weight("embedding", VOCABULARY, _WIDTH), net.input("input_ids", np.int64, shape))
        biases.append(_padding_bias(net.input("attention_mask", np.int64, shape)))
    else:
        features = net.input("input_features", np.float32, ["batch_size", *FEATURES])
        x = features.transpose(0, 2, 1) @ layers.weight("features", FEATURES[0], _WIDTH)
    normal = layers.norm("encoder.norm", x)
    keys, values = (layers.heads(f"encoder.{kind}", normal) for kind in _KINDS)
    x += layers.attend("encoder", normal, keys, values, lambda scores: sum(biases, scores))
    net.output("last_hidden_state", layers.norm("encoder.last", x), np.float32, ["batch_size", None, _WIDTH])
    return net.example().model


def _vector(scalar: Value) -> Value:
    return scalar.op("Unsqueeze", [0])


def _padding_bias(mask: Value) -> Value:
    return mask.net.op("Sub", 1.0, mask.cast(np.float32).op("Unsqueeze", [1, 2])) * _LOWEST


def _relative_bias(layers: _Layers, distance: Value) -> Value:
    """T5's: near distances have a bucket each, and far ones share buckets that widen."""
    distance = distance.op("Max", 0)
    scaled = (distance.cast(np.float32) / float(_EXACT_DISTANCES)).op("Max", 1.0).op("Log") * (1.9 / math.log(2))
    far = (scaled.cast(np.int64) + _EXACT_DISTANCES).op("Min", _BUCKETS - 1)
    buckets = distance.op("Less", _EXACT_DISTANCES).op("Where", distance, far)
    return layers.weight("buckets", _BUCKETS, _HEADS).op("Gather", buckets).transpose(2, 0, 1).op("Unsqueeze", [0])
