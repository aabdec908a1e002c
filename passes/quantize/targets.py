"""The runtimes that a quantized graph is laid out for, and what each of them wants."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from onnx_opt.passes.quantize.formats.grids import Int4Grid, Int8Grid, PairedInt8Grid, SignedInt4Grid


class BlockScales(Enum):
    """How a float32 model holds the scales of four-bit blocks."""

    CAST_SCALES = auto()
    """In float16, widened before the DequantizeLinear. ONNX Runtime does that while loading."""
    CAST_WEIGHTS = auto()
    """In float16, with the weights widened after the DequantizeLinear."""
    FLOAT32 = auto()


@dataclass(frozen=True, kw_only=True)
class Costs:
    """Times in units of one float multiplication in a large product. They only decide between two layouts."""

    integer: float
    """An integer multiplication in a large product."""
    float_depthwise: float
    integer_depthwise: float
    integer_patch: float
    """Gathering one input of an integer convolution's patch, which few outputs cannot pay for."""
    conversion: float
    """Taking one element between float and integer form, with its change of layout."""
    weight_byte: float
    """Reading one byte of weights."""
    float_input: float = 0
    """What writing and reading an element of a convolution's input takes more if it is float."""


@dataclass(frozen=True, kw_only=True)
class Target:
    name: str
    runtime: str
    """How messages refer to it."""
    costs: Costs
    product_grid: type[Int8Grid] = Int8Grid
    """For weights that are multiplied by 8-bit inputs."""
    block_grid: type[Int4Grid] = Int4Grid
    block_scales: BlockScales
    zero_points: bool = False
    """Activations are uint8 with a zero point. Otherwise they are symmetric."""
    unsigned: bool = True
    """It takes uint8, which gives a tensor that is never negative one more bit."""
    integer_results: bool = False
    """Its integer convolution takes an int32 bias and can only write integers."""
    integer_pools: bool = True
    integer_tables: bool = True
    """A Gather may read stored integers. Otherwise only a DequantizeLinear may."""
    unpacks_casts: bool = False
    """It computes a Cast and a Mul of constants once, while loading, but a DequantizeLinear in every run."""
    dynamic_products: bool = True
    """It has MatMulInteger."""
    fewest_channels: int = 1
    """A convolution with fewer input channels in a group gains nothing from integers."""

    def is_symmetric(self, lowest: float) -> bool:
        """Whether an activation with this least value is int8 around zero."""
        return not self.zero_points and (lowest < 0 or not self.unsigned)


# Estimates for ONNX Runtime on one x86 core with VNNI.
_CPU = Costs(integer=0.3, float_depthwise=4, integer_depthwise=3, integer_patch=25, conversion=20, weight_byte=1.5)
# From an H100's peaks: int8 has twice the rate of 16 bits, and a byte from memory takes as long as 150 multiplications.
# Conversions are fused into the kernel before them.
_GPU = Costs(
    integer=0.5,
    float_depthwise=60,
    integer_depthwise=45,
    integer_patch=0,
    conversion=0,
    weight_byte=150,
    float_input=300,
)

PORTABLE = Target(
    name="portable",
    runtime="ONNX Runtime",
    costs=_CPU,
    product_grid=PairedInt8Grid,
    block_scales=BlockScales.CAST_SCALES,
    zero_points=True,
    integer_results=True,
    unpacks_casts=True,
)
CUDA = Target(
    name="cuda",
    runtime="a Session on the GPU",
    costs=_GPU,
    block_scales=BlockScales.CAST_WEIGHTS,
    fewest_channels=5,  # tensor cores need many, which neither a depthwise convolution nor an image's first has
)
TENSORRT = Target(
    name="tensorrt",
    runtime="TensorRT",
    costs=_GPU,
    block_grid=SignedInt4Grid,
    block_scales=BlockScales.FLOAT32,
    unsigned=False,
    integer_pools=False,
    integer_tables=False,
    dynamic_products=False,
)
TARGETS = {target.name: target for target in (PORTABLE, CUDA, TENSORRT)}
