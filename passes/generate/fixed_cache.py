"""Gives a proven decoder a cache of fixed capacity, in which each row of the batch has a length of its own."""

from __future__ import annotations

from dataclasses import dataclass

from onnx_opt.passes.generate.appends import Append, CachedAttention, find_cached_attention
from onnx_opt.passes.generate.builder import Builder, substitute
from onnx_opt.passes.generate.dependence import Dependence, grows
from onnx_opt.passes.generate.emission import Emitter
from onnx_opt.passes.generate.expressions import UnprovenError, substituted, variables_of
from onnx_opt.passes.generate.formulas import Formulas
from onnx_opt.passes.generate.signature import Signature
from onnx_opt.passes.generate.sizes import BATCH, CAPACITY, LENGTH, PAST, SOURCE, atom_of
from onnx_opt.passes.generate.visibility import DISTANCE, HEAD, KEY, QUERY, ROW, Visibility, read_mask
from onnx_opt.passes.lower.microsoft_attention import CACHE_OPSET, WINDOW_OPSET
from onnx_opt.passes.simplify import forms
from onnx_opt.rewriter import Graph, Node, Tensor
from onnx_opt.rewriter.ir import dims
from onnx_opt.rewriter.ir.dims import Dim

_POSITION = dims.named("position")
_MASK = 3
_KEPT_ATTRIBUTES = ("scale", "softcap", "softmax_precision")


@dataclass(frozen=True)
class Cache:
    """A new input, and its value once the new rows are written."""

    before: Tensor
    after: Tensor


class FixedCache:
    """Each row computes what the decoder gives for that text alone. `lengths` tells how much of it is cached.

    The old inputs for the cache, the mask and the positions fall unused, unless the proof is incomplete.
    """

    def __init__(self, graph: Graph, signature: Signature, tokens: Tensor, lengths: Tensor) -> None:
        self._graph = graph
        self._signature = signature
        self._lengths = lengths
        self._batch, self._length = tokens.info.dims
        self._attentions = find_cached_attention(graph, signature, self._batch, self._length)
        self._dependence = Dependence(graph, signature)
        self._formulas = Formulas(signature, self._dependence.varying)
        self._nodes = list(graph.nodes)
        self._rewritten: dict[tuple[object, ...], Tensor] = {}
        self._masks: dict[tuple[object, ...], tuple[int | None, Tensor | None]] = {}
        self.caches: list[Cache] = []

        builder = self._builder = Builder(graph)
        sizes = {atom_of(BATCH): builder.size(tokens, 0), atom_of(LENGTH): builder.size(tokens, 1)}
        for tensor in graph.inputs:
            if tensor.shape and SOURCE in tensor.shape:
                sizes.setdefault(atom_of(SOURCE), builder.size(tensor, tensor.shape.index(SOURCE)))
        self._emitter = Emitter(builder, sizes)
        offsets = builder.count_to(self._emitter.emit(self._length))
        self._positions = builder.op("Add", builder.op("Unsqueeze", lengths, [1]), offsets)
        self._ends = builder.op("Add", lengths, self._emitter.emit(self._length))

    def apply(self) -> None:
        cached = {each.node for each in self._attentions}
        varying = self._dependence.varying
        for node in self._nodes:
            if node not in cached and node.outputs[0] in self._dependence.activations:
                for index, tensor in enumerate(node.inputs):
                    if tensor in varying:
                        node.set_input(index, self._by_position(node, index))
        for attention in self._attentions:
            self._attend(attention)
        for tensor in self._dependence.sizes:
            substitute(tensor, self._sizes_again(tensor))
        for tensor in self._graph.inputs:
            if tensor.name == self._signature.positions and tensor.dtype is not None:
                substitute(tensor, self._builder.cast(self._positions, tensor.dtype))

    def _sizes_again(self, tensor: Tensor) -> Tensor:
        assert tensor.dtype is not None
        vector = self._builder.cast(self._emitter.vector(tensor.info.elements), tensor.dtype)
        return self._builder.op("Reshape", vector, [int(size) for size in tensor.info.dims if isinstance(size, int)])

    def _by_position(self, reader: Node, operand: int) -> Tensor:
        """A tensor such as the position embeddings, with a first axis for the rows of the batch."""
        tensor = reader.inputs[operand]
        result = reader.outputs[0].shape or ()
        if tensor.shape is None or tensor.dtype is None or any(map(grows, tensor.shape)):
            raise UnprovenError(f"{reader.label} reads a tensor that grows with the cache")
        shape = tensor.shape
        is_mask = reader.is_op("Attention") and operand == _MASK
        if (is_mask or reader.is_op(*forms.BROADCASTING)) and result[:1] == (self._batch,):
            rank = 4 if is_mask else len(result)
            shape = (self._batch, *((1,) * rank + shape)[len(shape) + 1 :])
        if (tensor, shape) not in self._rewritten:
            self._rewritten[tensor, shape] = self._on_grid(tensor, shape)
        return self._rewritten[tensor, shape]

    def _on_grid(self, tensor: Tensor, shape: tuple[Dim, ...]) -> Tensor:
        assert tensor.dtype is not None
        index = [dims.unknown() for _ in shape]
        element = self._formulas.spread(tensor, shape, tuple(index))
        grid = {atom_of(at): self._emitter.along(axis, len(shape), shape[axis]) for axis, at in enumerate(index)}
        if atom_of(PAST) in variables_of(element):
            has_queries = self._length != 1 and self._length in shape
            query = index[shape.index(self._length)] if has_queries else QUERY * (self._length != 1)
            element = substituted(element, {atom_of(PAST): _POSITION - query})
            cuts = {atom_of(LENGTH), *variables_of(query)}
            if not cuts.isdisjoint(variables_of(element)):
                raise UnprovenError(f"{tensor.name!r} depends on how the text is cut into runs")
            if shape[:1] != (self._batch,):
                raise UnprovenError(f"{tensor.name!r} depends on the cache's length and has no axis for the batch")
            axes = [axis for axis, at in enumerate(index) if axis and at != query]
            positions = self._positions if has_queries else self._lengths
            grid[atom_of(_POSITION)] = self._builder.op("Unsqueeze", positions, axes) if axes else positions
        values = self._builder.cast(self._emitter.with_variables(grid).emit(element), tensor.dtype)
        return self._builder.op("Expand", values, self._emitter.vector(shape)) if shape else values

    def _attend(self, attention: CachedAttention) -> None:
        node, op = attention.node, self._builder.op
        if any(tensor.is_used for tensor in node.outputs[3:]) or node.attrs.get("right_window_size", -1) > 0:
            raise UnprovenError(f"{node.label} returns its scores or sees later tokens")
        query = node.inputs[0]
        is_packed = len(query.shape or ()) == 3
        if is_packed:
            query = self._by_head(query, node.attrs["q_num_heads"])
        if query.shape is None or query.shape[2] != self._length or not isinstance(query.shape[1], int):
            raise UnprovenError(f"{node.label} may not have one query for each token and head")
        keys, values = self._write(attention.key), self._write(attention.value)
        window, mask = self._mask(node, query.shape[1])
        reaches = [reach for reach in (node.attrs.get("left_window_size", -1), (window or 0) - 1) if reach >= 0]
        result = op(
            "Attention",
            query,
            keys,
            values,
            mask,
            None,
            None,
            self._ends,
            opset=WINDOW_OPSET if reaches else CACHE_OPSET,
            domain="",
            is_causal=1,
            left_window_size=min(reaches, default=None),
            **{name: node.attrs.get(name) for name in _KEPT_ATTRIBUTES},
        )
        if is_packed:
            width = query.shape[1] * values.info.dims[3]
            assert isinstance(width, int)
            result = op("Reshape", op("Transpose", result, perm=[0, 2, 1, 3]), [0, 0, width])
        substitute(node.outputs[0], result)

    def _by_head(self, x: Tensor, heads: Dim) -> Tensor:
        rotary = x.producer
        if rotary and rotary.is_op("RotaryEmbedding") and rotary.attrs.get("num_heads") == heads:
            # Heads that are never merged need no memory between the rotation and its reader.
            operands = (self._by_head(rotary.inputs[0], heads), *rotary.inputs[1:])
            return self._builder.op("RotaryEmbedding", *operands, **rotary.attrs)
        size = x.info.dims[2] // heads
        assert isinstance(heads, int)
        split = self._builder.op("Reshape", x, [0, 0, heads, size if isinstance(size, int) else -1])
        return self._builder.op("Transpose", split, perm=[0, 2, 1, 3])

    def _write(self, append: Append) -> Tensor:
        batch, heads, _, size = append.past.info.dims
        assert append.past.dtype is not None
        cache = self._builder.input(f"cache.{len(self.caches)}", append.past.dtype, (batch, heads, CAPACITY, size))
        new = self._by_head(append.new, heads) if append.new.info.rank == 3 else append.new
        self.caches.append(Cache(cache, self._builder.op("TensorScatter", cache, new, self._lengths, axis=2)))
        return self.caches[-1].after

    def _mask(self, node: Node, heads: int) -> tuple[int | None, Tensor | None]:
        """The window, and what a window cannot say. Layers share both."""
        mask = node.input(_MASK)
        is_causal = bool(node.attrs.get("is_causal")) or node.attrs.get("right_window_size") == 0
        if mask is None:
            if not is_causal and self._length != 1:
                raise UnprovenError("a token may see later ones")
            return None, None
        if mask in self._dependence.activations:
            raise UnprovenError("an attention mask depends on the tokens")
        key = (mask, heads, is_causal)
        if key not in self._masks:
            seen = read_mask(self._formulas, mask, self._batch, heads, self._length, is_causal=is_causal)
            self._masks[key] = seen.window, self._remaining_mask(seen, heads)
        return self._masks[key]

    def _remaining_mask(self, seen: Visibility, heads: int) -> Tensor | None:
        if seen.rest is None:
            return None
        op = self._builder.op
        positions = op("Unsqueeze", self._positions, [1, 3])
        # Later slots are hidden anyway. They repeat the query's own, so that every lookup stays in range.
        key = op("Min", self._builder.count_to(self._builder.size(self.caches[0].before, 2)), positions)
        grid = {
            atom_of(ROW): self._emitter.along(0, 4, self._batch),
            atom_of(HEAD): self._emitter.along(1, 4, heads),
            atom_of(KEY): key,
            atom_of(DISTANCE): op("Sub", positions, key),
        }
        return op("Expand", self._emitter.with_variables(grid).emit(seen.rest), op("Shape", key))
