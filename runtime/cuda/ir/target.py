"""What differs between GPUs.

The limits of a family are those of the table "Technical Specifications per Compute Capability" in NVIDIA's CUDA
programming guide. Its peaks follow from the white papers of the architectures.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Arithmetic = Literal["float64", "float32", "split float32", "tf32", "16-bit", "8-bit"]
"""The kind of unit that a launch's operations run on. The last four are tensor cores."""

MOST_BLOCKS = 2**31 - 1
"""Along the first axis of a grid. Kernels use the second only for a cluster, and never the third."""
MOST_THREADS = 1024
MOST_CLUSTER_BLOCKS = 8
MOST_ARGUMENT_BYTES = 4096
REGISTERS = 65536
"""Of one multiprocessor."""
RESERVED_SHARED_BYTES = 1024
"""What the driver takes for each block."""
OLDEST_CAPABILITY = 80


@dataclass(frozen=True)
class Family:
    shared_kilobytes: int
    """The most shared memory that a block can have."""
    resident_threads: int
    resident_blocks: int
    """These two are what a multiprocessor holds at once."""
    float64_flops: int
    float32_flops: int
    tensor_flops: int
    """These three are for one multiprocessor and clock. The last is for dense 16-bit operands with float32 sums."""


FAMILIES = {
    80: Family(163, 2048, 32, 128, 128, 2048),
    86: Family(99, 1536, 16, 4, 256, 1024),
    89: Family(99, 1536, 24, 4, 256, 1024),
    90: Family(227, 2048, 32, 256, 256, 4096),
    100: Family(227, 2048, 32, 128, 256, 8192),
    120: Family(99, 1536, 24, 4, 256, 1024),
}
"""By compute capability times ten."""


@dataclass(frozen=True)
class Target:
    """The GPU that code is generated for."""

    capability: int
    """Compute capability times ten."""
    multiprocessors: int
    memory_bytes: int
    shared_bytes: int
    """The most shared memory that a block can have."""
    clock_mhz: float = 1500
    bytes_per_microsecond: float = 1e6
    """The memory's peak."""
    is_geforce: bool = False
    """GeForce cards sum floats on tensor cores at half the rate of the other cards with their chip."""

    @staticmethod
    def of_family(capability: int, multiprocessors: int, memory_bytes: int) -> Target:
        """A GPU with its family's documented limits."""
        return Target(capability, multiprocessors, memory_bytes, FAMILIES[capability].shared_kilobytes << 10)

    @property
    def family(self) -> Family:
        """A capability that is not listed counts as the nearest below it."""
        return FAMILIES[max(known for known in FAMILIES if known <= self.capability)]

    @property
    def has_warpgroups(self) -> bool:
        """Whether it has `wgmma`. Our kernels use clusters only along with that."""
        return self.capability == 90

    @property
    def has_dependent_launch(self) -> bool:
        return self.capability >= 90

    @property
    def has_float8(self) -> bool:
        return self.capability >= 89

    def resident_blocks(self, threads: int, registers: int, shared_bytes: int) -> int:
        """How many such blocks one multiprocessor holds."""
        room = self.shared_bytes + RESERVED_SHARED_BYTES
        return min(
            self.family.resident_blocks,
            self.family.resident_threads // threads,
            REGISTERS // (threads * registers),
            room // (shared_bytes + RESERVED_SHARED_BYTES),
        )

    def flops_per_microsecond(self, arithmetic: Arithmetic) -> float:
        family = self.family
        floats = family.tensor_flops // 2 if self.is_geforce else family.tensor_flops
        per_clock = {
            "float64": family.float64_flops,
            "float32": family.float32_flops,
            "split float32": floats // 4,
            "tf32": floats // 2,
            "16-bit": floats,
            "8-bit": 2 * family.tensor_flops,
        }
        return per_clock[arithmetic] * self.multiprocessors * self.clock_mhz
