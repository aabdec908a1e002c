"""Fusion of spelled-out subgraphs into standard operators."""

from onnx_opt.passes.fuse.activations import fuse_activations
from onnx_opt.passes.fuse.attention import fuse_attention
from onnx_opt.passes.fuse.normalization import fuse_normalizations
from onnx_opt.passes.fuse.rotary import fuse_rotary
from onnx_opt.passes.fuse.softmax import fuse_softmax
from onnx_opt.rewriter import Pass

# Attention comes last: it reads Softmax, and keeps heads packed only if the rotation before it does.
FUSE: list[Pass] = [fuse_normalizations, fuse_activations, fuse_softmax, fuse_rotary, fuse_attention]
