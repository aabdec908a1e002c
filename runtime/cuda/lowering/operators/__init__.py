"""Operators that are not lowered by tracing their definitions. Each is tested against its definition."""

from onnx_opt.runtime.cuda.lowering.operators import caches, nn, resize, tensor

__all__ = ["caches", "nn", "resize", "tensor"]
