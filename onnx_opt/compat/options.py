"""`SessionOptions` and `RunOptions`, and what a session makes of ours or ONNX Runtime's."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnx_opt.compat.errors import also
from onnx_opt.compat.recording import calls_of, record, start_record
from onnx_opt.compat.values import host_array
from onnx_opt.rewriter.errors import InputError, OnnxOptError, UnsupportedError
from onnx_opt.rewriter.ir.dtypes import Array

# Entries that change what a session computes or writes, with the values that leave it unchanged.
_REFUSED_ENTRIES = {
    "ep.context_enable": ("0",),
    "optimization.enable_gelu_approximation": ("0",),
    "session.gqa_value_layout": ("", "BNSH"),
    "session.load_model_format": ("", "ONNX"),
    "session.save_model_format": ("", "ONNX"),
    "session.set_denormal_as_zero": ("0",),
}
_MADE_TOO_EARLY = (
    "these {} were made before onnx_opt.compat was imported, so what was added to them cannot be read; import it first"
)


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


@dataclass(eq=False, kw_only=True, slots=True, weakref_slot=True)
class SessionOptions:
    """As in ONNX Runtime. The fields for its threads, memory, optimizer and log have no effect here."""

    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    execution_mode: int = ExecutionMode.ORT_SEQUENTIAL
    execution_order: int = 0
    graph_optimization_level: int = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads: int = 0
    intra_op_num_threads: int = 0
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    optimized_model_filepath: str = ""
    profile_file_prefix: str = "onnxruntime_profile_"
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True

    def __post_init__(self) -> None:
        start_record(self)

    def add_external_initializers(self, names: Sequence[str], values: Sequence[Any]) -> None:
        record(self, "add_external_initializers", names, values)

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        record(self, "add_external_initializers_from_files_in_memory", names, buffers, lengths)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        record(self, "add_free_dimension_override_by_denotation", denotation, size)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        record(self, "add_free_dimension_override_by_name", name, size)

    def add_initializer(self, name: str, value: Any) -> None:
        record(self, "add_initializer", name, value)

    def add_session_config_entry(self, key: str, value: str) -> None:
        record(self, "add_session_config_entry", key, value)

    def get_session_config_entry(self, key: str) -> str:
        return _entry(read_settings(self).entries, key)

    def register_custom_ops_library(self, path: str) -> None:
        raise UnsupportedError(f"cannot run the operators in {path!r}; add them with onnx_opt.register_operator")


@dataclass(eq=False, kw_only=True, slots=True, weakref_slot=True)
class RunOptions:
    """As in ONNX Runtime. Only `terminate` has an effect here."""

    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False
    terminate: bool = False
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        start_record(self)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)


@dataclass
class Settings:
    """What has been added to a `SessionOptions`."""

    entries: dict[str, str] = field(default_factory=dict)
    sizes_by_name: dict[str, int] = field(default_factory=dict)
    sizes_by_denotation: dict[str, int] = field(default_factory=dict)
    initializers: dict[str, Array] = field(default_factory=dict)
    external_initializers: dict[str, Array] = field(default_factory=dict)
    data_files: dict[str, Array] = field(default_factory=dict)
    """The bytes of external data, by the location that the model gives."""
    providers: list[tuple[str, dict[str, str]]] = field(default_factory=list)

    def require_support(self) -> None:
        for key, harmless in _REFUSED_ENTRIES.items():
            if key in self.entries and self.entries[key] not in harmless:
                raise UnsupportedError(f"cannot honour the session option {key}={self.entries[key]}; leave it out")


def read_settings(options: Any) -> Settings:
    if not hasattr(options, "add_session_config_entry"):
        raise also("TypeError", InputError(f"sess_options is a {type(options).__name__}; pass a SessionOptions"))
    calls = calls_of(options)
    if calls is None:
        raise UnsupportedError(_MADE_TOO_EARLY.format("SessionOptions"))
    settings = Settings()
    for call in calls:
        match call:
            case "add_session_config_entry", (key, value):
                settings.entries[key] = value
            case "add_free_dimension_override_by_name", (name, size):
                settings.sizes_by_name[name] = int(size)
            case "add_free_dimension_override_by_denotation", (denotation, size):
                settings.sizes_by_denotation[denotation.lower()] = int(size)
            case "add_initializer", (name, value):
                settings.initializers[name] = host_array(value)
            case "add_external_initializers", (names, values):
                settings.external_initializers.update(zip(names, map(host_array, values), strict=True))
            case "add_external_initializers_from_files_in_memory", (names, buffers, lengths):
                for name, buffer, length in zip(names, buffers, lengths, strict=True):
                    settings.data_files[name] = np.frombuffer(buffer, np.uint8, length)
            case "add_provider", (name, provider_options):
                settings.providers.append((name, dict(provider_options)))
    return settings


def check_run_options(options: Any, *, takes_adapters: bool) -> None:
    """`takes_adapters`: the model has inputs with defaults, which is how a LoRA adapter's weights come in."""
    if not hasattr(options, "terminate"):
        raise also("TypeError", InputError(f"run_options is a {type(options).__name__}; pass a RunOptions"))
    if options.terminate:
        raise also("Fail", OnnxOptError("exiting because the terminate flag of the RunOptions is set"))
    calls = calls_of(options)
    if calls is None and takes_adapters:
        raise UnsupportedError(_MADE_TOO_EARLY.format("RunOptions"))
    if calls:
        raise UnsupportedError("cannot read a LoraAdapter; pass its parameters in the feed instead")


def _entry(entries: Mapping[str, str], key: str) -> str:
    if key not in entries:
        raise also("RuntimeError", InputError(f"the options have no entry {key!r}; add it first"))
    return entries[key]
