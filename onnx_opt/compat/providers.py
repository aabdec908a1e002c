"""Execution providers, read as a device and a precision."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from onnx_opt.compat.errors import also
from onnx_opt.rewriter.errors import InputError, OnnxOptError, UnsupportedError
from onnx_opt.runtime.cuda.driver import arrays

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
_ON_NVIDIA = (CUDA, "TensorrtExecutionProvider", "NvTensorRTRTXExecutionProvider")
# Libraries pass on all that ONNX Runtime lists as available. This one is always listed, and computes nothing.
_AZURE = "AzureExecutionProvider"
_PRECISION_FLAGS = {"trt_bf16_enable": "bf16", "trt_fp16_enable": "fp16", "use_tf32": "tf32"}

Providers: TypeAlias = dict[str, dict[str, str]]
"""The options of each provider, in order of precedence."""


@dataclass(frozen=True)
class Placement:
    device: str
    precision: str | None
    providers: Providers
    """What the session reports."""
    stream: int | None = None
    """The caller's CUDA stream, on which bound inputs may still be being written."""


def get_available_providers() -> list[str]:
    """The CUDA provider if there is a GPU to run on, and the CPU's."""
    return [CUDA, CPU] if arrays.gpu_count() else [CPU]


def read_providers(providers: Any, provider_options: Any) -> Providers:
    """Takes names, (name, options) pairs, or names with a list of options."""
    if providers is None:
        return {}
    if not isinstance(providers, Sequence):
        raise _malformed("providers must be a list")
    if isinstance(providers, str):  # ONNX Runtime takes each letter for a provider, and carries on
        providers = [providers]
    if provider_options is not None:
        if not isinstance(provider_options, Sequence) or len(provider_options) != len(providers):
            raise _malformed("provider_options must be a list with one dict for each provider")
        providers = list(zip(providers, provider_options, strict=True))
    found: Providers = {}
    for provider in providers:
        match (provider, {}) if isinstance(provider, str) else provider:
            case str(name), Mapping() as options:
                found.setdefault(name, {str(key): str(value) for key, value in options.items()})
            case _:
                raise _malformed(f"{provider!r} is neither a provider's name nor a (name, dict) pair")
    return found


def place(asked: Providers, device: str | None, precision: str | None) -> Placement:
    """A given device or precision wins over the providers."""
    on_nvidia = [name for name in asked if name in _ON_NVIDIA]
    if device is None:
        first = next((name for name in asked if name == CPU or name in _ON_NVIDIA), CPU)
        device = "cuda" if first != CPU and arrays.gpu_count() else "cpu"
        served = (CPU, _AZURE, *_ON_NVIDIA) if first == CPU or device == "cuda" else (CPU, _AZURE)
        if missing := [name for name in asked if name not in served]:
            warnings.warn(f"{missing[0]} is not available, so the model runs on {device}", stacklevel=4)
    if device == "cpu":
        return Placement(device, precision, {CPU: {}})
    options = {key: value for name in reversed(on_nvidia) for key, value in asked[name].items()}
    if _is_set(options, "trt_int8_enable"):
        raise UnsupportedError("cannot honour trt_int8_enable; leave it out, and run `onnx-opt quantize` on the model")
    if device == "cuda":
        device = f"cuda:{options.get('device_id', 0)}"
    if precision is None:
        precision = next((name for flag, name in _PRECISION_FLAGS.items() if _is_set(options, flag)), None)
    # Libraries take the first provider for where their own tensors belong, so the caller's order is kept.
    reported = {name: dict(asked[name]) for name in asked if name == CPU or name in _ON_NVIDIA}
    reported.setdefault(CUDA, {})
    reported.setdefault(CPU, {})
    for name in reported.keys() - {CPU}:
        reported[name]["device_id"] = device.partition(":")[2]
    stream = options.get("user_compute_stream")
    return Placement(device, precision, reported, int(stream) if stream else None)


def _is_set(options: Mapping[str, str], flag: str) -> bool:
    return options.get(flag, "").lower() in ("1", "true")


def _malformed(problem: str) -> OnnxOptError:
    return also("ValueError", InputError(f"{problem}; pass, for example, providers=[{CPU!r}]"))
