"""`InferenceSession`."""

from __future__ import annotations

import json
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from onnx_opt.compat.binding import IOBinding
from onnx_opt.compat.errors import also
from onnx_opt.compat.loading import ModelMetadata, load_model, metadata_of
from onnx_opt.compat.options import SessionOptions, check_run_options, read_settings
from onnx_opt.compat.providers import Providers, place, read_providers
from onnx_opt.compat.values import OrtValue, content_of, gpu_of, moved
from onnx_opt.feeds.signature import NodeArg
from onnx_opt.optimization.optimizer import optimize
from onnx_opt.rewriter.errors import InputError, OnnxOptError, UnsupportedError
from onnx_opt.rewriter.io.files import save
from onnx_opt.runtime.cuda.driver import arrays
from onnx_opt.sessions.session import Session

# It starts its threads when first used, and Python waits for them at exit.
_ASYNC_RUNS = ThreadPoolExecutor(max_workers=4, thread_name_prefix="onnx-opt")


class InferenceSession:
    """ONNX Runtime's class of this name, running on onnx-opt.

    device, precision: as for `onnx_opt.Session`. By default the providers and their options decide.
    """

    _value_type = OrtValue

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: Any = None,
        providers: Sequence[str | tuple[str, Mapping[Any, Any]]] | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
        *,
        device: str | None = None,
        precision: str | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise also("TypeError", InputError(f"cannot load a {type(path_or_bytes).__name__}; pass a path or bytes"))
        # Libraries read the private names that ONNX Runtime uses, so those are kept.
        self._source = path_or_bytes if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)
        self._model_path = self._source if isinstance(self._source, str) else None
        self._model_bytes = self._source if isinstance(self._source, bytes) else None
        self._sess_options = SessionOptions() if sess_options is None else sess_options
        self._settings = read_settings(self._sess_options)
        self._settings.require_support()
        self._forced_device = device
        self._forced_precision = precision
        self._profiling_start_time_ns = time.time_ns()
        self._profile: list[dict[str, Any]] | None = [] if self._sess_options.enable_profiling else None
        self._open(read_providers(providers, provider_options) or dict(self._settings.providers))

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None) -> Any:
        """The named outputs, or all of them, on the host."""
        self._require_inputs(input_feed)
        if all(type(value) is np.ndarray for value in input_feed.values()):
            return self._run(output_names, input_feed, run_options)
        return moved(self._run(output_names, self._contents(input_feed), run_options), None)

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """Calls `callback(outputs, user_data, error)` from another thread. The error is "" after a good run."""
        self._require_inputs(input_feed)
        feed = dict(input_feed)

        def work() -> None:
            try:
                results = InferenceSession.run(self, output_names, feed, run_options)
            except Exception as error:  # whoever waits for the callback would otherwise wait for ever
                callback([], user_data, str(error) or type(error).__name__)
            else:
                callback(results, user_data, "")

        _ASYNC_RUNS.submit(work).add_done_callback(lambda done: done.result())  # logs what the callback raised

    def run_with_ort_values(
        self, output_names: Sequence[str] | None, input_dict_ort_values: Mapping[str, Any], run_options: Any = None
    ) -> list[OrtValue]:
        self._require_inputs(input_dict_ort_values)
        results = self._run(output_names, self._contents(input_dict_ort_values), run_options)
        return [self._value_type(moved(result, None)) for result in results]

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: Any = None) -> None:
        names = list(iobinding._outputs)
        try:
            if not names:
                raise InputError("no output is bound; call bind_output first")
            results = self._run(names, self._contents(iobinding._inputs), run_options)
            iobinding._store(dict(zip(names, results, strict=True)))
        except OnnxOptError as error:
            raise also("RuntimeError", error) from error.__cause__
        iobinding.synchronize_outputs()

    def create_ortvalue_from_shape_and_type(
        self, shape: Sequence[int], element_type: Any, device_type: str, device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        return self._value_type.ortvalue_from_shape_and_type(shape, element_type, device_type, device_id)

    def get_inputs(self) -> list[NodeArg]:
        return self._inputs_meta

    def get_outputs(self) -> list[NodeArg]:
        return self._outputs_meta

    def get_overridable_initializers(self) -> list[NodeArg]:
        return self._overridable_initializers

    def get_modelmeta(self) -> ModelMetadata:
        return self._model_meta

    def get_session_options(self) -> Any:
        return self._sess_options

    def get_providers(self) -> list[str]:
        """The CUDA provider is among them if the model runs on a GPU, wherever it stands in the list."""
        return self._providers

    def get_provider_options(self) -> Providers:
        return self._provider_options

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        self._open(read_providers(providers, provider_options))

    def disable_fallback(self) -> None:
        """A run that fails is never tried again on another provider."""

    def enable_fallback(self) -> None:
        """A run that fails is never tried again on another provider."""

    def release_captured_graph(self, graph_annotation_id: int = 0) -> None:
        """No CUDA graph here holds on to the caller's buffers."""

    def get_profiling_start_time_ns(self) -> int:
        return self._profiling_start_time_ns

    def end_profiling(self) -> str:
        """Write the time of each run as a Chrome trace and return its path, or "" if profiling is off."""
        if self._profile is None:
            return ""
        path = f"{self._sess_options.profile_file_prefix}_{time.strftime('%Y-%m-%d_%H-%M-%S')}.json"
        Path(path).write_text(json.dumps(self._profile), "utf-8")
        self._profile = None
        return path

    def _open(self, asked: Providers) -> None:
        placement = place(asked, self._forced_device, self._forced_precision)
        target = placement.device, placement.precision
        if target != vars(self).get("_target"):
            self._load(*target)
        self._target = target
        self._gpu = None if placement.device == "cpu" else int(placement.device.partition(":")[2])
        self._stream = placement.stream
        self._providers = list(placement.providers)
        self._provider_options = placement.providers

    def _load(self, device: str, precision: str | None) -> None:
        model = load_model(self._source, self._settings)
        try:
            self._session = Session(model, device=device, precision=precision)
        except UnsupportedError as error:
            raise also("Fail", error) from error.__cause__
        if path := self._sess_options.optimized_model_filepath:
            if str(path).endswith(".ort"):
                raise UnsupportedError("cannot write the .ort format; end optimized_model_filepath in .onnx")
            save(optimize(model), path)
        self._model_meta = metadata_of(model)
        self._inputs_meta = self._session.get_inputs()
        self._outputs_meta = self._session.get_outputs()
        self._overridable_initializers = self._session.get_overridable_initializers()
        self._required = {each.name for each in self._inputs_meta if not each.type.startswith("optional")}

    def _require_inputs(self, feed: Mapping[str, Any]) -> None:
        if not feed.keys() >= self._required:
            missing = [each.name for each in self._inputs_meta if each.name in self._required - feed.keys()]
            raise also("ValueError", InputError(f"the inputs {missing} are missing from the feed {list(feed)}"))

    def _contents(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """The values where the session can read them: on the host, or on its own GPU."""
        if self._gpu is not None and self._stream is not None:
            arrays.DeviceArrays(self._gpu).wait(self._stream)
        contents = {name: content_of(value) for name, value in feed.items()}
        return {name: x if gpu_of(x) == self._gpu else moved(x, None) for name, x in contents.items()}

    def _run(self, names: Sequence[str] | None, feed: Mapping[str, Any], run_options: Any) -> list[Any]:
        if run_options is not None:
            check_run_options(run_options, takes_adapters=bool(self._overridable_initializers))
        profile = self._profile
        start = 0 if profile is None else time.time_ns()
        try:
            results = self._session.run(names, feed)
        except InputError as error:
            raise also("InvalidArgument", error) from error.__cause__
        except OnnxOptError as error:
            raise also("Fail", error) from error.__cause__
        if profile is not None:
            profile.append(self._trace_event(start))
        return results

    def _trace_event(self, start_ns: int) -> dict[str, Any]:
        return {
            "cat": "Session",
            "name": "model_run",
            "ph": "X",
            "pid": os.getpid(),
            "tid": threading.get_native_id(),
            "ts": (start_ns - self._profiling_start_time_ns) // 1000,
            "dur": (time.time_ns() - start_ns) // 1000,
            "args": {},
        }
