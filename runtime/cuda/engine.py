"""The engine of `device="cuda"`."""

from __future__ import annotations

from onnx_opt.rewriter import Graph
from onnx_opt.rewriter.errors import UnsupportedError
from onnx_opt.runtime.engine import Engine


def CudaEngine(graph: Graph, *, device_index: int, precision: str | None, keep_io_types: bool) -> Engine:
    raise UnsupportedError('this build has no GPU runtime; use device="cpu"')
