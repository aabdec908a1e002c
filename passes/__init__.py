"""The named passes and pipelines."""

from onnx_opt.passes.pipelines import available, get, pipeline

__all__ = ["available", "get", "pipeline"]
