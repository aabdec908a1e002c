"""What a Session does to its private copy of a model."""

from __future__ import annotations

from onnx_opt.passes.pipelines import pipeline
from onnx_opt.passes.precision import ConvertPrecision
from onnx_opt.passes.prepare.expansion import expand_function_operators
from onnx_opt.passes.prepare.gates import split_gated_products
from onnx_opt.passes.prepare.packed_projections import merge_packed_projections
from onnx_opt.passes.prepare.rolls import gather_rolls
from onnx_opt.passes.prepare.shortcuts import merge_summed_convolutions
from onnx_opt.passes.prepare.unpacking import unpack_weights
from onnx_opt.passes.prepare.unrolling import unroll_loops
from onnx_opt.passes.prepare.upsampling import convolve_before_doubling
from onnx_opt.passes.simplify.inlining import inline_functions
from onnx_opt.rewriter import Model, Options, PassManager, Repeat, Variable
from onnx_opt.rewriter.inference import forget
from onnx_opt.rewriter.ir import dims
from onnx_opt.rewriter.ir.info import Info

_FOR_KERNELS = [
    merge_packed_projections,
    split_gated_products,
    gather_rolls,
    convolve_before_doubling,
    merge_summed_convolutions,
]


def prepare(model: Model, device: str, *, precision: str | None = None, keep_io_types: bool = True) -> None:
    """Rewrite `model` for "cpu" or "cuda". The GPU's engine applies `precision` itself."""
    prepare_as_written(model)
    options = Options(for_runtime=True)
    PassManager(pipeline("cuda" if device == "cuda" else "portable"), options=options).run(model)
    if device == "cuda" and any(node.is_op("Loop", "Scan") for node in model.graph.walk()):
        PassManager([unroll_loops, *pipeline("cuda")], options=options).run(model)
    if device == "cuda":
        PassManager(_FOR_KERNELS, options=options).run(model)
    if device == "cpu":
        PassManager([unpack_weights], options=options).run(model)
        if precision in ("fp16", "bf16"):
            PassManager([ConvertPrecision(precision, keep_io_types=keep_io_types)], options=options).run(model)


def prepare_as_written(model: Model) -> None:
    """Do only what running needs, and optimize nothing."""
    PassManager([Repeat([inline_functions, expand_function_operators])], options=Options(for_runtime=True)).run(model)


def free_input_dims(model: Model) -> None:
    """Stop assuming that input axes with one name have one size."""
    for tensor in model.graph.inputs:
        if isinstance(tensor, Variable) and tensor.shape is not None:
            shape = tuple(dim if isinstance(dim, int) else dims.unknown() for dim in tensor.shape)
            tensor.learn(Info(tensor.dtype, shape))
    forget(model.graph)
