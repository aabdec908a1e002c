"""Compiles generated kernels for the host. That takes most of the tests' time, so what they share is built once."""

import atexit
import ctypes
import functools
import itertools
import re
import shutil
import subprocess
import tempfile
import threading
from collections import defaultdict
from pathlib import Path

import numpy as np

from onnx_opt.runtime.cuda.driver.compiler import headers

_FLAGS = "-std=c++17 -w -pipe -fPIC -fno-gnu-unique -fwrapv -fno-strict-aliasing -U_FORTIFY_SOURCE -march=native"
_FLAGS += " -ffp-contract=off -fno-exceptions -fno-asynchronous-unwind-tables"
_KERNEL_FLAGS = "-O0 -fsanitize=alignment -fsanitize-undefined-trap-on-error"
_WIDE = "#define INDEX_BITS 64\n"
_WARPGROUPS = "#define HAS_WARPGROUPS\n"
_MULTIPLY = re.compile(r"struct Multiply \{ DEVICE.*?m64n(\d+)k\d+\.\w+\.(\w+)\.(\w+) .*?\} \};", re.DOTALL)
_SPLIT_MULTIPLY = re.compile(r"struct SplitMultiply \{.*?m64n(\d+)k.*?\} \};", re.DOTALL)
_functions = {}
_serial = itertools.count()
_one_at_a_time = threading.Lock()


def compile_all(actions):
    new = defaultdict(dict)
    for action in actions:
        if _key(action) not in _functions:
            new[_WIDE in action.launch.source, action.has_warpgroups][_key(action)] = action.launch
    for (wide, has_warpgroups), kernels in new.items():
        _compile(kernels, _WIDE if wide else "", _header(has_warpgroups))


def launch(action):
    kernel = action.launch
    shape = np.array([action.grid, kernel.split_k, kernel.threads, kernel.shared_bytes], np.uint32)
    assert shape[:3].all(), "CUDA refuses an empty grid"
    with _one_at_a_time:
        _runtime()[1].launch(_functions[_key(action)], action.arguments, shape.tobytes())


def _key(action):
    return action.launch.source, action.has_warpgroups


def _compile(kernels, definitions, header):
    source = header.with_name(f"kernels{next(_serial)}.cpp")
    entries = map(_entry, itertools.count(), kernels.values())
    source.write_text("\n".join([f'{definitions}#include "{header.name}"', *entries]))
    _build(f"{_KERNEL_FLAGS} -shared -nostdlib -Wl,-Bsymbolic", source, source.with_suffix(".so"))
    library = ctypes.CDLL(source.with_suffix(".so"))
    _functions.update({key: getattr(library, f"run{number}") for number, key in enumerate(kernels)})


def _entry(number, kernel):
    parameters = re.search(rf"{kernel.name}\((.*)\) {{", kernel.source)[1].split(", ")
    places = zip(parameters, kernel.argument_offsets, strict=True)
    arguments = ", ".join(f"*({text.rpartition(' ')[0]}*)(slots + {offset // 8})" for text, offset in places)
    # The shape and the types of the generated PTX instruction choose the emulated one.
    body = _MULTIPLY.sub(r"using Multiply = WarpgroupMultiply<\1, \2, \3>;", kernel.source.split("\n", 2)[2])
    body = _SPLIT_MULTIPLY.sub(r"using SplitMultiply = WarpgroupSplitMultiply<\1>;", body)
    return f'namespace k{number} {{ {body} extern "C" void run{number}(u64* slots) {{ {kernel.name}({arguments}); }} }}'


@functools.cache
def _header(has_warpgroups):
    path = _runtime()[0] / ("hopper.h" if has_warpgroups else "ampere.h")
    path.write_text((_WARPGROUPS if has_warpgroups else "") + '#include "kernels.h"\n')
    _build(f"{_KERNEL_FLAGS} -x c++-header", path, path.with_suffix(".h.gch"))
    return path


@functools.cache
def _runtime():
    folder = Path(tempfile.mkdtemp(prefix="emulator"))
    atexit.register(shutil.rmtree, folder)
    for name, text in headers().items():
        (folder / name).write_text(text)
    for name in ("fibers.cpp", "fibers.h", "kernels.h", "primitives.cuh"):
        shutil.copy(Path(__file__).with_name(name), folder)
    _build("-O2 -shared -Wl,--no-as-needed -lm", folder / "fibers.cpp", folder / "fibers.so")
    return folder, ctypes.CDLL(folder / "fibers.so", ctypes.RTLD_GLOBAL)


def _build(flags, source, target):
    command = ["g++", *_FLAGS.split(), *flags.split(), f"-I{source.parent}", source, "-o", target]
    built = subprocess.run(command, capture_output=True, text=True, check=False)
    assert built.returncode == 0, built.stderr[:3000]
