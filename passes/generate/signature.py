"""Tells what each input and output of a decoder is for."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from onnx_opt.rewriter import Graph, Tensor, Variable
from onnx_opt.rewriter.errors import UnsupportedError
from onnx_opt.rewriter.ir import dtypes

BRANCH_SWITCH = "use_cache_branch"
ENCODER_STATES = "encoder_hidden_states"
ENCODER_MASK = "encoder_attention_mask"

_TOKENS = ("input_ids", "decoder_input_ids", "tokens")
_MASKS = ("attention_mask", "decoder_attention_mask")
_POSITIONS = ("position_ids", "decoder_position_ids")
_SLOTS = ("cache_position",)
_CACHE_PREFIX = re.compile(r"(past|present)(_key_values?(?=[._]\d))?")
_CROSS = re.compile(r"encoder|cross")
# For an operator that appends to a cache, the inputs that hold it, by the output that returns it.
_APPENDED = {"Concat": {0: 0}, "Attention": {1: 4, 2: 5}, "GroupQueryAttention": {1: 3, 2: 4}}


@dataclass(frozen=True)
class Signature:
    """The names of a decoder's inputs and outputs."""

    tokens: str
    logits: str
    mask: str | None
    positions: str | None
    slots: str | None
    """The positions again, as one vector for the whole batch."""
    caches: dict[str, str]
    """For each input that carries state, the output that gives its next value."""
    context: list[str]
    """The inputs that come from an encoder, and stay the same for a whole text."""


def read_signature(graph: Graph) -> Signature:
    """Raises UnsupportedError if the graph is no decoder."""
    inputs = {tensor.name: tensor for tensor in graph.inputs if isinstance(tensor, Variable) and not tensor.default}
    tokens, mask, positions, slots = (_take(inputs, names) for names in (_TOKENS, _MASKS, _POSITIONS, _SLOTS))
    if tokens is None:
        raise no_decoder("it has no input named 'input_ids'")
    for tensor in (tokens, mask, positions):
        if tensor is not None and (tensor.dtype is None or len(tensor.shape or ()) != 2):
            raise no_decoder(f"its input {tensor.name!r} is not a matrix of batch by length")
    if not dtypes.is_integer(tokens.dtype):
        raise no_decoder(f"its input {tokens.name!r} holds no integers")

    context = [name for name in inputs if _CROSS.search(name)]
    by_key = {cache_key(tensor.name): tensor for tensor in graph.outputs if tensor.name.startswith("present")}
    by_source = {source.name: tensor for tensor in graph.outputs if (source := _appended_to(tensor))}
    caches = {}
    for name in inputs:
        if name not in context:
            present = by_key.get(cache_key(name)) or by_source.get(name)
            if present is None:
                raise no_decoder(f"nothing tells how to fill its input {name!r}")
            caches[name] = present.name
    others = [tensor.name for tensor in graph.outputs if tensor.name not in caches.values()]
    if not others:
        raise no_decoder("it returns no logits")
    return Signature(
        tokens=tokens.name,
        logits="logits" if "logits" in others else others[0],
        mask=mask and mask.name,
        positions=positions and positions.name,
        slots=slots and slots.name,
        caches=caches,
        context=context,
    )


def cache_key(name: str) -> str:
    """What the names of a cache's input and output share: "past_key_values.0.key" and "present.0.key" give ".0.key"."""
    return name[match.end() :] if (match := _CACHE_PREFIX.match(name)) else name


def is_cross_cache(name: str) -> bool:
    """Whether this input or output holds keys or values that were computed from an encoder's states."""
    return bool(_CACHE_PREFIX.match(name) and _CROSS.search(name))


def vocabulary_size(graph: Graph, tokens: str) -> int | None:
    """The rows of the table in which these tokens are looked up, if the graph shows it."""
    pending = [tensor for tensor in graph.inputs if tensor.name == tokens]
    while pending:
        tensor = pending.pop()
        for user in tensor.outputs:
            if user.is_op("Cast", "Identity", "Reshape") and user.inputs[0] is tensor:
                pending.append(user.outputs[0])
            elif user.op in ("Gather", "GatherBlockQuantized") and user.inputs[1] is tensor:
                rows = (user.inputs[0].shape or (None,))[0]
                if isinstance(rows, int) and not user.attrs.get("axis") and not user.attrs.get("gather_axis"):
                    return rows
    return None


def no_decoder(reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"the model is no decoder that can generate text: {reason}; export a language model with its cache, "
        "as `optimum-cli export onnx --task text-generation-with-past` does"
    )


def without_identities(tensor: Tensor) -> Tensor:
    while tensor.producer and tensor.producer.is_op("Identity"):
        tensor = tensor.producer.inputs[0]
    return tensor


def _take(inputs: dict[str, Variable], names: Sequence[str]) -> Variable | None:
    return next((inputs.pop(name) for name in names if name in inputs), None)


def _appended_to(output: Tensor) -> Tensor | None:
    output = without_identities(output)
    node = output.producer
    index = _APPENDED.get(node.op, {}).get(node.outputs.index(output)) if node else None
    return None if node is None or index is None else node.input(index)
