"""Lowerings to the forms that the GPU runtime executes, still in standard ONNX."""

from onnx_opt.passes.lower.conv_integer import decompose_conv_integer
from onnx_opt.passes.lower.matmul_integer import decompose_matmul_integer
from onnx_opt.passes.lower.microsoft_attention import lower_microsoft_attention
from onnx_opt.passes.lower.microsoft_layers import lower_microsoft_layers
from onnx_opt.passes.lower.qdq import lower_qdq
from onnx_opt.passes.lower.resize import precompute_resize
from onnx_opt.rewriter import Pass

LOWER: list[Pass] = [
    lower_microsoft_layers,
    lower_microsoft_attention,
    lower_qdq,
    decompose_conv_integer,
    decompose_matmul_integer,
    precompute_resize,
]
