"""Runs models. Private: use `onnx_opt.Session`."""
