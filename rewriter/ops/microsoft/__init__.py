"""The operators of the `com.microsoft` domain that ONNX Runtime's optimizers and quantizers write."""
