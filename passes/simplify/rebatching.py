"""Rewrites the batch size that an exporter wrote into a graph, so that each row is computed as it was alone."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

import numpy as np

from onnx_opt.passes.analysis.batches import RECURRENT, Place, changed_axes, is_unknown, mixes_rows, places_after_view
from onnx_opt.passes.simplify import forms
from onnx_opt.rewriter import Model, Node, Rewriter, Tensor, Variable
from onnx_opt.rewriter.errors import InputError
from onnx_opt.rewriter.inference import infer_again
from onnx_opt.rewriter.ir import dims, dtypes
from onnx_opt.rewriter.ir.dims import Dim, Shape
from onnx_opt.rewriter.ir.info import Info

_READ_ONLY_SIZES = ("Shape", "Size")
# They need all their inputs at the full batch, and do not broadcast.
_SAME_BATCH = ("Concat", "GridSample", "GatherElements", "ScatterElements")
_INITIAL_STATES = slice(5, 7)
_SEQUENCE_LENGTHS = 4


def rebatch(model: Model, axes: Mapping[Tensor, int], size: int, old_shapes: Mapping[Tensor, Shape | None]) -> None:
    """The inputs in `axes` already have their new shapes, in which that axis was `size`. `old_shapes` are from before.

    Raises InputError for a node that cannot be made to work row by row.
    """
    rw = Rewriter(model)
    rebatching = _Rebatching(rw, axes, size, old_shapes)
    for node in rw.nodes():
        if node.outputs[0] in old_shapes:
            rebatching.visit(node)
    model.graph.cleanup()


class _Rebatching:
    def __init__(
        self, rw: Rewriter, axes: Mapping[Tensor, int], size: int, old_shapes: Mapping[Tensor, Shape | None]
    ) -> None:
        self._rw = rw
        self._size = size
        self._old = old_shapes
        self._places = {tensor: Place(axis) for tensor, axis in axes.items()}
        self._source, self._source_axis = next(iter(axes.items()))
        self._batch = self._source.info.dims[self._source_axis]
        self._lost: set[Tensor] = set()
        """Tensors that hold the batch where inference cannot follow it."""

    def visit(self, node: Node) -> None:
        if node.is_op(*_READ_ONLY_SIZES):
            return
        batched = [tensor for tensor in node.reads() if tensor in self._places]
        if any(tensor in self._lost for tensor in node.reads()) or (batched and any(node.subgraphs())):
            self._lose(node)
        elif not batched:
            self._adopt(node)
        elif mixes_rows(node, self._places):
            self._give_up(node, "it works along the batch")
        elif node.is_op(*forms.VIEWS):
            self._view(node)
        else:
            self._free_sizes(node, self._places[batched[0]])
            self._follow(node, batched)
        if any(y.is_output and y in self._places and self._places[y].outer != 1 for y in node.outputs):
            raise self._refusal(node, "the rows of a batch would be interleaved in its output")

    def _adopt(self, node: Node) -> None:
        """What is made from the inputs' sizes, such as a mask of ones, has the batch too."""
        for tensor in node.outputs:
            axes = self._changes(tensor)
            if axes and len(axes) == 1 and self._has_grown(tensor, axes[0]):
                self._places[tensor] = Place(axes[0])

    def _follow(self, node: Node, batched: list[Tensor]) -> None:
        outers = {self._places[tensor].outer for tensor in batched}
        for tensor in node.outputs[: 1 if node.is_op("DynamicQuantizeLinear") else None]:
            axes = self._changes(tensor)
            if not tensor.is_used:
                continue
            if axes is None or (not axes and any(map(is_unknown, self._old[tensor] or ()))):
                self._lost.add(tensor)
            elif len(axes) == len(outers) == 1 and self._has_grown(tensor, axes[0]):
                self._places[tensor] = Place(axes[0], next(iter(outers)))
            else:
                self._give_up(node, "it combines or selects rows of the batch")

    def _view(self, node: Node) -> None:
        x, result = node.inputs[0], node.outputs[0]
        source, target = self._old.get(x), self._old[result]
        if source is None or target is None or any(map(is_unknown, (*source, *target))):
            self._lose(node)
            return
        choices = places_after_view(source, self._places[x], target, self._size)
        if not choices:
            self._give_up(node, "its result has no axis for the batch")
            return
        # A size that the graph computes says where the batch goes. A -1 merely takes what is left.
        entries = node.inputs[1].info if node.op == "Reshape" else Info()
        written = entries.elements if entries.value is not None else []
        computed = [axis for axis, entry in enumerate(written) if entry not in (-1, target[axis])]
        place = next((each for each in choices if each.axis in computed), choices[0])
        here = self._places[x]
        is_moved = not computed and self._size == target[0] == source[here.axis] == 1 and target[place.axis] != 1
        if is_moved:
            # With one row, a view can do a Transpose's work, as when it joins the directions of an LSTM's state.
            order = [here.axis, *(axis for axis in range(len(source)) if axis != here.axis)]
            node.set_input(0, forms.transpose(self._rw, x, order))
            place = Place(0)
        is_right = self._changes(result) == [place.axis] and self._has_grown(result, place.axis)
        if is_moved or not is_right or _is_blind(node):
            self._reshape(node, target, place.axis)
        if self._changes(result) not in ([place.axis], None) and not is_unknown(result.info.dims[place.axis]):
            raise self._refusal(node, "its new shape does not follow from the old one")
        sizes = [self._grown(size) if axis == place.axis else size for axis, size in enumerate(target)]
        assert isinstance(result, Variable)
        result.learn(Info(result.dtype, tuple(sizes)))
        self._places[result] = place

    def _reshape(self, node: Node, target: Shape, axis: int) -> None:
        """Make the view a Reshape to `target`, with whatever is left on `axis`."""
        rw = self._rw
        sizes = [-1 if index == axis else self._computed(node, size) for index, size in enumerate(target)]
        parts = [rw.constant([size]) if isinstance(size, int) else size for size in sizes]
        numbers = [size for size in sizes if isinstance(size, int)]
        shape = numbers if len(numbers) == len(sizes) else rw.op("Concat", *parts, axis=0)
        node.op = "Reshape"
        node.attrs = {}
        forms.set_inputs(rw, node, node.inputs[0], shape)
        infer_again(node)

    def _computed(self, node: Node, size: Dim) -> int | Tensor:
        """A size of the view's result, as a number or as a vector of one element."""
        if isinstance(size, int):
            return size
        x = node.inputs[0]
        holders = [x, *self._rw.model.graph.inputs]
        known = [(each, axis, dim) for each in holders for axis, dim in enumerate(each.shape or ())]
        for each, axis, dim in known:
            if isinstance(factor := dims.exact_quotient(size, dim), int):
                return self._times(self._size_of(each, axis), factor)
        for (first, axis, a), (second, other, b) in itertools.combinations(known, 2):
            if isinstance(factor := dims.exact_quotient(size, a * b), int):
                product = self._rw.op("Mul", self._size_of(first, axis), self._size_of(second, other))
                return self._times(product, factor)
        raise self._refusal(node, f"its size {size} cannot be computed apart from the batch")

    def _free_sizes(self, node: Node, place: Place) -> None:
        x = node.inputs[0]
        if node.is_op(*_SAME_BATCH):
            for index in range(len(node.inputs)):
                self._repeat(node, index, place.axis)
        elif node.is_op(*RECURRENT) and x in self._places:
            self._repeat(node, _SEQUENCE_LENGTHS, 0)
            for index in range(len(node.inputs))[_INITIAL_STATES]:
                self._repeat(node, index, place.axis)
        elif node.is_op("Resize") and (sizes := node.input(3)) and x in self._places and sizes.shape != (0,):
            listed = [axis % x.info.rank for axis in node.attrs.get("axes", range(x.info.rank))]
            if place.axis in listed:
                node.set_input(3, self._with_entry(sizes, listed.index(place.axis), len(listed), x, place.axis))
        elif node.is_op("Expand") and x in self._places and self._size > 1:
            count = len(node.inputs[1].info.elements)
            if (index := place.axis + count - x.info.rank) >= 0:
                node.set_input(1, self._with_entry(node.inputs[1], index, count, x, place.axis))
        elif node.is_op("Slice") and x in self._places:
            self._slice_to_the_end(node, place.axis)
        infer_again(node)

    def _repeat(self, node: Node, index: int, axis: int) -> None:
        """Give an input that is the same for every row, such as a class token, one copy for each."""
        tensor = node.input(index)
        if tensor is None or tensor in self._places or not tensor.shape or axis >= len(tensor.shape):
            return
        if tensor.shape[axis] == 1:
            rank = len(tensor.shape)
            repeats = self._with_entry(self._rw.constant([1] * rank), axis, rank, self._source, self._source_axis)
            node.set_input(index, self._rw.op("Expand", tensor, repeats))

    def _slice_to_the_end(self, node: Node, axis: int) -> None:
        cuts = forms.cuts_of(node) or {}
        whole = (self._old[node.inputs[0]] or ())[axis : axis + 1]
        if axis not in cuts or whole != (self._old[node.outputs[0]] or ())[axis : axis + 1]:
            return
        if cuts[axis][2] != 1 or cuts[axis][0] != 0:
            raise self._refusal(node, "it works along the batch")
        position = list(cuts).index(axis)
        if "ends" in node.attrs:
            node.attrs["ends"][position] = forms.TO_THE_END
        elif node.inputs[2].info.is_constant:
            ends = node.inputs[2].info.array.copy()
            ends[position] = np.iinfo(ends.dtype).max
            node.set_input(2, self._rw.constant(ends))

    def _with_entry(self, vector: Tensor, index: int, count: int, x: Tensor, axis: int) -> Tensor:
        """The vector of `count` sizes, with the size of an axis of `x` at `index`."""
        rw = self._rw
        before, after = (list(each) for each in (range(index), range(index + 1, count)))
        parts = [rw.op("Gather", vector, before)] if before else []
        parts.append(self._size_of(x, axis))
        parts += [rw.op("Gather", vector, after)] if after else []
        return forms.concat(rw, parts, 0)

    def _size_of(self, x: Tensor, axis: int) -> Tensor:
        return self._rw.op("Gather", self._rw.op("Shape", x), [axis])

    def _times(self, size: Tensor, factor: int) -> Tensor:
        return size if factor == 1 else self._rw.op("Mul", size, [factor])

    def _changes(self, tensor: Tensor) -> list[int] | None:
        old, new = self._old.get(tensor), tensor.shape
        return None if old is None or new is None or len(old) != len(new) else changed_axes(old, new)

    def _grown(self, size: Dim) -> Dim:
        return size // self._size * self._batch

    def _has_grown(self, tensor: Tensor, axis: int) -> bool:
        return tensor.info.dims[axis] == self._grown((self._old[tensor] or ())[axis])

    def _lose(self, node: Node) -> None:
        """Go on without knowing where the batch is, which is safe until a node has the old batch size written in."""
        for each in (node, *(inner for graph in node.subgraphs() for inner in graph.walk())):
            sizes = each.input({"Reshape": 1, "Resize": 3}.get(each.op, len(each.inputs)))
            is_data = sizes and not each.inputs[0].info.is_constant and not dtypes.is_integer(each.inputs[0].dtype)
            if sizes and is_data and sizes.info.value is not None and sizes.info.elements[:1] == [self._size]:
                raise self._refusal(each, "it has the batch size written in, where the batch cannot be followed")
        self._lost.update(node.outputs)

    def _give_up(self, node: Node, reason: str) -> None:
        """A model that was exported with several rows may mean them to affect one another."""
        if self._size == 1:
            raise self._refusal(node, reason)
        self._lost.update(node.outputs)

    def _refusal(self, node: Node, reason: str) -> InputError:
        return InputError(
            f"{node.label} only suits a batch of {self._size}: {reason}; "
            "export the model again with a dynamic batch, or keep that size"
        )


def _is_blind(node: Node) -> bool:
    """A Squeeze without axes would drop the batch whenever it is 1."""
    return node.op == "Squeeze" and node.input(1) is None and "axes" not in node.attrs
