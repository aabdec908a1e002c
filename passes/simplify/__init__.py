"""Rewrites that make a graph smaller and bring it to canonical form."""

from onnx_opt.passes.simplify.algebra import simplify_algebra
from onnx_opt.passes.simplify.broadcasts import remove_broadcasts
from onnx_opt.passes.simplify.cleanup import merge_common_subexpressions, remove_dead_code
from onnx_opt.passes.simplify.folding import fold_constants
from onnx_opt.passes.simplify.guards import remove_nan_guards
from onnx_opt.passes.simplify.indexing import simplify_indexing
from onnx_opt.passes.simplify.inlining import inline_constant_if, inline_functions
from onnx_opt.passes.simplify.layers import fold_into_layers
from onnx_opt.passes.simplify.layouts import cancel_transposes, flatten_rows
from onnx_opt.passes.simplify.no_ops import remove_no_ops
from onnx_opt.passes.simplify.projections import merge_projections
from onnx_opt.passes.simplify.reshapes import simplify_reshapes
from onnx_opt.passes.simplify.scales import dequantize_integer_conv, fold_scales
from onnx_opt.passes.simplify.sequences import remove_sequences
from onnx_opt.passes.simplify.shape_values import simplify_shape_values
from onnx_opt.passes.simplify.size_bounds import bound_input_sizes
from onnx_opt.passes.simplify.slices import merge_slices_into_split, simplify_slices
from onnx_opt.passes.simplify.transposes import merge_unit_transposes, simplify_transposes
from onnx_opt.passes.simplify.weights import merge_duplicate_weights
from onnx_opt.rewriter import Pass

CANONICALIZE: list[Pass] = [
    inline_functions,
    bound_input_sizes,
    inline_constant_if,
    fold_constants,
    remove_sequences,
    remove_no_ops,
    simplify_reshapes,
    simplify_shape_values,
    merge_common_subexpressions,
    simplify_indexing,
    remove_broadcasts,
    simplify_transposes,
    simplify_slices,
    fold_into_layers,
]
"""Run to a fixed point before fusion, which matches the forms that they leave."""
COMPACT: list[Pass] = [
    fold_scales,
    simplify_algebra,
    merge_projections,
    merge_unit_transposes,
    cancel_transposes,
    merge_slices_into_split,
]
"""Run after fusion, because they would hide its patterns."""
FINISH: list[Pass] = [remove_nan_guards, flatten_rows, dequantize_integer_conv]
"""Run once, near the end, because they leave the canonical forms."""
TIDY: list[Pass] = [remove_dead_code, merge_duplicate_weights]
"""Run last: a shared weight cannot be folded into."""
