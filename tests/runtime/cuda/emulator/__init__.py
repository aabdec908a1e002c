"""A stand-in for the GPU. Generated kernels are compiled with g++ and really run; library calls are NumPy."""

import contextlib
import ctypes
import dataclasses
import uuid
import zlib

import numpy as np
from numpy.lib.stride_tricks import as_strided

from onnx_opt.rewriter.ops.math import activations
from onnx_opt.rewriter.ops.nn import convolutions
from onnx_opt.runtime.cuda.ir.launches import Kernel, MatmulCall, byte_offset
from onnx_opt.runtime.cuda.ir.target import Target
from tests.runtime.cuda.emulator import compiler
from tests.runtime.cuda.emulator.arrays import DeviceArray, Namespace


class Memory:
    def __init__(self, size, *, poisoned=True):
        self._block = np.zeros(size + 256, np.uint8)
        if poisoned:
            self._block[:] = 0xFF  # reads of unwritten memory give NaN
        self.bytes = self._block[-self._block.ctypes.data % 256 :][:size]
        self.ptr, self.size = self._block.ctypes.data + -self._block.ctypes.data % 256, size


class Emulator:
    """`prefer` says what tuning finds fastest: "library", "own", or any other word to seed an arbitrary choice."""

    xp = Namespace()
    prefer = "own"
    capability = 80
    multiprocessors = 2

    def __init__(self, prefer=None):
        self.prefer = prefer or self.prefer
        self.target = Target.of_family(self.capability, self.multiprocessors, 64 << 20)
        self.identity = f"emulator {self.capability} {self.prefer}"
        self.kernels = {}
        self._fault = np.zeros(1, np.int32)
        self.fault_address = self._fault.ctypes.data

    def working(self):
        return contextlib.nullcontext()

    def allocate(self, size):
        return Memory(size)

    def view(self, memory, offset, dtype, shape, strides):
        steps = [stride * dtype.itemsize for stride in strides]
        return DeviceArray(
            np.ndarray(shape, dtype, memory.bytes, offset, steps) if all(shape) else np.empty(shape, dtype)
        )

    def holds(self, value):
        return isinstance(value, DeviceArray)

    def accept(self, value):
        return value

    def write(self, target, source):
        assert (target.dtype, target.shape) == (source.dtype, source.shape)
        assert target.flags.c_contiguous
        target.array[...] = source.array if self.holds(source) else source

    @contextlib.contextmanager
    def writing(self, target, source):
        yield
        self.write(target, source)  # as late as it may

    def read(self, arrays):
        return [array.get() for array in arrays]

    def reserve_transfers(self, size):
        pass

    def upload(self, data):
        memory = Memory(data.nbytes)
        memory.bytes[:] = data
        return memory

    def synchronize(self):
        pass

    def finish(self, *, check_indices):
        fault = check_indices and bool(self._fault[0])
        self._fault[0] *= not check_indices
        return fault

    @contextlib.contextmanager
    def ignoring_faults(self):
        yield  # timing runs nothing here

    def clear(self, memory, size):
        memory.bytes[:size] = 0

    def load(self, kernels):
        self.kernels |= {kernel.source: kernel for kernel in kernels}

    def variants(self, call, count, start=0):
        return [0] if start == 0 else []

    def workspace(self, launch):
        return 0

    def resident_blocks(self, kernel):
        return 3 * kernel.split_k  # so few that kernels loop over their blocks

    def tensor_map(self, described, address):
        assert not any(size % 16 for size in (address, described.sizes[0], *described.strides))
        assert max(described.box) <= 256
        return np.array([address, *described.sizes, 1, *described.strides, *described.box], np.int64).tobytes()

    def kernel_action(self, kernel, grid, arguments):
        return _KernelAction(kernel, grid, arguments, self.target.has_warpgroups)

    def library_action(self, launch, locate, workspace):
        return _LibraryAction(launch, locate)

    def capture(self, actions, turns=None):
        return _Replay(actions, turns)

    def microseconds(self, replay):
        launches = [action.launch for action in replay.actions]
        if self.prefer in ("own", "library"):
            return 1 + (all(isinstance(launch, Kernel) for launch in launches) != (self.prefer == "own"))
        return 1 + zlib.crc32("".join([self.prefer, *(getattr(each, "source", "") for each in launches)]).encode())


class Planner(Emulator):
    """Plans for a GPU with an H100's multiprocessors, and runs nothing."""

    def __init__(self, capability=90, prefer="own", memory=1 << 30):
        super().__init__(prefer)
        self.target = Target.of_family(capability, 132, memory)
        self.identity = str(uuid.uuid4())

    def allocate(self, size):
        return Memory(size, poisoned=False)

    def clear(self, memory, size):
        pass

    def capture(self, actions, turns=None):
        return _Skipped(actions, turns)


class _Replay:
    def __init__(self, actions, turns):
        self.actions = actions
        self.is_branched = any(turn.stream for turn in turns or ())

    def __call__(self):
        compiler.compile_all([action for action in self.actions if isinstance(action, _KernelAction)])
        for action in self.actions:
            action()


class _Skipped(_Replay):
    def __call__(self):
        pass


@dataclasses.dataclass
class _KernelAction:
    launch: Kernel
    grid: int
    arguments: bytes
    has_warpgroups: bool

    def __call__(self):
        compiler.launch(self)


class _LibraryAction:
    def __init__(self, launch, locate):
        assert launch.call.is_static, "libraries fix their sizes"
        self.launch = launch
        self._locate = locate

    @np.errstate(all="ignore")  # padded rows hold anything
    def __call__(self):
        call = self.launch.call
        a, b = (self._array(view).astype(np.float64) for view in (call.a, call.b))
        if isinstance(call, MatmulCall):
            y = a @ b.transpose(0, 2, 1)
            y += self._array(call.bias)[: y.shape[2]].astype(np.float64) if call.bias else 0
        else:
            window = {"strides": call.strides, "dilations": call.dilations, "pads": call.before + call.after}
            y = convolutions.conv(np, a, b, group=a.shape[1] // b.shape[1], **window)
            y += self._array(call.bias).astype(np.float64) if call.bias else 0
        y += self._array(call.residual).astype(np.float64) if call.residual else 0
        if call.activation:
            y = np.maximum(y, 0) if call.activation == "relu" else activations.gelu(np, y, approximate="tanh")
        self._array(call.out)[...] = y

    def _array(self, view):
        dtype, start = view.buffer.dtype, self._locate(view.buffer) + byte_offset(view)
        first = np.frombuffer((ctypes.c_char * dtype.itemsize).from_address(start), f"u{dtype.itemsize}")
        return as_strided(first, view.shape, [stride * dtype.itemsize for stride in view.strides]).view(dtype)
