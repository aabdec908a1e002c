"""Fourier transforms, windows and mel filters. Complex numbers are pairs along the last axis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnx_opt.rewriter.ir import dims, dtypes
from onnx_opt.rewriter.ir.info import Info
from onnx_opt.rewriter.ops.registry import XP, Value, operator
from onnx_opt.rewriter.ops.shape_rules import normal_axis


def _dft_shape(
    x: Info, length: Info | None = None, axis: Any = None, *, opset: int, inverse: int = 0, onesided: int = 0
) -> Info:
    along = _dft_axis(axis.array if isinstance(axis, Info) else axis, x.rank, opset)
    shape = list(x.dims)
    to_real = inverse and onesided
    if length:
        size = _size(length)
    elif to_real:
        size = 2 * (shape[along] - 1)
    else:
        size = shape[along]
    shape[along] = size // 2 + 1 if onesided and not inverse else size
    shape[-1] = 1 if to_real else 2
    return x.reshaped(shape)


@operator("DFT", shape=_dft_shape, host=["length", "axis"], widen=True)
def dft(
    xp: XP, x: Value, length: Value = None, axis: Value = None, *, opset: int, inverse: int = 0, onesided: int = 0
) -> Value:
    along = _dft_axis(axis, x.ndim, opset)
    size = None if length is None else int(length.item())
    if inverse and onesided:
        return xp.fft.irfft(_complex(x), size, along)[..., None].astype(x.dtype)
    if inverse:
        transform = xp.fft.ifft
    elif onesided:
        transform = xp.fft.rfft
    else:
        transform = xp.fft.fft
    return _pairs(xp, transform(_complex(x), size, along)).astype(x.dtype, copy=False)


def _stft_shape(
    x: Info, step: Info, window: Info | None = None, length: Info | None = None, *, onesided: int = 1
) -> Info:
    if length:
        size = _size(length)
    elif window:
        size = window.dims[0]
    else:
        size = x.dims[1]
    return x.reshaped([x.dims[0], (x.dims[1] - size) // _size(step) + 1, size // 2 + 1 if onesided else size, 2])


@operator("STFT", shape=_stft_shape, host=["step", "length"], widen=True)
def stft(xp: XP, x: Value, step: Value, window: Value = None, length: Value = None, *, onesided: int = 1) -> Value:
    signal = x if x.ndim == 2 else _complex(x)
    hop = int(step.item())
    if length is not None:
        size = int(length.item())
    elif window is None:
        size = signal.shape[1]
    else:
        size = window.shape[0]
    if hop < 1 or not 0 < size <= signal.shape[1] or (window is not None and window.shape != (size,)):
        raise ValueError(f"frames of {size} every {hop} do not fit the window or a signal of {signal.shape[1]}")
    frames = xp.take(signal, xp.arange(0, signal.shape[1] - size + 1, hop)[:, None] + xp.arange(size), axis=1)
    transform = xp.fft.rfft if onesided else xp.fft.fft
    return _pairs(xp, transform(frames if window is None else frames * window)).astype(x.dtype, copy=False)


def _window_shape(size: Info, *, output_datatype: int = 1, **_: Any) -> Info:
    return Info(dtypes.from_onnx(output_datatype), (_size(size),))


@operator("HannWindow", shape=_window_shape, host=["size"], numpy_only=True)
def hann_window(xp: XP, size: Value, *, periodic: int = 1, output_datatype: int = 1) -> Value:
    return _cosine_sum((0.5, -0.5), size, periodic, output_datatype)


@operator("BlackmanWindow", shape=_window_shape, host=["size"], numpy_only=True)
def blackman_window(xp: XP, size: Value, *, periodic: int = 1, output_datatype: int = 1) -> Value:
    return _cosine_sum((0.42, -0.5, 0.08), size, periodic, output_datatype)


@operator("HammingWindow", shape=_window_shape, host=["size"], numpy_only=True)
def exact_hamming_window(xp: XP, size: Value, *, periodic: int = 1, output_datatype: int = 1) -> Value:
    return _cosine_sum((25 / 46, -21 / 46), size, periodic, output_datatype)


@operator("HammingWindow", since=29, shape=_window_shape, host=["size"], numpy_only=True)
def hamming_window(
    xp: XP, size: Value, *, alpha: float = 0.54, beta: float = 0.46, periodic: int = 1, output_datatype: int = 1
) -> Value:
    return _cosine_sum((alpha, -beta), size, periodic, output_datatype)


def _mel_shape(bands: Info, length: Info, *_: Info, output_datatype: int = 1) -> Info:
    return Info(dtypes.from_onnx(output_datatype), (_size(length) // 2 + 1, _size(bands)))


@operator("MelWeightMatrix", shape=_mel_shape, host=["bands", "length"], numpy_only=True)
def mel_weight_matrix(
    xp: XP, bands: Value, length: Value, rate: Value, lowest: Value, highest: Value, *, output_datatype: int = 1
) -> Value:
    mels = [2595 * np.log10(1 + edge.item() / 700) for edge in (lowest, highest)]
    hertz = 700 * (10 ** (np.linspace(mels[0], mels[1], bands.item() + 2, endpoint=False) / 2595) - 1)
    edges = (length.item() + 1) * hertz // rate.item()
    bins = np.arange(length.item() // 2 + 1)[:, None]
    if edges.min() < 0 or edges.max() >= len(bins):
        raise ValueError("the band edges must lie between 0 and half the sample rate")
    low = edges[:-2]
    peak = edges[1:-1]
    high = edges[2:]
    slopes = np.where(bins < peak, (bins - low) / np.maximum(peak - low, 1), (high - bins) / np.maximum(high - peak, 1))
    return np.where(bins == peak, 1, np.maximum(slopes, 0)).astype(dtypes.from_onnx(output_datatype))


def _cosine_sum(coefficients: Sequence[float], size: Value, periodic: int, dtype: int) -> Value:
    count = int(size.item())
    angles = 2 * np.pi * np.arange(count) / (count if periodic else count - 1)
    terms = [coefficient * np.cos(order * angles) for order, coefficient in enumerate(coefficients)]
    return np.sum(terms, axis=0).astype(dtypes.from_onnx(dtype))


def _dft_axis(axis: Value, rank: int, opset: int) -> int:
    default = 1 if opset < 20 else -2
    along = normal_axis(default if axis is None else int(np.asarray(axis).item()), rank)
    if along == rank - 1:
        raise ValueError("the last axis holds the parts of a complex number and cannot be transformed")
    return along


def _size(scalar: Info) -> dims.Dim:
    return dims.unknown() if scalar.value is None else scalar.elements[0]


def _complex(x: Value) -> Value:
    if x.shape[-1] not in (1, 2):
        raise ValueError(f"the last axis has {x.shape[-1]} elements, not 1 or 2")
    return x[..., 0] if x.shape[-1] == 1 else x[..., 0] + 1j * x[..., 1]


def _pairs(xp: XP, z: Value) -> Value:
    return xp.stack([z.real, z.imag], -1)
