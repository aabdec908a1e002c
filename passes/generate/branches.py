"""Takes Optimum's decoders apart. Every part shares its weights with the whole."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from onnx_opt.passes.generate.signature import BRANCH_SWITCH, is_cross_cache, read_signature
from onnx_opt.passes.generate.sizes import name_sizes, token_shape
from onnx_opt.passes.simplify.inlining import inline_constant_if
from onnx_opt.passes.surgery.interface import freeze_initializers
from onnx_opt.rewriter import Constant, Graph, Model, Options, PassManager, Variable


def is_merged(model: Model) -> bool:
    """Whether one If chooses between a decoder for the first tokens and one that continues from a cache."""
    return any(tensor.name == BRANCH_SWITCH for tensor in model.graph.inputs)


def branch_of(merged: Model, *, with_cache: bool) -> Model:
    """One of the two decoders, without the inputs that only the other reads."""
    model = merged.copy()
    for tensor in model.graph.inputs:
        if tensor.name == BRANCH_SWITCH and isinstance(tensor, Variable):
            tensor.default = Constant(tensor.name, np.full([1] * len(tensor.shape or ()), with_cache))
    freeze_initializers(model)
    PassManager([inline_constant_if], options=Options(for_runtime=True)).run(model)
    # With a cache, the outputs for the encoder's keys and values are empty stand-ins.
    names = [tensor.name for tensor in model.graph.outputs if not (with_cache and is_cross_cache(tensor.name))]
    keep_outputs(model.graph, names)
    return model


def cross_cache_part(first: Model) -> Model:
    """What computes the keys and values of the encoder's states, from the decoder for the first tokens."""
    model = first.copy()
    signature = read_signature(model.graph)
    # With one name for the batch, no layer has to run only for the sake of its shape.
    name_sizes(model.graph, signature, token_shape(model.graph, signature)[1])
    names = [tensor.name for tensor in model.graph.outputs if is_cross_cache(tensor.name)]
    keep_outputs(model.graph, names, prune_inputs=False)
    return model


def keep_outputs(graph: Graph, names: Collection[str], *, prune_inputs: bool = True) -> None:
    """Drop the other outputs, and all that only they need."""
    for tensor in graph.outputs:
        tensor.is_output = tensor.name in names
    graph.outputs = [tensor for tensor in graph.outputs if tensor.is_output]
    graph.cleanup(remove_unused_graph_inputs=prune_inputs)
