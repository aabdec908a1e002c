"""A Llama-style decoder as the model builder of onnxruntime-genai writes it, with ONNX Runtime's own operators."""

from __future__ import annotations

import numpy as np
import onnx

from models.layers import silu
from models.llama import SMALL, LlamaSize
from models.net import Net, Value

POSITIONS = 96
"""The rows of the rotary tables."""

_MICROSOFT = "com.microsoft"
_BLOCK = 16
_EPSILON = 1e-5


def genai(size: LlamaSize = SMALL, *, window: int = -1) -> onnx.ModelProto:
    """With 4-bit weights, and an embedding that is tied to the head."""
    net = Net("genai", opset=22)
    tokens = net.input("input_ids", np.int64, ["batch_size", "sequence_length"])
    mask = net.input("attention_mask", np.int64, ["batch_size", "total_sequence_length"])
    lengths = (mask.op("ReduceSum", [1], keepdims=0) - 1).cast(np.int32), mask.size(1).cast(np.int32)
    angles = np.outer(np.arange(POSITIONS), 10_000 ** -(np.arange(0, size.head_width, 2) / size.head_width))
    rotation = [net.constant(function(angles).astype(np.float32)) for function in (np.cos, np.sin)]
    head = _weights(net, size.width, size.vocabulary)
    table = head[0].reshape(size.vocabulary, size.width // 2)
    x = table.op("GatherBlockQuantized", tokens, head[1], domain=_MICROSOFT, block_size=_BLOCK).with_width(size.width)
    normal = x.op("SimplifiedLayerNormalization", net.random(size.width, spread=0.1, mean=1), epsilon=_EPSILON)
    presents: dict[str, Value] = {}
    for layer in range(size.layers):
        slots = [f"{layer}.key", f"{layer}.value"]
        pasts = [net.input(f"past_key_values.{slot}", np.float32, _cache_shape(size, "past")) for slot in slots]
        packed = _product(normal, (size.heads + 2 * size.cached_heads) * size.head_width)
        attended, *cache = net.ops(
            "GroupQueryAttention",
            *(packed, None, None, *pasts, *lengths, *rotation),
            outputs=3,
            domain=_MICROSOFT,
            num_heads=size.heads,
            kv_num_heads=size.cached_heads,
            local_window_size=window,
            do_rotary=1,
        )
        presents |= dict(zip(slots, cache, strict=True))
        normal, x = _add_and_normalize(x, _product(attended.with_width(size.width), size.width))
        gated = silu(_product(normal, size.mlp_width)) * _product(normal, size.mlp_width)
        normal, x = _add_and_normalize(x, _product(gated, size.width))
    logits = _product(normal, size.vocabulary, head)
    net.output("logits", logits, np.float32, ["batch_size", "sequence_length", size.vocabulary])
    for slot, present in presents.items():
        net.output(f"present.{slot}", present, np.float32, _cache_shape(size, "total"))
    model = net.example().model
    model.opset_import.append(onnx.helper.make_opsetid(_MICROSOFT, 1))
    model.ir_version = 10
    return model


def _cache_shape(size: LlamaSize, length: str) -> list[int | str]:
    return ["batch_size", size.cached_heads, f"{length}_sequence_length", "kv_cache_dim"]


def _weights(net: Net, inner: int, columns: int) -> tuple[Value, Value]:
    """Two codes in each byte, and a scale for each block. The scales' signs vary, so that the weights are centred."""
    codes = net.rng.integers(0, 256, (columns, inner // _BLOCK, _BLOCK // 2), np.uint8)
    return net.constant(codes), net.constant(net.random(columns, inner // _BLOCK, spread=0.4 * inner**-0.5))


def _product(x: Value, width: int, weights: tuple[Value, Value] | None = None) -> Value:
    weights = weights or _weights(x.net, x.width, width)
    return x.op("MatMulNBits", *weights, domain=_MICROSOFT, K=x.width, N=width, bits=4, block_size=_BLOCK).with_width(
        width
    )


def _add_and_normalize(x: Value, change: Value) -> tuple[Value, Value]:
    scale = x.net.random(x.width, spread=0.1, mean=1)
    results = x.net.ops(
        "SkipSimplifiedLayerNormalization", x, change, scale, outputs=4, domain=_MICROSOFT, epsilon=_EPSILON
    )
    return results[0], results[3]
