"""Conversion of a model's float32 arithmetic to 16 bits."""

from onnx_opt.passes.precision.conversion import ConvertPrecision

__all__ = ["ConvertPrecision"]
