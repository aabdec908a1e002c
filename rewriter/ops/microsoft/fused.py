"""Float operators with a bias, an activation or a residual fused in."""

from collections.abc import Sequence
from typing import Any, Unpack

from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.dims import Shape
from onnx_opt.rewriter.ir.info import Info
from onnx_opt.rewriter.ops.math.activations import NAMED_ACTIVATIONS, clip, gelu, hard_swish, selu, swish
from onnx_opt.rewriter.ops.math.products import gemm, gemm_shape, matmul, product_shape
from onnx_opt.rewriter.ops.microsoft.domain import microsoft, plus, refuse
from onnx_opt.rewriter.ops.nn.convolutions import conv, conv_shape
from onnx_opt.rewriter.ops.nn.normalization import layer_normalization, rms_normalization
from onnx_opt.rewriter.ops.nn.windows import WindowAttributes
from onnx_opt.rewriter.ops.registry import XP, Value
from onnx_opt.rewriter.ops.shape_rules import like_first
from onnx_opt.rewriter.ops.tensor.casts import as_type, widened


@microsoft("Gelu", shape=like_first, pointwise=True, widen=True)
@microsoft("BiasGelu", shape=like_first, pointwise=True, widen=True)
def bias_gelu(xp: XP, x: Value, bias: Value = None) -> Value:
    return gelu(xp, plus(x, bias))


@microsoft("FastGelu", shape=like_first, pointwise=True, widen=True)
def fast_gelu(xp: XP, x: Value, bias: Value = None) -> Value:
    return gelu(xp, plus(x, bias), approximate="tanh")


@microsoft("QuickGelu", shape=like_first, pointwise=True, widen=True)
def quick_gelu(xp: XP, x: Value, *, alpha: float = 1.702) -> Value:
    return swish(xp, x, alpha=alpha)


def _activate(xp: XP, x: Value, name: str, values: Sequence[float | None]) -> Value:
    known = NAMED_ACTIVATIONS | {
        "clip": (clip, ("min", "max")),
        "hardswish": (hard_swish, ()),
        "selu": (selu, ("alpha", "gamma")),
    }
    if not name:
        return x
    refuse("FusedConv or FusedGemm", **{f"the activation {name!r}": name.lower() not in known})
    function, parameters = known[name.lower()]
    keywords = {key: value for key, value in zip(parameters, values, strict=False) if value is not None}
    return as_type(function(xp, widened(x), **keywords), x.dtype)


@microsoft("FusedConv", shape=conv_shape)
def fused_conv(
    xp: XP,
    x: Value,
    w: Value,
    bias: Value = None,
    residual: Value = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    group: int = 1,
    **window: Unpack[WindowAttributes],
) -> Value:
    return _activate(xp, plus(conv(xp, x, w, bias, group=group, **window), residual), activation, activation_params)


@microsoft("FusedGemm", shape=gemm_shape)
def fused_gemm(
    xp: XP,
    a: Value,
    b: Value,
    c: Value = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    y = gemm(xp, a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return _activate(
        xp, y, activation, [activation_alpha, activation_gamma if activation == "Selu" else activation_beta]
    )


def _factor_axes(rank: int, swap: int, rows_first: int) -> list[int]:
    axes = [*range(1, rank - 1), 0, rank - 1] if rows_first and rank > 2 else list(range(rank))
    return [*axes[:-2], *axes[-2:][::-1]] if swap else axes


def _fused_matmul_shape(a: Info, b: Info, **attributes: Any) -> Info:
    def factor(x: Info, name: str) -> Shape:
        axes = _factor_axes(x.rank, attributes.get(f"trans{name}", 0), attributes.get(f"transBatch{name}", 0))
        return tuple(x.dims[axis] for axis in axes)

    return a.reshaped(product_shape(factor(a, "A"), factor(b, "B")))


@microsoft("FusedMatMul", shape=_fused_matmul_shape)
def fused_matmul(
    xp: XP,
    a: Value,
    b: Value,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    a = a.transpose(_factor_axes(a.ndim, transA, transBatchA))
    b = b.transpose(_factor_axes(b.ndim, transB, transBatchB))
    if alpha == 1:
        return matmul(xp, a, b)
    return as_type(matmul(xp, widened(a), widened(b)) * alpha, a.dtype)  # unscaled, it could overflow float16


def _skip_shape(x: Info, *_: Info | None, **__: object) -> tuple[Info, ...]:
    statistic = Info(dtypes.FLOAT32, None if x.shape is None else (*x.shape[:-1], 1))
    return like_first(x), statistic, statistic, like_first(x)


def _skip_sum(x: Value, skip: Value, bias: Value) -> Value:
    return plus(widened(x) + widened(skip), None if bias is None else widened(bias))


@microsoft("SkipLayerNormalization", shape=_skip_shape)
def skip_layer_normalization(
    xp: XP, x: Value, skip: Value, scale: Value, shift: Value = None, bias: Value = None, *, epsilon: float = 1e-12
) -> tuple[Value, ...]:
    total = _skip_sum(x, skip, bias)
    y, mean, inverse = layer_normalization(xp, total, scale, shift, outputs=3, epsilon=epsilon)
    return as_type(y, x.dtype), mean, inverse, as_type(total, x.dtype)


@microsoft("SkipSimplifiedLayerNormalization", shape=_skip_shape)
def skip_rms_normalization(
    xp: XP, x: Value, skip: Value, scale: Value, bias: Value = None, *, epsilon: float = 1e-12
) -> tuple[Value, ...]:
    total = _skip_sum(x, skip, bias)
    y, inverse = rms_normalization(xp, total, scale, outputs=2, epsilon=epsilon)
    return as_type(y, x.dtype), xp.zeros(inverse.shape, dtype=inverse.dtype), inverse, as_type(total, x.dtype)


def _embed_shape(ids: Info, segments: Info | None, words: Info, *_: Info | None, **__: object) -> tuple[Info, ...]:
    y = words.reshaped((*ids.dims, words.dims[1]))
    return y, Info(dtypes.INT32, ids.dims[:1]), y


@microsoft("EmbedLayerNormalization", shape=_embed_shape)
def embed_layer_normalization(
    xp: XP,
    ids: Value,
    segments: Value,
    word_table: Value,
    position_table: Value,
    segment_table: Value,
    scale: Value,
    shift: Value,
    mask: Value = None,
    positions: Value = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Value, ...]:
    placed = position_table[: ids.shape[1]] if positions is None else xp.take(position_table, positions, axis=0)
    segmented = None if segments is None else xp.take(segment_table, segments, axis=0)
    total = _skip_sum(xp.take(word_table, ids, axis=0), placed, segmented)
    if mask is None:
        lengths = xp.zeros(ids.shape[:1], dtype=dtypes.INT32)
    else:
        lengths = xp.sum((mask == 1).astype(dtypes.INT32), axis=1).astype(dtypes.INT32)
    y = layer_normalization(xp, total, scale, shift, epsilon=epsilon)
    return as_type(y, word_table.dtype), lengths, as_type(total, word_table.dtype)
