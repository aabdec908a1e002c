"""A stage with its memory laid out and its launches captured as a CUDA graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from onnx_opt.rewriter import Tensor
from onnx_opt.rewriter.ops.registry import Value
from onnx_opt.runtime.cuda.device import Device, Memory
from onnx_opt.runtime.cuda.launches import FaultFlag, Kernel, LibraryLaunch, byte_offset
from onnx_opt.runtime.cuda.placement import Placement, place, upload_weights
from onnx_opt.runtime.cuda.stages import Stage
from onnx_opt.runtime.cuda.trace.expressions import Load
from onnx_opt.runtime.profile import KernelRecord

_PROFILED_REPEATS = 8


class Plan:
    """`arena` supplies memory of a size. With `keep_inputs`, no run overwrites the inputs."""

    def __init__(self, device: Device, stage: Stage, arena: Callable[[int], Memory], *, keep_inputs: bool) -> None:
        self._device, self.stage = device, stage
        launches = [step.launch for step in stage.steps]
        kernels = [launch for launch in launches if isinstance(launch, Kernel)]
        read = {buffer for launch in launches for buffer in launch.reads}
        inputs = {tensor: view for tensor, view in stage.inputs.items() if keep_inputs or view.buffer in read}
        first = [view.buffer for view in inputs.values()]
        last = [*(view.buffer for view in stage.results.values()), *(first if keep_inputs else ())]
        device.load(kernels)
        upload_weights(device, launches)
        self.placement = place(device, launches, first, last, timed=stage.tuned)
        self._memory = arena(self.placement.size)
        self.inputs = {tensor: self._array(view) for tensor, view in inputs.items()}
        self.results = {tensor: self._array(view) for tensor, view in stage.results.items()}
        self.checks_indices = any(isinstance(each, FaultFlag) for kernel in kernels for each in kernel.arguments)
        self.replay = self.placement.capture(self._memory)

    def run(self, values: Mapping[Tensor, Value]) -> None:
        for tensor, array in self.inputs.items():
            self._device.write(array, values[tensor])
        self.replay()

    def forget_launches(self) -> None:
        """Keep only what a replay needs. Hundreds of whole plans would lengthen the garbage collector's pauses."""
        launches = self.placement.launches
        self._needed = [
            *{buffer: None for launch in launches for buffer in launch.reads if buffer.contents},
            *{launch.prepared for launch in launches if isinstance(launch, LibraryLaunch)},
        ]
        self.stage.steps, self.placement = [], Placement(self._device, [])

    def profile(self, start_us: float) -> list[KernelRecord]:
        """Time each launch by itself. This overwrites the results."""
        records, (peak_bytes, peak_flops) = [], self._device.peaks()
        nodes = {step.launch: step.nodes for step in self.stage.steps}
        for launch, action in zip(self.placement.launches, self.placement.actions(self._memory), strict=True):
            taken = self._device.microseconds(self._device.capture([action] * _PROFILED_REPEATS)) / _PROFILED_REPEATS
            floor = max(launch.bytes / peak_bytes, launch.flops / peak_flops)
            records.append(
                KernelRecord(
                    launch.name, nodes[launch], start_us, taken, int(launch.bytes), int(launch.flops), floor / taken
                )
            )
            start_us += taken
        return records

    def _array(self, view: Load) -> Value:
        offset = self.placement.offsets[view.buffer] + byte_offset(view)
        return self._device.view(self._memory, offset, view.buffer.dtype, view.shape, view.strides)
