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
from pathlib import Path

import numpy as np

from onnx_opt.runtime.cuda.compiler import headers

_FLAGS = "-std=c++17 -w -pipe -fPIC -fno-gnu-unique -fwrapv -fno-strict-aliasing -U_FORTIFY_SOURCE -march=native"
_FLAGS += " -ffp-contract=off -fno-exceptions -fno-asynchronous-unwind-tables"
_KERNEL_FLAGS = "-O0 -fsanitize=alignment -fsanitize-undefined-trap-on-error"
_WIDE = "#define INDEX_BITS 64\n"
_functions, _serial, _one_at_a_time = {}, itertools.count(), threading.Lock()


def compile_all(kernels):
    new = {kernel.source: kernel for kernel in kernels if kernel.source not in _functions}
    for wide in {_WIDE in source for source in new}:
        _compile([kernel for source, kernel in new.items() if (_WIDE in source) == wide], _WIDE * wide)


def _compile(new, definitions):
    folder, _ = _runtime()
    source = folder / f"kernels{next(_serial)}.cpp"
    source.write_text("\n".join([definitions + '#include "kernels.h"', *map(_entry, itertools.count(), new)]))
    _build(f"{_KERNEL_FLAGS} -shared -nostdlib -Wl,-Bsymbolic", source, source.with_suffix(".so"))
    library = ctypes.CDLL(source.with_suffix(".so"))
    _functions.update({kernel.source: getattr(library, f"run{number}") for number, kernel in enumerate(new)})


def launch(kernel, arguments):
    shape = np.array([*kernel.grid, kernel.threads, kernel.shared_bytes], np.uint32)
    assert shape[:4].all(), "CUDA refuses an empty grid"
    with _one_at_a_time:
        _runtime()[1].launch(_functions[kernel.source], arguments, shape.tobytes())


def _entry(number, kernel):
    parameters = re.search(rf"{kernel.name}\((.*)\) {{", kernel.source)[1].split(", ")
    arguments = ", ".join(f"*({text.rpartition(' ')[0]}*)(slots + {at})" for at, text in enumerate(parameters))
    body = kernel.source.split("\n", 2)[2]
    return f'namespace k{number} {{ {body} extern "C" void run{number}(u64* slots) {{ {kernel.name}({arguments}); }} }}'


@functools.cache
def _runtime():
    folder = Path(tempfile.mkdtemp(prefix="emulator"))
    atexit.register(shutil.rmtree, folder)
    for name, text in headers().items():
        (folder / name).write_text(text)
    for name in ("fibers.cpp", "fibers.h", "kernels.h", "primitives.cuh"):
        shutil.copy(Path(__file__).with_name(name), folder)
    _build("-O2 -shared -Wl,--no-as-needed -lm", folder / "fibers.cpp", folder / "fibers.so")
    _build(f"{_KERNEL_FLAGS} -x c++-header", folder / "kernels.h", folder / "kernels.h.gch")
    return folder, ctypes.CDLL(folder / "fibers.so", ctypes.RTLD_GLOBAL)


def _build(flags, source, target):
    command = ["g++", *_FLAGS.split(), *flags.split(), f"-I{source.parent}", source, "-o", target]
    built = subprocess.run(command, capture_output=True, text=True, check=False)
    assert built.returncode == 0, built.stderr[:3000]
