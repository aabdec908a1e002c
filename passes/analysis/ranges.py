"""Which values 16 bits cannot hold: known from constants, suspected from operators, estimated, or seen on samples."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnx_opt.passes.analysis.costs import Cost
from onnx_opt.passes.analysis.estimates import Estimates, is_spelled_norm
from onnx_opt.passes.analysis.flows import crossings
from onnx_opt.passes.analysis.masks import masking_nodes
from onnx_opt.passes.analysis.observation import Spans, observe, observe_generated
from onnx_opt.passes.analysis.products import INTEGER_PRODUCTS, PRODUCTS, is_outer_product
from onnx_opt.rewriter import Constant, Graph, Node, Options, Tensor, Variable
from onnx_opt.rewriter.ir import dims, dtypes
from onnx_opt.rewriter.ir.dtypes import FLOAT32, Array, DType
from onnx_opt.rewriter.ir.scans import finite_span

# Other inputs will reach further than the samples did.
_HEADROOM = 4
# In flan-t5, real text reaches up to three quarters of an estimate.
_ESTIMATE_HEADROOM = 2
# What one generated sample may cost: seconds when a model is converted, and a fraction of one when a Session starts.
_CONVERSION_BUDGET = Cost(flops=2e11, elements=2**26)
_SESSION_BUDGET = Cost(flops=1e10, elements=2**23)
_GROWING = ("Exp", "Pow", "Cosh", "Sinh", "CumSum", "CumProd", "ReduceProd", "ReduceSum", "ReduceSumSquare", "ReduceL1")
_LONGEST_SHORT_SUM = 4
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
        "SimplifiedLayerNormalization",
        "InstanceNormalization",
        "GroupNormalization",
        "LpNormalization",
        "MeanVarianceNormalization",
    }
)
_SCALINGS = ("Mul", "Div")
# The inputs after these many are bounds, masks or statistics, which do not make the result large.
_DATA_INPUTS = {"Clip": 1, "Attention": 3, "BatchNormalization": 3}


class Risk(enum.IntEnum):
    NONE = 0
    SUSPECT = 1
    """A power, a sum, a count, or what is computed from one until it scales ordinary data."""
    HUGE = 2
    """Estimated to overflow, or computed from a constant that does."""


class Ranges:
    """`is_wide` tells the tensors that must stay in float32. Without `samples`, one is generated if that is cheap."""

    def __init__(self, graph: Graph, dtype: DType, options: Options, samples: Sequence[Mapping[str, Any]] = ()) -> None:
        self._dtype = dtype
        self._for_runtime = options.for_runtime
        self._limits = dtypes.limits(dtype)
        self._masking = masking_nodes(graph, options)
        self._masks: set[Tensor] = set()
        self._risks: dict[Tensor, Risk] = {}
        self._constant_spans: Spans = {}
        self._samples_are_real = bool(samples)
        self._spans: Spans = {}
        if samples:
            self._spans = observe(graph, samples)
        elif dtype == dtypes.FLOAT16:  # bfloat16 has float32's range
            self._spans = observe_generated(graph, _SESSION_BUDGET if options.for_runtime else _CONVERSION_BUDGET)
        fills = {tensor for node in self._masking for tensor in node.inputs if self.is_mask(tensor, node)}
        self._estimates = Estimates(graph, fills)
        self._assess(graph)

    def holds_mask(self, tensor: Tensor) -> bool:
        """Whether a mask's huge negative fill reaches the tensor."""
        return tensor in self._masks

    def must_stay_wide(self, tensor: Tensor) -> bool:
        """Whether the tensor is known, and not merely suspected, to be out of range."""
        return self._risk(tensor, None) == Risk.HUGE or self._was_out_of_range(tensor)

    def is_wide(self, tensor: Tensor, reader: Node | None = None) -> bool:
        if isinstance(tensor, Constant):
            return self._constant_risk(tensor, reader) > Risk.NONE
        return self._risks.get(tensor, Risk.NONE) > Risk.NONE or self._was_out_of_range(tensor)

    def vanishes(self, constant: Constant) -> bool:
        """Whether any element is too small for the type to hold it with its full precision."""
        return bool((np.abs(constant.values) < float(self._limits.smallest_normal)).any())

    def narrowed(self, values: Array) -> Array:
        """Mask values become three quarters of the lowest number: adding a score then neither overflows nor shows."""
        if finite_span(values)[0] < float(self._limits.min):
            values = np.where(np.isfinite(values), np.maximum(values, 0.75 * float(self._limits.min)), values)
        return values.astype(self._dtype)

    def _was_out_of_range(self, tensor: Tensor) -> bool:
        low, high = self._spans.get(tensor, (0.0, 0.0))
        largest = high if tensor in self._masks else max(-low, high)
        return largest * _HEADROOM > float(self._limits.max) or 0 < largest < float(self._limits.smallest_normal)

    def _assess(self, graph: Graph, *, repeat_loops: bool = True) -> None:
        for tensor in graph.inputs:
            if isinstance(tensor, Variable) and tensor.default and self.is_wide(tensor.default):
                self._risks[tensor] = Risk.HUGE
        for node in graph.nodes:
            risk = self._result_risk(node)
            if node.is_op("If", "Loop", "Scan"):
                self._assess_control_flow(node, repeat_loops)
                continue
            for subgraph in node.subgraphs():
                self._risks.update(dict.fromkeys(subgraph.inputs, risk))
                self._assess(subgraph, repeat_loops=repeat_loops)
                risk = max([risk, *(self._risk(tensor, None) for tensor in subgraph.outputs)])
            for tensor in node.outputs:
                if tensor.dtype in (FLOAT32, None):
                    self._risks[tensor] = self._refined(tensor, risk)

    def _assess_control_flow(self, node: Node, repeat_loops: bool) -> None:
        """A body is assessed once more, with what its first round carries over."""
        self._cross(node)
        for subgraph in node.subgraphs():
            self._assess(subgraph, repeat_loops=repeat_loops)
            self._cross(node)
            if repeat_loops and subgraph.inputs:
                self._assess(subgraph, repeat_loops=False)
                self._cross(node)

    def _cross(self, node: Node) -> None:
        for source, target in crossings(node):
            self._risks[target] = max(self._risk(source, None), self._risk(target, None))

    def _refined(self, tensor: Tensor, risk: Risk) -> Risk:
        """The risk that the operators suggest, corrected by the estimate and by real samples."""
        peak = self._estimates.peak(tensor)
        if peak is not None and peak * _ESTIMATE_HEADROOM > float(self._limits.max):
            return Risk.HUGE
        if peak and peak < float(self._limits.smallest_normal):
            return max(risk, Risk.SUSPECT)
        is_in_range = peak is not None or (self._samples_are_real and tensor in self._spans)
        return min(risk, Risk.SUSPECT) if is_in_range else risk

    def _result_risk(self, node: Node) -> Risk:
        operands = [tensor for tensor in node.inputs if tensor.name and tensor.dtype in (FLOAT32, None)]
        operands += [value for value in node.attrs.values() if isinstance(value, Constant)]
        if node in self._masking and any(tensor in self._masks or self.is_mask(tensor, node) for tensor in operands):
            self._masks.update(() if node.op == "Attention" else node.outputs)
        if node.op in _BOUNDED or is_spelled_norm(node) or _scales_integer_sums(node):
            return Risk.NONE
        if node.is_op("Cast") and not operands:
            # A converted file keeps a weight's cast. Without it, ONNX Runtime may fail to load a subgraph's product.
            widens_weight = self._for_runtime and _is_dequantized_half(node.inputs[0])
            return Risk.SUSPECT if _may_not_fit(node.inputs[0]) and not widens_weight else Risk.NONE
        risks = [self._risk(tensor, node) for tensor in operands]
        risks = risks[: _DATA_INPUTS.get(node.op)]
        if Risk.HUGE in risks and not (node.is_op("Div") and risks[-1] == Risk.HUGE):
            return Risk.HUGE
        if (node.is_op(*_GROWING, "Range") and not _is_short_sum(node)) or squares(node):
            return Risk.SUSPECT
        varying = [risk for tensor, risk in zip(operands, risks, strict=False) if not isinstance(tensor, Constant)]
        ends = node.is_op(*PRODUCTS) and len(varying) > 0 and not is_outer_product(node)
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
            return Risk.SUSPECT if self.vanishes(constant) else Risk.NONE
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
        if constant not in self._constant_spans:
            self._constant_spans[constant] = finite_span(constant.values)
        return self._constant_spans[constant]


def squares(node: Node) -> bool:
    return node.is_op(*_SQUARING_INSIDE) or (node.is_op("Mul") and node.inputs[0] is node.inputs[1])


def _is_short_sum(node: Node) -> bool:
    """It grows no more than a few Adds do. A lowered Resize sums its taps this way."""
    if not node.is_op("ReduceSum") or node.inputs[0].shape is None or node.outputs[0].shape is None:
        return False
    terms = dims.exact_quotient(dims.volume(node.inputs[0].shape), dims.volume(node.outputs[0].shape) or 1)
    return isinstance(terms, int) and terms <= _LONGEST_SHORT_SUM


def _scales_integer_sums(node: Node) -> bool:
    """The sums of a quantized product, times their scale, are ordinary activations again."""
    casts = [tensor.producer for tensor in node.inputs if tensor.producer and tensor.producer.is_op("Cast")]
    sources = [cast.inputs[0].producer for cast in casts if cast]
    return node.is_op("Mul") and any(source and source.is_op(*INTEGER_PRODUCTS) for source in sources)


def _may_not_fit(source: Tensor) -> bool:
    """Whether a cast from this tensor can give more than 16 bits hold, or was written to gain precision."""
    return source.dtype is None or source.dtype.itemsize > (2 if isinstance(source, Constant) else 1)


def _is_dequantized_half(tensor: Tensor) -> bool:
    """A weight whose scales are stored in float16 has that type, and is cast only to match its layer."""
    node = tensor.producer
    if not node or not node.is_op("DequantizeLinear") or tensor.dtype != dtypes.FLOAT16:
        return False
    return isinstance(node.inputs[0], Constant)
