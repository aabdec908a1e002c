"""Which values 16 bits cannot hold: known from constants, suspected from operators, or seen on samples."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnx_opt.passes.analysis.masks import masking_nodes
from onnx_opt.rewriter import Constant, Graph, Node, Rewriter, Tensor, Variable
from onnx_opt.rewriter.errors import InputError
from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.dtypes import FLOAT32, Array, DType
from onnx_opt.runtime.cpu.interpreter import Interpreter
from onnx_opt.runtime.support import require_support

# Other inputs will reach further than the samples did.
_HEADROOM = 4
_GROWING = ("Exp", "Pow", "Cosh", "Sinh", "CumSum", "CumProd", "ReduceProd", "ReduceSum", "ReduceSumSquare", "ReduceL1")
_SQUARING_INSIDE = ("ReduceL2", "LpNormalization", "MeanVarianceNormalization", "LRN")
_BOUNDED = frozenset(
    {
        "Softmax",
        "Hardmax",
        "Sigmoid",
        "HardSigmoid",
        "Tanh",
        "Erf",
        "Sin",
        "Cos",
        "Atan",
        "Sign",
        "Softsign",
        "Log",
        "LayerNormalization",
        "RMSNormalization",
        "InstanceNormalization",
        "GroupNormalization",
        "LpNormalization",
        "MeanVarianceNormalization",
    }
)
PRODUCTS = ("MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum", "Attention", "LSTM", "GRU", "RNN")
_SCALINGS = ("Mul", "Div")
# The inputs after these many are bounds, masks or statistics, which do not make the result large.
_DATA_INPUTS = {"Clip": 1, "Attention": 3, "BatchNormalization": 3}


class Risk(enum.IntEnum):
    NONE = 0
    SUSPECT = 1
    """A power, a sum, a count, or what is computed from one until it scales ordinary data."""
    HUGE = 2
    """Computed from a constant that overflows."""


class Ranges:
    """`is_wide` tells the tensors that must stay in float32."""

    def __init__(self, rw: Rewriter, dtype: DType, samples: Sequence[Mapping[str, Any]]) -> None:
        self._dtype, self._limits = dtype, dtypes.limits(dtype)
        self._masking = masking_nodes(rw)
        self._masks: set[Tensor] = set()
        self._risks: dict[Tensor, Risk] = {}
        self._spans: dict[Tensor, tuple[float, float]] = {}
        if samples:
            self._observe(rw.model.graph, samples)
        self._assess(rw.model.graph)

    def must_stay_wide(self, tensor: Tensor) -> bool:
        """Whether the tensor is known, and not merely suspected, to be out of range."""
        return self._risk(tensor, None) == Risk.HUGE or self._was_out_of_range(tensor)

    def is_wide(self, tensor: Tensor, reader: Node | None = None) -> bool:
        if isinstance(tensor, Constant):
            return self._constant_risk(tensor, reader) > Risk.NONE
        return self._risks.get(tensor, Risk.NONE) > Risk.NONE or self._was_out_of_range(tensor)

    def narrowed(self, values: Array) -> Array:
        """Mask values become three quarters of the lowest number: adding a score then neither overflows nor shows."""
        if _span(values)[0] < float(self._limits.min):
            values = np.where(np.isfinite(values), np.maximum(values, 0.75 * float(self._limits.min)), values)
        return values.astype(self._dtype)

    def _observe(self, graph: Graph, samples: Sequence[Mapping[str, Any]]) -> None:
        require_support(graph)
        interpreter = Interpreter(graph)
        for sample in samples:
            inputs = {tensor: _fed(tensor, sample) for tensor in graph.inputs if isinstance(tensor, Variable)}
            for tensor, value in inputs.items():
                self._note(tensor, value)
            interpreter.run(inputs, observe=self._note)

    def _note(self, tensor: Tensor, value: Any) -> None:
        if isinstance(value, np.ndarray) and value.dtype == FLOAT32:
            (low, high), (lowest, highest) = _span(value), self._spans.get(tensor, (0.0, 0.0))
            self._spans[tensor] = min(low, lowest), max(high, highest)

    def _was_out_of_range(self, tensor: Tensor) -> bool:
        low, high = self._spans.get(tensor, (0.0, 0.0))
        largest = high if tensor in self._masks else max(-low, high)
        return largest * _HEADROOM > float(self._limits.max) or 0 < largest < float(self._limits.smallest_normal)

    def _assess(self, graph: Graph) -> None:
        for tensor in graph.inputs:
            if isinstance(tensor, Variable) and tensor.default and self.is_wide(tensor.default):
                self._risks[tensor] = Risk.HUGE
        for node in graph.nodes:
            risk = self._result_risk(node)
            for subgraph in node.subgraphs():
                self._risks.update(dict.fromkeys(subgraph.inputs, risk))
                self._assess(subgraph)
                risk = max([risk, *(self._risk(tensor, None) for tensor in subgraph.outputs)])
            for tensor in node.outputs:
                if risk and tensor.dtype in (FLOAT32, None):
                    self._risks[tensor] = min(risk, Risk.SUSPECT) if tensor in self._spans else risk

    def _result_risk(self, node: Node) -> Risk:
        operands = [tensor for tensor in node.inputs if tensor.name and tensor.dtype in (FLOAT32, None)]
        operands += [value for value in node.attrs.values() if isinstance(value, Constant)]
        if node in self._masking and any(tensor in self._masks or self.is_mask(tensor, node) for tensor in operands):
            self._masks.update(() if node.op == "Attention" else node.outputs)
        if node.op in _BOUNDED:
            return Risk.NONE
        if node.is_op("Cast") and not operands:
            return Risk.SUSPECT if _may_not_fit(node.inputs[0]) else Risk.NONE
        risks = [self._risk(tensor, node) for tensor in operands]
        risks = risks[: _DATA_INPUTS.get(node.op)]
        if Risk.HUGE in risks and not (node.is_op("Div") and risks[-1] == Risk.HUGE):
            return Risk.HUGE
        if node.is_op(*_GROWING, "Range") or squares(node):
            return Risk.SUSPECT
        varying = [risk for tensor, risk in zip(operands, risks, strict=False) if not isinstance(tensor, Constant)]
        ends = node.is_op(*PRODUCTS) and len(varying) > 0 and not _is_outer_product(node)
        if (
            ends
            or (node.is_op(*_SCALINGS) and len(varying) == 2 and not all(varying))
            or node.outputs[0] in self._masks
        ):
            return Risk.NONE
        return min(max(risks, default=Risk.NONE), Risk.SUSPECT)

    def _risk(self, tensor: Tensor, reader: Node | None) -> Risk:
        return (
            self._constant_risk(tensor, reader) if isinstance(tensor, Constant) else self._risks.get(tensor, Risk.NONE)
        )

    def _constant_risk(self, constant: Constant, reader: Node | None) -> Risk:
        if constant.dtype != FLOAT32:
            return Risk.NONE
        low, high = self._constant_span(constant)
        smallest = float(self._limits.smallest_normal)
        if max(-low, high) > float(self._limits.max):
            return Risk.NONE if self.is_mask(constant, reader) else Risk.HUGE
        if reader and reader.is_op("Div") and constant is reader.inputs[1]:
            return Risk.SUSPECT if (np.abs(constant.values) < smallest).any() else Risk.NONE
        is_negligible = reader is not None and reader.is_op(*PRODUCTS) and constant not in reader.inputs[:2]
        return Risk.SUSPECT if 0 < max(-low, high) < smallest and not is_negligible else Risk.NONE

    def is_mask(self, tensor: Tensor, reader: Node | None) -> bool:
        """Whether the tensor is a constant with one huge negative value, which this reader only uses to mask."""
        if not isinstance(tensor, Constant) or tensor.dtype != FLOAT32 or reader not in self._masking:
            return False
        if reader and reader.is_op("Attention") and tensor is not reader.input(3):
            return False
        low, high = self._constant_span(tensor)
        if high > float(self._limits.max) or low * _HEADROOM > float(self._limits.min):
            return False
        values = tensor.values
        return bool(np.isin(values[values * np.float64(_HEADROOM) < float(self._limits.min)], (low, -np.inf)).all())

    def _constant_span(self, constant: Constant) -> tuple[float, float]:
        if constant not in self._spans:
            self._spans[constant] = _span(constant.values)
        return self._spans[constant]


def squares(node: Node) -> bool:
    return node.is_op(*_SQUARING_INSIDE) or (node.is_op("Mul") and node.inputs[0] is node.inputs[1])


def _is_outer_product(node: Node) -> bool:
    """Such as positions times frequencies, which make angles."""
    shapes = [tensor.shape or (0, 0) for tensor in node.inputs]
    return node.is_op("Einsum", "MatMul") and (shapes[0][-1] == 1 or all(len(shape) == 1 for shape in shapes))


def _may_not_fit(source: Tensor) -> bool:
    """Whether a cast from this tensor can give more than 16 bits hold, or was written to gain precision."""
    return source.dtype is None or source.dtype.itemsize > (2 if isinstance(source, Constant) else 1)


def _span(values: Array) -> tuple[float, float]:
    """The least and the greatest of zero and the finite values."""
    low, high = float(values.min(initial=0)), float(values.max(initial=0))
    return (low, high) if np.isfinite([low, high]).all() else _span(values[np.isfinite(values)])


def _fed(tensor: Variable, sample: Mapping[str, Any]) -> Any:
    if tensor.name in sample:
        return sample[tensor.name]
    if tensor.default is None:
        raise InputError(f"a sample has no value for the input {tensor.name!r}; add one")
    return tensor.default.values
