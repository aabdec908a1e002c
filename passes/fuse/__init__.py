"""Fusion of spelled-out subgraphs into standard operators."""

from onnx_opt.passes.fuse.activations import fuse_activations
from onnx_opt.passes.fuse.attention import fuse_attention
from onnx_opt.rewriter import Pass

FUSE: list[Pass] = [fuse_activations, fuse_attention]
