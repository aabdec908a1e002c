"""Operators that are not lowered by tracing their definitions. Each is tested against its definition."""

from onnx_opt.runtime.cuda.lowering.operators import caches, nn, normalization, resize, tensor

__all__ = ["caches", "nn", "normalization", "resize", "tensor"]
