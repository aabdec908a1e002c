"""The schemes. Each says how it stores a layer's weight and what it does to the layer's input."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

from onnx_opt.passes.quantize.formats.grids import Fp8Grid, Grid, Int8Grid
from onnx_opt.passes.quantize.layers import Kind, Layer
from onnx_opt.passes.quantize.targets import Target
from onnx_opt.rewriter.errors import InputError


class Mode(Enum):
    """What happens to a layer's input."""

    STATIC = "static"
    DYNAMIC = "dynamic"
    WEIGHT_ONLY = "weight only"


@dataclass(frozen=True)
class Precision:
    grid: type[Grid]
    mode: Mode

    def __str__(self) -> str:
        return self.grid.name + {Mode.STATIC: "", Mode.DYNAMIC: " dynamic", Mode.WEIGHT_ONLY: " weights"}[self.mode]


INT8_WEIGHTS = Precision(Int8Grid, Mode.WEIGHT_ONLY)


class Scheme:
    name: str
    opset: int
    """The least that can express it."""
    needs_data = False
    """Activations get fixed ranges, which only data can give."""
    learns_from_data = True
    rounds_in_order = False
    """Each layer is rounded on the inputs that the quantized layers before it produce, given the feeds."""

    def precision(self, layer: Layer, target: Target) -> Precision:
        raise NotImplementedError

    def require(self, target: Target) -> None:
        """Raise if the target cannot run this scheme."""


class Int8(Scheme):
    name = "int8"
    opset = 13  # for a scale in each channel
    needs_data = True

    def precision(self, layer: Layer, target: Target) -> Precision:
        if layer.kind not in (Kind.PRODUCT, Kind.CONV):
            return INT8_WEIGHTS
        return Precision(Int8Grid if layer.is_depthwise else target.product_grid, Mode.STATIC)


class DynamicInt8(Scheme):
    name = "int8-dynamic"
    opset = 13
    learns_from_data = False

    def precision(self, layer: Layer, target: Target) -> Precision:
        return Precision(target.product_grid, Mode.DYNAMIC) if layer.kind is Kind.PRODUCT else INT8_WEIGHTS

    def require(self, target: Target) -> None:
        if not target.dynamic_products:
            raise InputError(f"{target.runtime} has no MatMulInteger, which {self.name} needs; choose the scheme int8")


class Int4(Scheme):
    name = "int4"
    opset = 21  # for four-bit types and blocks
    rounds_in_order = True

    def precision(self, layer: Layer, target: Target) -> Precision:
        # A tied weight is a model's output head, its most sensitive layer, and at eight bits the table can share it.
        if layer.kind is not Kind.PRODUCT or layer.is_tied:
            return INT8_WEIGHTS
        whole_blocks = layer.weight.shape[layer.transposed] % target.block_grid.block == 0
        return Precision(target.block_grid, Mode.WEIGHT_ONLY) if whole_blocks else INT8_WEIGHTS


class Fp8(Scheme):
    name = "fp8"
    opset = 19
    needs_data = True

    def precision(self, layer: Layer, target: Target) -> Precision:
        return Precision(Fp8Grid, Mode.STATIC) if layer.kind is Kind.PRODUCT else INT8_WEIGHTS


SCHEMES = {scheme.name: scheme for scheme in (Int8(), DynamicInt8(), Int4(), Fp8())}
