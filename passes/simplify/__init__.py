"""Rewrites that make a graph smaller and bring it to canonical form."""

from onnx_opt.passes.simplify.cleanup import merge_common_subexpressions, remove_dead_code
from onnx_opt.passes.simplify.folding import fold_constants
from onnx_opt.passes.simplify.inlining import inline_constant_if, inline_functions
from onnx_opt.passes.simplify.no_ops import remove_no_ops
from onnx_opt.rewriter import Pass

CANONICALIZE: list[Pass] = [
    inline_functions,
    inline_constant_if,
    remove_dead_code,
    merge_common_subexpressions,
    fold_constants,
    remove_no_ops,
]
"""Run to a fixed point before fusion, which matches the forms that they leave."""
COMPACT: list[Pass] = []
"""Run after fusion, because they would hide its patterns."""
