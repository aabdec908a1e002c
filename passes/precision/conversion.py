"""The pass that changes types, and puts one cast wherever a tensor is read in another type than it is written in."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnx_opt.passes.analysis.products import PRODUCTS
from onnx_opt.passes.analysis.ranges import Ranges
from onnx_opt.passes.precision.choice import TYPE_BLIND, Choice
from onnx_opt.rewriter import Constant, Graph, Node, Pass, Rewriter, Tensor, Variable
from onnx_opt.rewriter.errors import InputError, UnsupportedError
from onnx_opt.rewriter.inference import forget, infer_graph
from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.dtypes import FLOAT32, DType
from onnx_opt.rewriter.ir.info import Info
from onnx_opt.rewriter.passes import OLDEST_OPSET

_TYPES = {"fp16": dtypes.FLOAT16, "bf16": dtypes.BFLOAT16}
_FIRST_OPSET = {"fp16": OLDEST_OPSET, "bf16": 13}


class ConvertPrecision(Pass):
    """Compute in "fp16" or "bf16" whatever can be. `samples` are feeds by name, and show what would overflow."""

    name = "convert-precision"
    description = "Compute in 16 bits, except where values would not fit."
    exact = False

    def __init__(
        self, precision: str, *, keep_io_types: bool = True, samples: Sequence[Mapping[str, Any]] = ()
    ) -> None:
        if precision not in _TYPES:
            raise InputError(f"cannot convert to the precision {precision!r}; choose {' or '.join(_TYPES)}")
        self.precision, self._keep_io_types, self._samples = precision, keep_io_types, list(samples)

    def run(self, rw: Rewriter) -> None:
        graph, dtype, opset = rw.model.graph, _TYPES[self.precision], _FIRST_OPSET[self.precision]
        if not rw.can_use(opset):
            raise UnsupportedError(f"{self.precision} needs opset {opset}, not {rw.opset}; convert the opset as well")
        infer_graph(graph)
        ranges = Ranges(graph, dtype, rw.options, self._samples)
        choice = Choice(rw, dtype, ranges, self._keep_io_types)
        if not rw.options.for_runtime and (why := _why_futile(graph, dtype, choice)):
            warnings.warn(f"{self.precision} {why}", stacklevel=2)
        if choice.narrow or choice.narrow_io:
            _Retyping(graph, dtype, ranges, choice, max(opset, rw.opset)).apply()
            forget(graph)
            _remove_empty_casts(rw)
            rw.changes += len(choice.narrow) + len(choice.narrow_io)


def _why_futile(graph: Graph, dtype: DType, choice: Choice) -> str | None:
    """What to tell a user whose model would come back as slow and as large as it was."""
    nodes = list(graph.walk())
    types = {x.dtype for node in nodes for x in (*node.inputs, *node.outputs) if dtypes.is_float(x.dtype)}
    products = [node for node in nodes if node.is_op(*PRODUCTS) and node.inputs[0].dtype == FLOAT32]
    if not choice.narrow and FLOAT32 not in types:
        found = " and ".join(sorted(map(str, types))) or "integers"
        return f"converted nothing: only float32 is converted, and the model computes in {found}; export it in float32"
    if choice.narrow and (not products or any(node in choice.narrow for node in products)):
        return None
    what = "no product or convolution" if choice.narrow else "nothing"
    return f"converted {what}: the nodes need float32, or have no {dtype} in this opset; --explain says why for each"


class _Retyping:
    def __init__(self, graph: Graph, dtype: DType, ranges: Ranges, choice: Choice, opset: int) -> None:
        self._main, self._dtype, self._ranges, self._choice, self._opset = graph, dtype, ranges, choice, opset
        self._twins: dict[tuple[Tensor, DType], Tensor] = {}
        self._homes = {tensor: inner for inner in (graph, *graph.subgraphs(recursive=True)) for tensor in inner.inputs}
        self._added: dict[Graph, list[Node]] = defaultdict(list)

    def apply(self) -> None:
        nodes = list(self._main.walk())
        reads = [(node, index) for node in nodes for index, tensor in enumerate(node.inputs) if tensor.dtype == FLOAT32]
        returns = [(self._main, index, tensor in self._choice.narrow_io) for index, tensor in _floats(self._main)]
        for node in nodes:
            narrow = self._choice.narrow[node].outputs if node in self._choice.narrow else frozenset()
            returns += [(inner, index, index in narrow) for inner in node.subgraphs() for index, _ in _floats(inner)]
        self._retype_inputs()
        for node in nodes:
            if node not in self._choice.narrow:
                self._shrink_masks(node)
        for node in self._choice.narrow:
            self._retype_results(node)
        for node, index in reads:
            if not node.is_op(*TYPE_BLIND):
                is_narrow = node in self._choice.narrow and index in self._choice.narrow[node].inputs
                node.set_input(index, self._as(node.inputs[index], self._dtype if is_narrow else FLOAT32))
        for graph, index, is_narrow in returns:
            self._return(graph, index, self._dtype if is_narrow else FLOAT32)
        for graph, added in self._added.items():
            graph.nodes += added
        for graph in (self._main, *self._main.subgraphs(recursive=True)):
            graph.claim()
        self._main.toposort().cleanup()

    def _retype_inputs(self) -> None:
        for tensor in self._main.inputs:
            if isinstance(tensor, Variable) and tensor in self._choice.narrow_io:
                tensor.learn(Info(self._dtype, tensor.shape))
                tensor.default = tensor.default and self._narrow_constant(tensor.default)

    def _shrink_masks(self, node: Node) -> None:
        """A mask that a wide node computes is narrowed later, and must not become infinite then."""
        for index, tensor in enumerate(node.inputs):
            if self._ranges.is_mask(tensor, node):
                node.set_input(index, Constant(tensor.name, self._narrow_constant(tensor).values.astype(FLOAT32)))
        if node.is_op("ConstantOfShape") and (fill := node.attrs.get("value")) and self._ranges.is_mask(fill, node):
            node.attrs["value"] = Constant("", self._narrow_constant(fill).values.astype(FLOAT32))

    def _retype_results(self, node: Node) -> None:
        for index in self._choice.narrow[node].outputs:
            result = node.outputs[index]
            assert isinstance(result, Variable)
            result.learn(Info(self._dtype, result.shape))
        if node.op == "ConstantOfShape":
            zero = Constant("", np.zeros(1, FLOAT32))
            node.attrs["value"] = self._narrow_constant(node.attrs.get("value", zero))

    def _as(self, tensor: Tensor, dtype: DType) -> Tensor:
        """The tensor in this type. Its cast goes into the graph that defines it, so that every reader shares it."""
        if tensor.dtype == dtype:
            return tensor
        if (tensor, dtype) not in self._twins:
            is_constant = isinstance(tensor, Constant)
            self._twins[tensor, dtype] = self._narrow_constant(tensor) if is_constant else self._cast(tensor, dtype)
        return self._twins[tensor, dtype]

    def _cast(self, tensor: Tensor, dtype: DType, graph: Graph | None = None) -> Tensor:
        producer, source = tensor.producer, tensor
        graph = graph or (producer.graph if producer else self._homes[tensor])
        assert graph is not None
        if producer and producer.is_op("Cast") and tensor.dtype == FLOAT32:
            source = producer.inputs[0]
        result = Variable(f"{tensor.name}_{dtype}", dtype, tensor.shape)
        self._added[graph].append(
            Node("Cast", "", {"to": dtypes.to_onnx(dtype)}, [source], [result], opset=self._opset)
        )
        self._added[graph][-1].graph = graph
        return result

    def _narrow_constant(self, constant: Tensor) -> Constant:
        assert isinstance(constant, Constant)
        return Constant(constant.name, self._ranges.narrowed(constant.values))

    def _return(self, graph: Graph, index: int, dtype: DType) -> None:
        """Make the graph return this type, under the same name."""
        old = graph.outputs[index]
        if old.dtype == dtype:
            return
        is_local = isinstance(old, Constant) or (old.producer and old.producer.graph is graph)
        new = self._as(old, dtype) if is_local else self._cast(old, dtype, graph)
        graph.outputs[index] = new
        if is_local and not new.is_output:
            new.name, old.name = old.name, f"{old.name}_{old.dtype}"
            new.declared, old.declared, old.is_output, new.is_output = old.declared, None, False, True


def _floats(graph: Graph) -> list[tuple[int, Tensor]]:
    return [(index, tensor) for index, tensor in enumerate(graph.outputs) if tensor.dtype == FLOAT32]


def _remove_empty_casts(rw: Rewriter) -> None:
    for node in rw.nodes():
        is_empty = node.is_op("Cast") and node.inputs[0].dtype == dtypes.from_onnx(node.attrs["to"])
        if is_empty and not rw.keeps(node):
            rw.replace(node.outputs[0], node.inputs[0])
