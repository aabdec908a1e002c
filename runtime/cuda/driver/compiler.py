"""Compiles kernel source with NVRTC, which needs no GPU."""

from __future__ import annotations

import functools
import hashlib
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from importlib import resources
from typing import Any

from onnx_opt.rewriter.errors import UnsupportedError
from onnx_opt.runtime.cuda.driver.cache import DiskCache


@functools.cache
def headers() -> dict[str, str]:
    files = (resources.files("onnx_opt.runtime.cuda.codegen") / "kernels").iterdir()
    return dict(sorted((file.name, file.read_text("utf-8")) for file in files if file.name.endswith(".cuh")))


class Compiler:
    def __init__(self, capability: int, *, warpgroups: bool = True) -> None:
        from cuda.bindings import nvrtc

        self._nvrtc = nvrtc
        # Hopper's warpgroup instructions exist only for its own architecture, "90a".
        architecture = "90a" if capability == 90 and warpgroups else capability
        self._options = [b"--std=c++17", f"--gpu-architecture=sm_{architecture}".encode()]
        facts = repr((self._call(nvrtc.nvrtcVersion), self._options, headers()))
        self.identity = hashlib.sha256(facts.encode()).hexdigest()
        self._cache = DiskCache("kernels", self.identity)

    def compile_all(self, sources: Iterable[str]) -> list[bytes]:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            return list(pool.map(self.compile, sources))

    def compile(self, source: str) -> bytes:
        """The kernel's machine code."""
        if (code := self._cache.get(source)) is None:
            code = self._compile(source)
            self._cache.put(source, code)
        return code

    def _compile(self, source: str) -> bytes:
        nvrtc = self._nvrtc
        names = [name.encode() for name in headers()]
        texts = [text.encode() for text in headers().values()]
        (program,) = self._call(nvrtc.nvrtcCreateProgram, source.encode(), b"kernel.cu", len(names), texts, names)
        try:
            if nvrtc.nvrtcCompileProgram(program, len(self._options), self._options)[0]:
                log = self._read(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
                raise UnsupportedError(
                    f"NVRTC cannot compile a kernel for this GPU; upgrade it:\n{log.decode()[:2000]}"
                )
            return self._read(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
        finally:
            nvrtc.nvrtcDestroyProgram(program)

    def _read(self, program: Any, get_size: Any, get: Any) -> bytes:
        data = bytearray(self._call(get_size, program)[0])
        self._call(get, program, data)
        return bytes(data)

    @staticmethod
    def _call(function: Any, *arguments: Any) -> list[Any]:
        status, *results = function(*arguments)
        if status:
            raise UnsupportedError(f"NVRTC failed with {status!r}; reinstall onnx-opt's CUDA extra")
        return list(results)
