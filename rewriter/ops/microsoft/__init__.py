"""The operators of the `com.microsoft` domain that ONNX Runtime's optimizers and quantizers write."""

from onnx_opt.rewriter.ops.microsoft import attention, fused, low_bit, quantized

__all__ = ["attention", "fused", "low_bit", "quantized"]
