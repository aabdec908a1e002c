"""Times each launch of a run by itself."""

from __future__ import annotations

from onnx_opt.runtime.cuda.driver.device import Device
from onnx_opt.runtime.cuda.execution.executable import Invocation
from onnx_opt.runtime.cuda.ir.launches import touched_bytes
from onnx_opt.runtime.cuda.ir.sizes import Point
from onnx_opt.runtime.profile import KernelRecord

_REPEATS = 8


def profile(device: Device, invocation: Invocation, start_us: float) -> list[KernelRecord]:
    """This overwrites the arena."""
    executable = invocation.executable
    variables = executable.program.signature.variables
    point = Point({atom: invocation.numbers[position] // step for atom, position, step in variables})
    target = device.target
    records = []
    executable.table.fill(invocation.sizes)
    with device.ignoring_faults():
        for step, launch, action in executable.launches(invocation.ranges):
            taken = device.microseconds(device.capture([action] * _REPEATS)) / _REPEATS
            moved = touched_bytes(launch, point)
            flops = point(launch.flops)
            floor = max(moved / target.bytes_per_microsecond, flops / target.flops_per_microsecond(launch.arithmetic))
            records.append(KernelRecord(launch.name, step.nodes, start_us, taken, moved, flops, floor / taken))
            start_us += taken
    return records
