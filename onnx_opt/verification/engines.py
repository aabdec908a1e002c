"""Runs a model exactly as it is written: with no optimization by the engine, and with each tensor in its own type."""

from __future__ import annotations

import importlib.util
import json
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, Protocol, TypeAlias

from onnx_opt.passes.prepare.preparation import prepare_as_written
from onnx_opt.rewriter import Model, Tensor, Variable
from onnx_opt.rewriter.errors import InputError, ModelError, UnsupportedError
from onnx_opt.rewriter.io.atomic import unfinished
from onnx_opt.rewriter.io.saving import save_with_data
from onnx_opt.rewriter.io.spill import release_weights
from onnx_opt.rewriter.io.writer import to_skeleton
from onnx_opt.rewriter.ir import dtypes
from onnx_opt.runtime.cpu.buffers import read_only
from onnx_opt.runtime.cpu.interpreter import Interpreter
from onnx_opt.runtime.support import require_support
from onnx_opt.verification.chance import has_random_nodes
from onnx_opt.verification.exactness import with_exact_integers, with_real_halves

Feed: TypeAlias = Mapping[str, Any]
Outputs: TypeAlias = dict[str, Any]

# Larger weights reach ONNX Runtime through a file, which spares several copies of them.
_LARGEST_IN_MEMORY = 64 * 2**20
_LONGEST_MESSAGE = 300
# How ONNX Runtime says that it lacks something, as opposed to finding fault with the model.
_LACKING = re.compile(
    "NOT_IMPLEMENTED|not a registered function/op|Unsupported model IR version|official support for domain"
    "|No corresponding Numpy type|can't be converted to MLDataType"
)


class _Backend(Protocol):
    def run(self, feed: Feed) -> list[Any]: ...

    def close(self) -> set[str]:
        """Free the weights. Returns the names of the nodes that ran, where the model has subgraphs."""


class Runner:
    """One model in one engine, which holds its weights from the first run until `close`.

    Raises UnsupportedError for what the engine lacks, and another OnnxOptError for a fault.
    """

    def __init__(self, engine: str, model: Model) -> None:
        self.visited: set[str] = set()
        self._model = model
        self._open = _BACKENDS[engine]
        self._backend: _Backend | None = None
        self._is_random = has_random_nodes(model)

    def open(self) -> _Backend:
        self._backend = self._backend or self._open(self._model)
        return self._backend

    def run(self, feed: Feed) -> Outputs:
        try:
            results = self.open().run(_fitted(feed, self._model))
        finally:
            if self._is_random:  # so that each run draws the same numbers, whatever ran before it
                self.close()
        return dict(zip((tensor.name for tensor in self._model.graph.outputs), results, strict=True))

    def close(self) -> None:
        if self._backend is not None:
            self.visited |= self._backend.close()
            self._backend = None
            release_weights(self._model.graph)


def run_once(engine: str, model: Model, feed: Feed) -> Outputs:
    with closing(Runner(engine, model)) as runner:
        return runner.run(feed)


def choose_engines(engine: str | None) -> list[str]:
    """The engines to try, in order."""
    installed = [name for name in _BACKENDS if name == "builtin" or importlib.util.find_spec(name)]
    if engine is None:
        return installed
    if engine not in _BACKENDS:
        raise InputError(f"unknown engine {engine!r}; choose {' or '.join(_BACKENDS)}")
    if engine not in installed:
        raise UnsupportedError("ONNX Runtime is not installed; run `pip install onnxruntime`")
    return [engine]


class Builtin:
    def __init__(self, model: Model) -> None:
        model = model.copy()
        prepare_as_written(model)
        require_support(model.graph)
        self._interpreter = Interpreter(model.graph)
        self._inputs = [tensor for tensor in model.graph.inputs if isinstance(tensor, Variable)]
        self._visited: set[str] = set()

    def run(self, feed: Feed, observe: Callable[[Tensor, Any], None] | None = None) -> list[Any]:
        values = {x: read_only(feed.get(x.name, x.default and x.default.values)) for x in self._inputs}
        return self._interpreter.run(dict(values.items()), observe or self._note)

    def close(self) -> set[str]:
        return self._visited

    def _note(self, tensor: Tensor, value: Any) -> None:
        self._visited.update(node.name for node in tensor.inputs)


class _OnnxRuntime:
    def __init__(self, model: Model) -> None:
        import onnxruntime

        _refuse_known_faults(model, onnxruntime.__version__)
        self._cleanup = ExitStack()
        folder = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        self._cleanup.enter_context(unfinished(folder))
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 4
        options.enable_cpu_mem_arena = False
        options.enable_mem_pattern = False
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        # Packed weights would be a second copy. MatMulNBits alone is too slow without them.
        if not any(node.op == "MatMulNBits" for node in model.graph.walk()):
            options.add_session_config_entry("session.disable_prepacking", "1")
        # Its profile is the only record of which branches ran.
        self._profiles = options.enable_profiling = any(model.graph.subgraphs())
        options.profile_file_prefix = str(folder / "profile")
        try:
            source = _stored(with_exact_integers(with_real_halves(model)), folder)
            with _translated_errors():
                self._session = onnxruntime.InferenceSession(
                    source, options, providers=["CPUExecutionProvider"], enable_fallback=0
                )
        except BaseException:
            self._cleanup.close()
            raise

    def run(self, feed: Feed) -> list[Any]:
        with _translated_errors():
            return list(self._session.run(None, dict(feed)))

    def close(self) -> set[str]:
        with self._cleanup:
            events = (
                json.loads(Path(self._session.end_profiling()).read_bytes(), strict=False) if self._profiles else []
            )
            del self._session
        return {event["name"].removesuffix("_kernel_time") for event in events}


def _refuse_known_faults(model: Model, version: str) -> None:
    if version == "1.23.0" and any(node.is_op("Attention") for node in model.graph.walk()):
        raise UnsupportedError("version 1.23.0 computes Attention wrongly; run `pip install --upgrade onnxruntime`")


def _stored(model: Model, folder: Path) -> bytes | Path:
    skeleton = to_skeleton(model)
    if sum(payload.nbytes for _, payload in skeleton.weights()) <= _LARGEST_IN_MEMORY:
        return skeleton.join().SerializeToString()
    save_with_data(skeleton, folder / "model.onnx", (), text_format=None)
    return folder / "model.onnx"


def _fitted(feed: Feed, model: Model) -> Feed:
    """The feed for a model that may take its floats in another precision, or fewer inputs."""
    types = {tensor.name: tensor.dtype for tensor in model.graph.inputs}
    return {
        name: value.astype(types[name], copy=False)
        if dtypes.is_float(types.get(name)) and dtypes.is_float(value.dtype)
        else value
        for name, value in feed.items()
    }


@contextmanager
def _translated_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        message = " ".join(str(error).split())
        kind = UnsupportedError if _LACKING.search(message) else ModelError
        raise kind(message if len(message) <= _LONGEST_MESSAGE else f"...{message[-_LONGEST_MESSAGE:]}") from error


_BACKENDS: dict[str, Callable[[Model], _Backend]] = {"onnxruntime": _OnnxRuntime, "builtin": Builtin}
