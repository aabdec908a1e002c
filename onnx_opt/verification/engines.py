"""Runs a model exactly as it is written, with no optimization by the engine."""

from __future__ import annotations

import importlib.util
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

from onnx_opt.passes.prepare.preparation import prepare_as_written
from onnx_opt.rewriter import Model, Variable
from onnx_opt.rewriter.errors import InputError, ModelError, UnsupportedError
from onnx_opt.rewriter.io.saving import save_with_data
from onnx_opt.rewriter.io.writer import to_skeleton
from onnx_opt.runtime.cpu.engine import CpuEngine
from onnx_opt.runtime.support import require_support

Feed: TypeAlias = Mapping[str, Any]
Runner: TypeAlias = Callable[[Feed], list[Any]]

# Larger weights reach ONNX Runtime through a file, which spares several copies of them.
_LARGEST_IN_MEMORY = 64 * 2**20
_LONGEST_MESSAGE = 300
# How ONNX Runtime says that it lacks something, as opposed to finding fault with the model.
_LACKING = re.compile(
    "NOT_IMPLEMENTED|not a registered function/op|Unsupported model IR version|official support for domain"
    "|No corresponding Numpy type|can't be converted to MLDataType"
)


def choose_engines(engine: str | None) -> list[str]:
    """The engines to try, in order."""
    installed = [name for name in _OPENERS if name == "builtin" or importlib.util.find_spec(name)]
    if engine is None:
        return installed
    if engine not in _OPENERS:
        raise InputError(f"unknown engine {engine!r}; choose {' or '.join(_OPENERS)}")
    if engine not in installed:
        raise UnsupportedError("ONNX Runtime is not installed; run `pip install onnxruntime`")
    return [engine]


def open_runner(engine: str, model: Model) -> Runner:
    """It and the runner raise UnsupportedError for what the engine lacks, and another OnnxOptError for a fault."""
    return _OPENERS[engine](model)


def _open_builtin(model: Model) -> Runner:
    model = model.copy()
    prepare_as_written(model)
    require_support(model.graph)
    engine = CpuEngine(model.graph)
    inputs = [tensor for tensor in model.graph.inputs if isinstance(tensor, Variable)]

    def run(feed: Feed) -> list[Any]:
        return engine.run(
            {tensor: feed.get(tensor.name, tensor.default and tensor.default.values) for tensor in inputs}
        )

    return run


def _open_onnxruntime(model: Model) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.enable_cpu_mem_arena = 4, False
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    with _stored(model) as source, _translated_errors():
        session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"], enable_fallback=0)

    def run(feed: Feed) -> list[Any]:
        with _translated_errors():
            return list(session.run(None, dict(feed)))

    return run


@contextmanager
def _stored(model: Model) -> Iterator[bytes | Path]:
    skeleton = to_skeleton(model)
    if sum(payload.nbytes for _, payload in skeleton.weights()) <= _LARGEST_IN_MEMORY:
        yield skeleton.join().SerializeToString()
        return
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder, "model.onnx")
        save_with_data(skeleton, path, (), text_format=None)
        yield path


@contextmanager
def _translated_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        message = " ".join(str(error).split())
        kind = UnsupportedError if _LACKING.search(message) else ModelError
        raise kind(message if len(message) <= _LONGEST_MESSAGE else f"...{message[-_LONGEST_MESSAGE:]}") from error


_OPENERS = {"onnxruntime": _open_onnxruntime, "builtin": _open_builtin}
