"""Compiles kernel source with NVRTC, which needs no GPU."""

from __future__ import annotations

import functools
import hashlib
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from importlib import resources
from typing import Any, NamedTuple

from onnx_opt.rewriter.errors import UnsupportedError
from onnx_opt.runtime.cuda.driver.cache import DiskCache
from onnx_opt.runtime.cuda.ir.launches import Kernel

_LARGEST_BATCH = 4


class Binary(NamedTuple):
    symbol: bytes
    code: bytes
    """A module, which may hold other kernels too."""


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
        version = self._call(nvrtc.nvrtcVersion)
        smaller_header = [b"--minimal"] if version >= [12, 4] else []
        target = f"--gpu-architecture=sm_{architecture}".encode()
        self._options = [b"--std=c++17", b"--disable-warnings", *smaller_header, target]
        facts = repr((version, self._options, headers()))
        self.identity = hashlib.sha256(facts.encode()).hexdigest()
        self._cache = DiskCache("kernels", self.identity)

    def compile_all(self, kernels: Iterable[Kernel]) -> dict[Kernel, Binary]:
        """NVRTC parses only one program at a time, mostly its own header. So kernels that must wait share a program."""
        cores = os.cpu_count() or 1
        binaries: dict[Kernel, Binary] = {}
        batches: dict[str, list[Kernel]] = defaultdict(list)
        jobs: list[Future[dict[Kernel, Binary]]] = []
        with ThreadPoolExecutor(cores) as pool:
            for kernel in kernels:
                if stored := self._cache.get(kernel.source):
                    symbol, _, code = stored.partition(b"\n")
                    binaries[kernel] = Binary(symbol, code)
                    continue
                heading, _ = _parts(kernel)
                batches[heading].append(kernel)
                backlog = sum(not job.done() for job in jobs)
                if len(batches[heading]) > min(backlog // cores, _LARGEST_BATCH - 1):
                    jobs.append(pool.submit(self._compile_batch, heading, batches.pop(heading)))
            jobs += [pool.submit(self._compile_batch, *rest) for rest in batches.items()]
        for job in jobs:
            binaries |= job.result()
        return binaries

    def _compile_batch(self, heading: str, kernels: Sequence[Kernel]) -> dict[Kernel, Binary]:
        symbols = {kernel: f"{kernel.name}_{number}" for number, kernel in enumerate(kernels)}
        texts = [heading]
        for kernel, symbol in symbols.items():
            text = _parts(kernel)[1].replace(f" {kernel.name}(", f" {symbol}(", 1)
            texts.append(f"namespace of_{symbol} {{\n{text}}}")
        code = self._compile("\n".join(texts))
        for kernel, symbol in symbols.items():
            self._cache.put(kernel.source, f"{symbol}\n".encode() + code)
        return {kernel: Binary(symbol.encode(), code) for kernel, symbol in symbols.items()}

    def _compile(self, source: str) -> bytes:
        nvrtc = self._nvrtc
        names = [name.encode() for name in headers()]
        texts = [text.encode() for text in headers().values()]
        (program,) = self._call(nvrtc.nvrtcCreateProgram, source.encode(), b"kernel.cu", len(names), texts, names)
        try:
            if nvrtc.nvrtcCompileProgram(program, len(self._options), self._options)[0]:
                log = self._read(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).rstrip(b"\0")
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


def _parts(kernel: Kernel) -> tuple[str, str]:
    """The width of the indices with the header, and the kernel's own text."""
    width, header, text = kernel.source.split("\n", 2)
    return f"{width}\n{header}", text
