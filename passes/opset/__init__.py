"""Conversion of a model to another version of the standard operators."""

from onnx_opt.passes.opset.conversion import ConvertOpset

__all__ = ["ConvertOpset"]
