"""The table from an operator to its rule for padded tensors, and what a rule is given."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onnx_opt.rewriter import Node
from onnx_opt.rewriter.ir.dims import Dim, Shape, Sym
from onnx_opt.rewriter.ops import Operator
from onnx_opt.rewriter.ops.registry import Value
from onnx_opt.rewriter.ops.shape_rules import normal_axis
from onnx_opt.runtime.cuda.ir.expressions import DeclinedError, Expr
from onnx_opt.runtime.cuda.lowering import host, operations
from onnx_opt.runtime.cuda.lowering.arrays import Traced
from onnx_opt.runtime.cuda.lowering.namespace import Tracer
from onnx_opt.runtime.cuda.lowering.padded import arithmetic
from onnx_opt.runtime.cuda.lowering.padded.counts import (
    CountArray,
    Counts,
    NeededOnHostError,
    Padded,
    is_counted_value,
    sizes_of,
)

_MOST_ELEMENTS = 1 << 25
"""A tensor that padding would make larger than this costs more than a wait for its true size."""
POINTWISE = "any pointwise operator"


@dataclass(frozen=True)
class Site:
    """A node that is being lowered."""

    xp: Tracer
    counts: Counts
    node: Node
    definition: Operator
    inputs: Sequence[Value]
    keywords: Mapping[str, Any]
    ordinary: Callable[[list[Value]], Sequence[Value]]
    """Its lowering for tensors without padding."""
    wanted_rows: int | None
    """How many of its result's first rows are ever read, if not all."""

    def operand(self, position: int, attribute: str = "") -> Value:
        """An input, or the attribute that it was in earlier opsets."""
        given = self.inputs[position] if position < len(self.inputs) else None
        return self.keywords.get(attribute) if given is None else given

    def array(self, position: int) -> Traced:
        return self.counts.array(self.inputs[position])

    def sizes(self, position: int) -> Shape:
        return sizes_of(self.inputs[position])

    def axis(self, default: int) -> int:
        return normal_axis(self.keywords.get("axis", default), len(self.sizes(0)))

    def numbers(self, position: int, attribute: str = "") -> list[Dim]:
        """The elements of an operand that gives sizes, which may be counted."""
        value = self.operand(position, attribute)
        if isinstance(value, CountArray):
            return list(value.elements.flat)
        require(not isinstance(value, Padded | Traced))
        return [] if value is None else host.elements_of(value)

    def integers(self, position: int, attribute: str = "") -> list[int]:
        numbers = self.numbers(position, attribute)
        integers = [number for number in numbers if not isinstance(number, Sym)]
        require(len(integers) == len(numbers))
        return integers

    def conformed(self, position: int, sizes: Sequence[Dim], what: str) -> Traced:
        """An input that must have these sizes."""
        given = self.sizes(position)
        if len(given) != len(sizes):
            raise ValueError(f"{what} must have {len(sizes)} axes, not {len(given)}")
        require(all(a == b or not self.counts.axes((a, b)) for a, b in zip(given, sizes, strict=True)))
        expr = self.array(position).expr
        return Traced(self.xp, operations.conformed(self.xp.builder, expr, self.counts.room(sizes), what))

    def readable(self, value: Value) -> Expr:
        """The value as a routine takes it."""
        return operations.movable(self.xp.builder, self.xp.lift(value))

    def lowered(self, replaced: Mapping[int, Value] | None = None) -> Sequence[Value]:
        """The node's results for the padded arrays, with these in place of some inputs."""
        inputs = [(replaced or {}).get(position, value) for position, value in enumerate(self.inputs)]
        require(not any(is_counted_value(value) for at, value in enumerate(inputs) if at in self.definition.host))
        return self.ordinary([self.counts.array(value) if is_counted_value(value) else value for value in inputs])

    def carrying(self, result: Value, sizes: Iterable[Dim]) -> Value:
        """The result, whose leading axes are counted where `sizes` are."""
        own = list(sizes_of(result))
        for axis, size in enumerate(sizes):
            if self.counts.is_counted(size):
                own[axis] = size
        return self.counts.padded(result, own)


Rule = Callable[[Site], Sequence[Value]]
_RULES: dict[str, Rule] = {}
_ALWAYS: set[str] = set()


def rule(*names: str, always: bool = False) -> Callable[[Rule], Rule]:
    """With `always`, it also lowers the operator where nothing is counted."""

    def register(function: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names, function))
        _ALWAYS.update(names if always else ())
        return function

    return register


def require(condition: bool) -> None:
    if not condition:
        raise NeededOnHostError


def involves_counts(counts: Counts, inputs: Iterable[Value]) -> bool:
    return counts.taken is not None or any(map(is_counted_value, inputs))


def lower(site: Site) -> Sequence[Value]:
    if not involves_counts(site.counts, site.inputs):
        return _RULES[site.node.op](site) if site.node.is_op(*_ALWAYS) else site.lowered()
    try:
        return _lower_counted(site)
    except (DeclinedError, ValueError, IndexError, ZeroDivisionError):
        raise NeededOnHostError from None  # with the true sizes, the next stage does better or names the fault


def _lower_counted(site: Site) -> Sequence[Value]:
    node = site.node
    if any(isinstance(value, CountArray) for value in site.inputs):
        computed = arithmetic.compute(site.counts, node, site.definition, site.inputs, site.keywords)
        if computed is not None:
            return computed
    if not node.is_op(*_RULES) and not site.definition.pointwise:
        require(site.counts.taken is None and not any(isinstance(value, Padded) for value in site.inputs))
        return site.lowered()
    results = _RULES[node.op if node.is_op(*_RULES) else POINTWISE](site)
    largest = max(_elements(site, value) for value in site.inputs)
    padded = (result for result in results if isinstance(result, Padded))
    require(all(_elements(site, result) <= max(largest, _MOST_ELEMENTS) for result in padded))
    return results


def _elements(site: Site, value: Value) -> int:
    return site.xp.env.hint(site.counts.array(value).expr.size) if isinstance(value, Padded | Traced) else 0
