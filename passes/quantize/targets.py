"""The runtimes that a quantized graph is laid out for, and what each of them wants."""

from __future__ import annotations

from dataclasses import dataclass

from onnx_opt.passes.quantize.formats.grids import Int8Grid, PairedInt8Grid


@dataclass(frozen=True, kw_only=True)
class Target:
    name: str
    runtime: str
    """How messages refer to it."""
    product_grid: type[Int8Grid] = Int8Grid
    """For weights that are multiplied by 8-bit inputs."""
    zero_points: bool = False
    """Activations are uint8 with a zero point. Otherwise they are symmetric."""
    unsigned: bool = True
    """It takes uint8, which gives a tensor that is never negative one more bit."""
    integer_results: bool = False
    """Its integer convolution takes an int32 bias and can only write integers."""
    integer_pools: bool = True
    dynamic_products: bool = True
    """It has MatMulInteger."""
    fewest_channels: int = 1
    """A convolution with fewer input channels in a group gains nothing from integers."""

    def is_symmetric(self, lowest: float) -> bool:
        """Whether an activation with this least value is int8 around zero."""
        return not self.zero_points and (lowest < 0 or not self.unsigned)


PORTABLE = Target(
    name="portable", runtime="ONNX Runtime", product_grid=PairedInt8Grid, zero_points=True, integer_results=True
)
# Tensor cores need many input channels, which neither a depthwise convolution nor an image's first has.
CUDA = Target(name="cuda", runtime="the GPU", fewest_channels=5)
TENSORRT = Target(name="tensorrt", runtime="TensorRT", unsigned=False, integer_pools=False, dynamic_products=False)
TARGETS = {target.name: target for target in (PORTABLE, CUDA, TENSORRT)}
