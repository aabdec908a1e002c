"""Fusion of scaled dot-product attention."""

from onnx_opt.passes.fuse.attention.rules import fuse_attention

__all__ = ["fuse_attention"]
