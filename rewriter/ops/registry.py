"""One definition for each operator: how to compute it, what shape it gives, and what it needs on the host."""

from __future__ import annotations

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar, Unpack, get_args, get_origin

import numpy as np

from onnx_opt.rewriter.io.attributes import schema_of
from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.dtypes import DType
from onnx_opt.rewriter.ir.graph import Graph
from onnx_opt.rewriter.ir.info import Info
from onnx_opt.rewriter.ir.node import Node
from onnx_opt.rewriter.ir.tensors import Constant

XP: TypeAlias = Any
"""NumPy, CuPy, or the symbolic namespace that turns a formula into kernel source."""
Value: TypeAlias = Any
"""An array of that namespace. A sequence is a list of them, and an empty optional is None."""
ShapeRule: TypeAlias = Callable[..., Info | Sequence[Info]]
F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Body:
    """A subgraph attribute as `compute` receives it: call it with the subgraph's inputs."""

    graph: Graph
    run: Callable[..., list[Value]]

    def __call__(self, *inputs: Value) -> list[Value]:
        return self.run(*inputs)


@dataclass(frozen=True)
class Operator:
    """See `operator` for the fields."""

    domain: str
    name: str
    since: int
    compute: Callable[..., Any]
    shape: ShapeRule | None
    host: frozenset[int]
    pointwise: bool
    widen: bool
    random: bool
    numpy_only: bool
    foldable: Callable[..., bool] | None
    body_inputs: Callable[..., Sequence[Info]] | None = None

    def arguments(self, node: Node, function: Callable[..., Any]) -> dict[str, Any]:
        """The keywords that `function`, one of this operator's, takes for `node`."""
        keywords = {name: value.values if isinstance(value, Constant) else value for name, value in node.attrs.items()}
        wanted = _parameters(function)
        if "opset" in wanted:
            keywords["opset"] = node.opset
        if "outputs" in wanted:
            keywords["outputs"] = len(node.outputs)
        return keywords

    def unknown_attributes(self, node: Node) -> list[str]:
        known = _attribute_names(self.compute)
        return [] if known is None else [name for name in node.attrs if name not in known]

    def run(self, xp: XP, inputs: Sequence[Value], keywords: Mapping[str, Any]) -> tuple[Value, ...]:
        inputs = without_trailing_gaps(inputs)
        narrow = next((x.dtype for x in inputs if _is_narrow_float(x)), None) if self.widen else None
        if narrow is None:
            return _as_tuple(self.compute(xp, *inputs, **keywords))
        wide = [x.astype(dtypes.FLOAT32) if _is_narrow_float(x) else x for x in inputs]
        results = _as_tuple(self.compute(xp, *wide, **keywords))
        if not _is_narrow_float(inputs[0]) and inputs[0].dtype == dtypes.FLOAT32:
            return results
        return tuple(y.astype(narrow) if y is not None and y.dtype == dtypes.FLOAT32 else y for y in results)


_OPERATORS: dict[tuple[str, str], list[Operator]] = defaultdict(list)
# ONNX Runtime's tools put these in the standard domain at any opset.
_WRITTEN_WITHOUT_SCHEMA = frozenset({"LayerNormalization", "SimplifiedLayerNormalization"})


def operator(
    name: str,
    *,
    domain: str = "",
    since: int = 1,
    shape: ShapeRule | None = None,
    host: Sequence[str] = (),
    pointwise: bool = False,
    widen: bool = False,
    random: bool = False,
    numpy_only: bool = False,
    foldable: Callable[..., bool] | None = None,
    body_inputs: Callable[..., Sequence[Info]] | None = None,
) -> Callable[[F], F]:
    """Define an operator as `compute(xp, *inputs, **attributes)`, which never changes its inputs.

    Omitted inputs are None and several outputs are a tuple. Tensor attributes arrive as NumPy arrays,
    and subgraphs as `Body` (as `Graph` in a shape rule). A keyword parameter named `opset`
    or `outputs` receives the node's opset or its number of outputs.

    since: the first opset with this meaning; it holds until a later definition's.
    shape: takes an `Info` for each input and the same keywords, and returns the outputs' `Info`.
        Without it, or if it raises NotKnownError, onnx's inference is asked.
    host: the parameters that must be NumPy arrays, such as shapes and axes.
    pointwise: each output element depends only on the matching elements of the broadcast inputs.
    widen: floats narrower than 32 bits are computed in float32, and the results are narrowed again.
    random: two runs can differ, so nodes are neither folded nor merged.
    numpy_only: it always runs on the host.
    foldable: takes what `shape` takes; False where runtimes disagree on the result, so passes leave the node.
    body_inputs: takes what `shape` takes, and returns what holds for its subgraph's inputs on every call.
    """

    def register(compute: F) -> F:
        positions = frozenset(list(_parameters(compute)).index(parameter) - 1 for parameter in host)
        versions = _OPERATORS[domain, name]
        versions[:] = [version for version in versions if version.since != since]
        traits = pointwise, widen, random, numpy_only
        versions.append(Operator(domain, name, since, compute, shape, positions, *traits, foldable, body_inputs))
        versions.sort(key=lambda version: version.since)
        _lookup.cache_clear()
        return compute

    return register


def definition(node: Node) -> Operator | None:
    return _lookup(node.domain, node.op, node.opset)


def all_operators() -> list[Operator]:
    return [version for key in sorted(_OPERATORS) for version in _OPERATORS[key]]


def without_trailing_gaps(inputs: Sequence[Any]) -> Sequence[Any]:
    """Omitted last inputs are dropped, so that a parameter can be an input in one opset and an attribute in another."""
    while len(inputs) > 1 and inputs[-1] is None:
        inputs = inputs[:-1]
    return inputs


@functools.cache
def _lookup(domain: str, name: str, opset: int) -> Operator | None:
    if not domain and name not in _WRITTEN_WITHOUT_SCHEMA and schema_of(domain, name, opset) is None:
        return None
    return next((version for version in reversed(_OPERATORS.get((domain, name), ())) if version.since <= opset), None)


@functools.cache
def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function).parameters


@functools.cache
def _attribute_names(compute: Callable[..., Any]) -> frozenset[str] | None:
    """None if it takes any. A `**keywords: Unpack[...]` parameter takes the keys of that TypedDict."""
    names = set(_parameters(compute))
    for parameter in _parameters(compute).values():
        if parameter.kind is parameter.VAR_KEYWORD:
            if get_origin(parameter.annotation) is not Unpack:
                return None
            names.update(get_args(parameter.annotation)[0].__annotations__)
    return frozenset(names)


def _is_narrow_float(value: Value) -> bool:
    dtype: DType | None = getattr(value, "dtype", None)
    return dtype is not None and dtype.itemsize < 4 and dtypes.is_float(dtype)


def _as_tuple(results: Any) -> tuple[Value, ...]:
    results = results if isinstance(results, tuple) else (results,)
    return tuple(np.asarray(y) if isinstance(y, np.generic) else y for y in results)
