"""Fusion of spelled-out subgraphs into standard operators."""

from onnx_opt.rewriter import Pass

FUSE: list[Pass] = []
