"""What the user asks of the quantizer."""

from __future__ import annotations

from dataclasses import dataclass

from onnx_opt.passes.quantize.algorithms.ranges import METHODS
from onnx_opt.passes.quantize.layers import Layer
from onnx_opt.passes.quantize.schemes import SCHEMES, Precision, Scheme
from onnx_opt.passes.quantize.targets import TARGETS, Target
from onnx_opt.rewriter.errors import InputError


@dataclass(frozen=True)
class Settings:
    scheme: Scheme
    target: Target
    ranges: str

    @staticmethod
    def named(*, scheme: str, target: str, ranges: str) -> Settings:
        options = ("scheme", scheme, SCHEMES), ("target", target, TARGETS), ("ranges", ranges, METHODS)
        for option, value, choices in options:
            if value not in list(choices):
                raise InputError(f"unknown {option} {value!r}; choose one of {', '.join(choices)}")
        SCHEMES[scheme].require(TARGETS[target])
        return Settings(SCHEMES[scheme], TARGETS[target], ranges)

    def precision(self, layer: Layer) -> Precision:
        return self.scheme.precision(layer, self.target)
