"""What has been added to an options object.

ONNX Runtime's options cannot be read back: an initializer or a dimension that was added to them is out of Python's
reach. So the methods that add something are wrapped, and note their arguments before they return.
"""

from __future__ import annotations

import functools
import importlib.util
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

_ADDING_METHODS = {
    "SessionOptions": (
        "add_external_initializers",
        "add_external_initializers_from_files_in_memory",
        "add_free_dimension_override_by_denotation",
        "add_free_dimension_override_by_name",
        "add_initializer",
        "add_provider",
        "add_session_config_entry",
    ),
    "RunOptions": ("add_active_adapter",),
}


class Call(NamedTuple):
    method: str
    arguments: tuple[Any, ...]


_calls: weakref.WeakKeyDictionary[object, list[Call]] = weakref.WeakKeyDictionary()


def start_record(options: object) -> None:
    _calls[options] = []


def record(options: object, method: str, *arguments: Any) -> None:
    if options in _calls:
        _calls[options].append(Call(method, arguments))


def calls_of(options: object) -> list[Call] | None:
    """None for options that were made before recording began."""
    return _calls.get(options)


def record_native_options() -> None:
    """Start recording ONNX Runtime's own options, if it is installed. What they do is unchanged."""
    try:
        if not importlib.util.find_spec("onnxruntime"):
            return
        import onnxruntime
    except ImportError:  # a broken installation must not keep our own classes from working
        return
    for class_name, methods in _ADDING_METHODS.items():
        native = getattr(onnxruntime, class_name)
        native.__init__ = _starting_record(native.__init__)
        for method in methods:
            if hasattr(native, method):
                setattr(native, method, _recording(method, getattr(native, method)))


def _starting_record(initialize: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(initialize)
    def wrapper(options: object, *arguments: Any, **keywords: Any) -> None:
        initialize(options, *arguments, **keywords)
        start_record(options)

    return wrapper


def _recording(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapper(options: object, *arguments: Any) -> Any:
        result = method(options, *arguments)
        record(options, name, *arguments)
        return result

    return wrapper
