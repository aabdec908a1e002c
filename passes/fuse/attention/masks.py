"""Turns what is done to the scores into the smallest mask, and `is_causal`, that give the same weights.

A row whose keys are all masked decides the form. Minus infinity gives zeros there, as a boolean mask does.
A finite fill gives the mean of all values, later ones included, so such a mask stays a float and stays whole.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnx_opt.passes.fuse.attention.formulas import Formula
from onnx_opt.passes.fuse.attention.mask_values import above_lowest, narrowed
from onnx_opt.passes.fuse.attention.positions import Positions, uniform_value
from onnx_opt.passes.fuse.attention.reading import MaskStep, as_batch_and_heads, spread_over_batch
from onnx_opt.passes.fuse.matching import MismatchError, refuse
from onnx_opt.passes.fuse.sizes import OPSET, Sizes
from onnx_opt.passes.simplify.forms import producer
from onnx_opt.rewriter import Constant, Rewriter, Tensor
from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.dims import Dim
from onnx_opt.rewriter.ir.dtypes import DType

NEGLIGIBLE = -1e4
"""A fill at or below this is taken to leave a key no weight beside one that is not masked."""
_ABSORBING = -1e30  # adding a score to this rounds back to it
_MOST_CONDITIONS = 16


@dataclass(frozen=True)
class Geometry:
    """The scores that a mask applies to."""

    batch: Dim
    heads: Dim
    queries: Dim
    keys: Dim
    past: Dim
    """How many keys come before the first query, as `is_causal` counts them."""
    dtype: DType


@dataclass(frozen=True)
class _Condition:
    """Keeps the keys where `tensor` is not zero or, if `is_inverted`, where it is."""

    tensor: Tensor
    is_inverted: bool
    is_causal: bool


@dataclass(frozen=True)
class _Selection:
    """Adds `fill` to the scores where a condition fails or, if `step` is not an addition, puts it in their place."""

    step: MaskStep
    conditions: list[_Condition]
    fill: float


class Mask:
    """The meaning of a list of steps."""

    def __init__(self, rw: Rewriter, positions: Positions, steps: Sequence[MaskStep], geometry: Geometry) -> None:
        self._rw, self._positions, self._geometry = rw, positions, geometry
        terms = [self._read(step) for step in steps]
        self._terms = [term for term in terms if isinstance(term, MaskStep) or term.conditions]
        selections = [term for term in self._terms if isinstance(term, _Selection)]
        conditions = [condition for term in selections for condition in term.conditions]
        only_selects = len(selections) == len(self._terms)
        only_causal = all(c.is_causal for c in conditions) and all(term.fill <= NEGLIGIBLE for term in selections)
        self._is_boolean = only_selects and (only_causal or all(term.fill == -math.inf for term in selections))
        self.is_causal = self._is_boolean and any(condition.is_causal for condition in conditions)
        self.is_needed = not (self._is_boolean and only_causal)

    def emit(self, sizes: Sizes, *, is_spelled_out: bool) -> Tensor:
        rw, geometry = self._rw, self._geometry
        mask = self._boolean(sizes) if self._is_boolean else self._additive(sizes)
        # ONNX Runtime takes the lowest float for minus infinity, and does not broadcast a mask over the queries.
        portable = not rw.options.for_runtime
        if portable and is_spelled_out and not self._is_boolean:
            mask = above_lowest(rw, mask)
        rows, columns = (None, None, *mask.info.dims)[-2:]
        wanted = (geometry.queries if portable and rows != geometry.queries else 1, geometry.keys)
        if rows is None or columns != geometry.keys or wanted[0] != 1:
            mask = sizes.expand(mask, (wanted[0], 1 if columns == geometry.keys else geometry.keys))
        return mask

    def _read(self, step: MaskStep) -> MaskStep | _Selection:
        if step.kind == "floor":
            return step
        if step.kind != "add":
            return _Selection(step, list(self._conditions(step.tensor, step.kind == "drop")), step.value)
        rw, bias = self._rw, step.tensor
        while node := producer(rw, bias, "Expand"):
            bias = node.inputs[0]
        if uniform_value(rw, bias) == 0:
            return _Selection(step, [], 0.0)
        if node := producer(rw, bias, "Where"):
            when_true, when_false = (uniform_value(rw, x) for x in node.inputs[1:])
            if when_true is not None and when_false is not None and 0 in (when_true, when_false):
                conditions = list(self._conditions(node.inputs[0], when_true != 0))
                return _Selection(step, conditions, (when_true + when_false) * step.value)
        if (fill := self._fill(bias)) is not None:
            return _Selection(step, list(self._conditions(bias, True)), fill * step.value)
        return step

    def _fill(self, bias: Tensor) -> float | None:
        """The one value besides zero in a triangular bias."""
        while node := producer(self._rw, bias, "Unsqueeze", "Reshape", "Slice", "Expand"):
            bias = node.inputs[0]
        if node := producer(self._rw, bias, "Trilu"):
            return uniform_value(self._rw, node.inputs[0])
        if not isinstance(bias, Constant) or self._positions.condition(bias) is None:
            return None
        others = bias.values[bias.values != 0]
        return float(others[0]) if others.size and (others == others[0]).all() else None

    def _conditions(self, tensor: Tensor, is_inverted: bool) -> Iterator[_Condition]:
        """The conditions that must all hold, without those that always do."""
        pending = [(tensor, is_inverted)]
        for visited in range(2 * _MOST_CONDITIONS + 1):
            if not pending:
                return
            tensor, is_inverted = pending.pop()
            node = producer(self._rw, tensor, "Expand", "Not", "Or" if is_inverted else "And")
            if node and visited + len(pending) < _MOST_CONDITIONS:
                operands = node.inputs[:1] if node.op == "Expand" else node.inputs
                pending += [(x, is_inverted != (node.op == "Not")) for x in reversed(operands)]
                continue
            if tensor.shape is None:
                refuse("the rank of the mask is unknown")
            formula = self._positions.condition(tensor)
            formula = formula.negated() if formula and is_inverted else formula
            if formula is None or not formula.always_holds(self._positions.shape(tensor)):
                yield _Condition(tensor, is_inverted, formula is not None and self._is_causal(formula, tensor))

    def _is_causal(self, formula: Formula, tensor: Tensor) -> bool:
        geometry, shape = self._geometry, self._positions.shape(tensor)
        if geometry.keys != geometry.past + geometry.queries:
            return False  # runtimes align the triangle differently then
        spread = formula.broadcast(shape, (*shape[:-2], geometry.queries, geometry.keys))
        if spread is None or any(spread.steps[:-2]):
            return False
        scores = (geometry.queries, geometry.keys)
        return Formula(spread.offset, spread.steps[-2:]) == Formula(-geometry.past, (-1, 1)).broadcast(scores, scores)

    def _boolean(self, sizes: Sizes) -> Tensor:
        parts = [
            self._holds(sizes, term.step, condition)
            for term in self._terms
            if isinstance(term, _Selection)
            for condition in term.conditions
            if not condition.is_causal
        ]
        return self._all_of(parts)

    def _additive(self, sizes: Sizes) -> Tensor:
        rw, dtype = self._rw, self._geometry.dtype
        total: Tensor | None = None
        for term in self._terms:
            if isinstance(term, MaskStep) and term.kind == "floor":
                if term.value > _ABSORBING:
                    refuse(f"the scores are raised to {term.value}, which no added mask reproduces")
                total = rw.op("Max", total or np.array(0, dtype), np.array(term.value, dtype))
                continue
            if isinstance(term, MaskStep):
                bias = self._aligned(sizes, term, term.tensor)
                bias = bias if term.value == 1 else rw.op("Mul", bias, np.array(term.value, dtype))
            elif term.step.kind == "add":
                bias = self._choice(sizes, term, None, term.fill)
            else:
                total = self._choice(sizes, term, total, self._absorbing(term.fill))
                continue
            total = bias if total is None else rw.op("Add", total, bias)
        assert total is not None
        return total

    def _absorbing(self, fill: float) -> float:
        """A number that, added to a score, has the effect of putting `fill` in its place."""
        lowest = float(dtypes.limits(self._geometry.dtype).min)
        if fill <= _ABSORBING:
            return fill
        if fill <= NEGLIGIBLE and len(self._terms) == 1 and lowest <= _ABSORBING:
            return lowest
        raise MismatchError(f"masked scores become {fill}, which no added mask reproduces")

    def _choice(self, sizes: Sizes, term: _Selection, kept: Tensor | None, fill: float) -> Tensor:
        dtype = self._geometry.dtype
        with np.errstate(over="ignore"):
            branches = [kept or np.array(0, dtype), np.array(fill, dtype)]
        conditions = term.conditions
        if len(conditions) == 1 and conditions[0].is_inverted:
            conditions, branches = [replace(conditions[0], is_inverted=False)], branches[::-1]
        holds = self._all_of([self._holds(sizes, term.step, condition) for condition in conditions])
        return self._rw.op("Where", holds, *branches, opset=OPSET)

    def _holds(self, sizes: Sizes, step: MaskStep, condition: _Condition) -> Tensor:
        tensor = self._aligned(sizes, step, condition.tensor)
        if tensor.dtype != dtypes.BOOL:
            tensor = self._rw.op("Cast", tensor, to=dtypes.to_onnx(dtypes.BOOL))
        return self._rw.op("Not", tensor) if condition.is_inverted else tensor

    def _all_of(self, parts: Sequence[Tensor]) -> Tensor:
        return functools.reduce(functools.partial(self._rw.op, "And"), parts)

    def _aligned(self, sizes: Sizes, step: MaskStep, tensor: Tensor) -> Tensor:
        """The tensor, broadcastable to [batch, heads, queries, keys]."""
        if self._rw.options.for_runtime:
            tensor = narrowed(self._rw, tensor)
        shape = tensor.info.dims
        own = spread_over_batch(shape, step.leading, self._geometry.heads)
        if own != shape[:-2]:
            tensor = sizes.expand(tensor, (*own, 1, 1))
        leading = as_batch_and_heads(own, step.leading, self._geometry.batch, self._geometry.heads)
        if len(own) <= 2 and (1, 1, *own)[-2:] == leading:
            return tensor
        return sizes.reshape(tensor, (*leading, *shape[-2:]))
