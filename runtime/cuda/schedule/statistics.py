"""A normalization's statistics, from the sums that the product before it leaves."""

from __future__ import annotations

import math
from dataclasses import dataclass

from onnx_opt.rewriter.ir.dtypes import FLOAT32, FLOAT64
from onnx_opt.runtime.cuda.codegen.moments import OWNED_COLUMNS
from onnx_opt.runtime.cuda.ir import movement
from onnx_opt.runtime.cuda.ir.expressions import Apply, Buffer, Expr, Load, Reduce, Scalar, cast
from onnx_opt.runtime.cuda.ir.launches import Kernel
from onnx_opt.runtime.cuda.ir.sizes import dense_strides, fixed
from onnx_opt.runtime.cuda.schedule.choices import Choice, Options
from onnx_opt.runtime.cuda.schedule.loops import usual_pair


@dataclass(frozen=True, kw_only=True)
class Statistics:
    """All sizes are known."""

    x: Load
    """[rows, channels], one image after another."""
    scale: Expr
    epsilon: float
    mean: Load
    factor: Load
    """The scale over the deviation. It is [images, groups, channels of a group, 1], as `mean` and `scale` are."""
    choices: tuple[Choice, ...]
    """Those that compute these two from `x`."""

    @property
    def images(self) -> int:
        return fixed(self.mean.shape[0])

    def moments(self, pieces: int) -> Load:
        """Memory for a product's `Moments`, with so many pieces for each image."""
        unit = math.gcd(fixed(self.mean.shape[2]), OWNED_COLUMNS)
        shape = (2, self.x.shape[1] // unit, self.images * pieces)
        return Load(Buffer(FLOAT32, math.prod(map(fixed, shape))), FLOAT32, shape, dense_strides(shape))

    def kernel(self, options: Options, moments: Load) -> Kernel:
        """In float64, so that the square of a large mean cancels no more than 16-bit storage has lost already."""
        images, groups, channels, _ = shape = self.mean.shape
        to_squares, unit_stride, _ = moments.strides
        units = moments.shape[1] // groups
        pieces = moments.shape[2] // images
        count = fixed(self.x.shape[0] // images * channels)

        def average(offset: int) -> Expr:
            strides = (pieces, units * unit_stride, unit_stride, 1)
            terms = moments.moved((images, groups, units, pieces), strides, offset)
            total = movement.remap(Reduce("add", cast(terms, FLOAT64), 2), shape, [(0, 1), (1, 1), None, None])
            return Apply("multiply", FLOAT64, total, Scalar(1 / count, FLOAT64, shape))

        def single(function: str, *operands: Expr | float) -> Expr:
            known = (each if isinstance(each, Expr) else Scalar(each, FLOAT32, shape) for each in operands)
            return Apply(function, FLOAT32, *(cast(each, FLOAT32) for each in known))

        mean = average(0)
        variance = Apply("subtract", FLOAT64, average(fixed(to_squares)), Apply("multiply", FLOAT64, mean, mean))
        deviation = single("sqrt", single("add", single("maximum", variance, 0), self.epsilon))
        factor = single("divide", self.scale, deviation)
        return usual_pair(options, (cast(mean, FLOAT32), self.mean), (factor, self.factor))
