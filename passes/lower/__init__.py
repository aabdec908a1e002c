"""Lowerings to the forms that the GPU runtime executes, still in standard ONNX."""

from onnx_opt.rewriter import Pass

LOWER: list[Pass] = []
