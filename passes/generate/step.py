"""The graph of one step: tokens in, the next token out, and all state in tensors of fixed shapes.

| Input | Type | Holds |
| --- | --- | --- |
| tokens | int64 [batch, length] | The new tokens, padded at the end. |
| counts | int64 [batch] | How many of each row's are real. |
| lengths | int64 [batch] | How many tokens of each row are cached. `lengths + length` must fit the capacity. |
| cache.N | [batch, heads, capacity, size] | Keys or values. Slots from a row's length on are never weighed. |
| slots | int64 [batch] | The column of the next three that this run uses. |
| uniforms | float64 [batch, history] | Random numbers in [0, 1). |
| chosen, logprobs | int64, float64 [batch, history] | The tokens that the last runs chose. |

`sampling.OPTIONS` and what comes from an encoder are inputs too. Each output is named NEXT and an input's name, and
is that input's value for the next run. With a length of 1 their shapes agree, so a runtime can update them in place.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from onnx_opt.passes.fuse import FUSE
from onnx_opt.passes.generate.branches import keep_outputs
from onnx_opt.passes.generate.builder import Builder, substitute
from onnx_opt.passes.generate.expressions import UnprovenError
from onnx_opt.passes.generate.fixed_cache import FixedCache
from onnx_opt.passes.generate.grouped_attention import AppendGroupedAttention
from onnx_opt.passes.generate.last_position import logits_at
from onnx_opt.passes.generate.sampling import choose_token
from onnx_opt.passes.generate.signature import Signature, read_signature
from onnx_opt.passes.generate.sizes import BATCH, infer_again, name_sizes, token_shape
from onnx_opt.passes.generate.tables import gather_positions, most_positions
from onnx_opt.passes.lower.microsoft_attention import CACHE_OPSET, multi_head_attention, rotary_embedding
from onnx_opt.passes.lower.microsoft_layers import lower_microsoft_layers
from onnx_opt.passes.prepare.preparation import prepare_as_written
from onnx_opt.passes.simplify import CANONICALIZE
from onnx_opt.passes.surgery.interface import freeze_initializers
from onnx_opt.rewriter import Graph, Model, Node, Options, Pass, PassManager, Repeat, Tensor
from onnx_opt.rewriter.ir import dims
from onnx_opt.rewriter.ir.dims import Dim
from onnx_opt.rewriter.ir.dtypes import FLOAT32, FLOAT64, INT64

NEXT = "next."

_HISTORY = dims.named("history")
_IR_VERSION = 12


@dataclass(frozen=True)
class Step:
    model: Model
    """For a Session only: its nodes mix opsets."""
    takes_prompts: bool
    """Whether a run can take more than one token in each row."""
    most_positions: int | None


def make_step(decoder: Model, device: str, *, one_token: bool = False) -> Step:
    """The step of a decoder, for "cpu" or "cuda". Raises UnprovenError unless it is shown to give the same text.

    With `one_token`, the proof and the step cover only runs of one token in each row.
    """
    model = decoder.copy()
    graph = model.graph
    freeze_initializers(model)
    signature = read_signature(graph)
    batch, length = token_shape(graph, signature)
    length = 1 if one_token else length
    keep_outputs(graph, [signature.logits, *signature.caches.values()], prune_inputs=False)
    name_sizes(graph, signature, length)
    _bring_to_standard_form(model, signature)
    limit = most_positions(graph, signature, length)
    _rewrite(graph, signature, batch, length, device)
    return Step(model, length != 1, limit)


def make_chooser(device: str) -> Model:
    """A model that only chooses: from `logits` and `uniforms` to `token` and `logprob`."""
    builder = Builder(Graph(name="chooser"))
    logits = builder.input("logits", FLOAT32, (BATCH, dims.named("vocabulary")))
    uniforms = builder.input("uniforms", FLOAT64, (BATCH, 1))
    choice = choose_token(builder, logits, lambda _: uniforms, device)
    builder.output("token", choice.token)
    builder.output("logprob", choice.logprob)
    return Model(builder.graph, {"": CACHE_OPSET}, _IR_VERSION)


def _bring_to_standard_form(model: Model, signature: Signature) -> None:
    """Every attention becomes an Attention node, where it can."""

    def refuse(each: Pass, node: Node, reason: str) -> None:
        if isinstance(each, AppendGroupedAttention):
            raise UnprovenError(reason)

    prepare_as_written(model)
    canonical = [*CANONICALIZE, gather_positions, multi_head_attention, rotary_embedding]
    passes = [lower_microsoft_layers, Repeat(canonical), AppendGroupedAttention(signature), Repeat([*canonical, *FUSE])]
    PassManager(passes, options=Options(for_runtime=True), on_decline=refuse).run(model)


def _rewrite(graph: Graph, signature: Signature, batch: Dim, length: Dim, device: str) -> None:
    builder = Builder(graph)
    replaced = [tensor for tensor in graph.inputs if tensor.name not in signature.context]
    (old_tokens,) = (tensor for tensor in replaced if tensor.name == signature.tokens)
    (logits,) = (tensor for tensor in graph.outputs if tensor.name == signature.logits)
    counts, lengths, slots = (builder.input(name, INT64, [batch]) for name in ("counts", "lengths", "slots"))
    cache = FixedCache(graph, signature, old_tokens, lengths)
    cache.apply()
    tokens = builder.input("tokens", INT64, (batch, length))
    assert old_tokens.dtype is not None
    substitute(old_tokens, builder.cast(tokens, old_tokens.dtype))

    op = builder.op
    uniforms = builder.input("uniforms", FLOAT64, (batch, _HISTORY))
    last = op("Max", op("Sub", counts, np.int64(1)), np.int64(0))
    choice = choose_token(
        builder,
        logits_at(builder, logits, tokens, last),
        lambda inner: inner.op("GatherElements", uniforms, inner.op("Unsqueeze", slots, [1]), axis=1),
        device,
    )
    # A row that is full waits in its last slot while the others go on.
    full = op("Sub", builder.size(cache.caches[0].before, 2), np.int64(1))
    state = {
        "tokens": choice.token,
        "lengths": op("Min", op("Add", lengths, counts), full),
        "slots": op("Add", slots, np.int64(1)),
    }
    for name, dtype, value in (("chosen", INT64, choice.token), ("logprobs", FLOAT64, choice.logprob)):
        state[name] = op("TensorScatter", builder.input(name, dtype, (batch, _HISTORY)), value, slots, axis=1)
    state |= {each.before.name: each.after for each in cache.caches}
    for name, value in state.items():
        builder.output(NEXT + name, value)

    keep_outputs(graph, [NEXT + name for name in state])
    for tensor in replaced:
        if tensor in graph.inputs:
            raise UnprovenError(f"{_reader(tensor)} reads {tensor.name!r} for something other than attention")
    graph.toposort()
    infer_again(graph)


def _reader(tensor: Tensor) -> str:
    return tensor.outputs[0].label if tensor.outputs else "a subgraph"
