"""What a profile reports."""

from dataclasses import dataclass


@dataclass(frozen=True)
class KernelRecord:
    """One kernel or library call on the GPU, or one node on the CPU."""

    name: str
    nodes: tuple[str, ...]
    """The names of the nodes that it computes."""
    start_us: float
    duration_us: float
    bytes: int
    """Bytes read and written."""
    flops: int
    """Floating-point operations; 0 where they are not counted."""
    roofline: float | None
    """The share of the device's peak that it reaches, where that peak is known."""
