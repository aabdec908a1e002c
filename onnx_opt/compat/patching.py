"""`install` and `uninstall`.

ONNX Runtime's classes are changed in place and not replaced, so that names imported earlier and subclasses defined
earlier follow. Each session keeps the runtime that it was made on.
"""

from __future__ import annotations

import functools
import inspect
import sys
import warnings
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

from onnx_opt.compat.binding import IOBinding
from onnx_opt.compat.providers import CPU, CUDA
from onnx_opt.compat.session import InferenceSession
from onnx_opt.compat.values import OrtValue, moved
from onnx_opt.rewriter.errors import UnsupportedError
from onnx_opt.sessions.choices import check_choices

_OURS = "_onnx_opt_session"
_VALUE_FACTORIES = ("from_dlpack", "ortvalue_from_numpy", "ortvalue_from_shape_and_type")
_ABSENT = object()


class _Patches:
    """Attributes that were set, and what they were before."""

    def __init__(self) -> None:
        self._before: list[tuple[Any, str, Any]] = []

    def __bool__(self) -> bool:
        return bool(self._before)

    def set(self, owner: Any, name: str, value: Any) -> None:
        self._before.append((owner, name, vars(owner).get(name, _ABSENT)))
        setattr(owner, name, value)

    def undo(self) -> None:
        while self._before:
            owner, name, value = self._before.pop()
            if value is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, value)


_for_new_sessions = _Patches()
_for_live_sessions = _Patches()
_live_sessions: weakref.WeakSet[InferenceSession] = weakref.WeakSet()


def install(*, device: str = "cpu", precision: str | None = None, fallback: bool = False) -> None:
    """Run every `onnxruntime.InferenceSession` that is made from now on with onnx-opt.

    device, precision: as for `onnx_opt.Session`. They win over the providers that a library asks for.
    fallback: where onnx-opt cannot run a model or honour an option, warn and use ONNX Runtime instead of raising.
    """
    check_choices(device, precision)
    try:
        import onnxruntime
    except ImportError as error:
        raise UnsupportedError(
            "install() needs the onnxruntime package; run `pip install onnxruntime`, "
            "or import InferenceSession from onnx_opt.compat"
        ) from error
    _for_new_sessions.undo()
    if not _for_live_sessions:
        _forward_methods(onnxruntime)
    opener = _opener(onnxruntime, device, precision, fallback=fallback)
    _for_new_sessions.set(onnxruntime.InferenceSession, "__init__", opener)
    if device != "cpu":
        _offer_the_gpu(onnxruntime)


def uninstall() -> None:
    """Make new sessions ONNX Runtime's own again. Those that exist keep running on onnx-opt."""
    _for_new_sessions.undo()
    if not _live_sessions:
        _for_live_sessions.undo()


def _opener(onnxruntime: ModuleType, device: str, precision: str | None, *, fallback: bool) -> Callable[..., None]:
    native = onnxruntime.InferenceSession.__init__

    @functools.wraps(native)
    def initialize(self: Any, path_or_bytes: Any, sess_options: Any = None, *arguments: Any, **keywords: Any) -> None:
        vars(self).pop(_OURS, None)
        # `verify` runs ONNX Runtime as an independent judge, which it must remain.
        if sys._getframe(1).f_globals.get("__name__", "").startswith("onnx_opt."):
            native(self, path_or_bytes, sess_options, *arguments, **keywords)
            return
        options = onnxruntime.SessionOptions() if sess_options is None else sess_options
        chosen: dict[str, Any] = keywords | {"device": device, "precision": precision}
        try:
            session = InferenceSession(path_or_bytes, options, *arguments, **chosen)
        except UnsupportedError as error:
            if not fallback:
                raise type(error)(f"{error} (or allow the fallback to ONNX Runtime)") from error.__cause__
            warnings.warn(f"this model runs on ONNX Runtime, because onnx-opt reports: {error}", stacklevel=2)
            native(self, path_or_bytes, sess_options, *arguments, **keywords)
            return
        session._value_type = _value_type(onnxruntime)
        _live_sessions.add(session)
        vars(self)[_OURS] = session

    return initialize


def _forward_methods(onnxruntime: ModuleType) -> None:
    native = onnxruntime.InferenceSession
    for name, method in inspect.getmembers(native, inspect.isfunction):
        # ONNX Runtime's io_binding makes its own IOBinding, which becomes ours below.
        if not name.startswith("_") and name != "io_binding":
            _for_live_sessions.set(native, name, _forwarding(name, method))
    _for_live_sessions.set(native, "__getattr__", _private_attribute)
    initialize_native = onnxruntime.IOBinding.__init__

    def initialize_binding(self: Any, session: Any) -> None:
        if isinstance(session, InferenceSession) or _OURS in vars(session):
            self.__class__ = _binding_type(onnxruntime, self.__class__)
            IOBinding.__init__(self, session)
        else:
            initialize_native(self, session)

    _for_live_sessions.set(onnxruntime.IOBinding, "__init__", initialize_binding)


def _forwarding(name: str, native: Callable[..., Any]) -> Callable[..., Any]:
    ours = getattr(InferenceSession, name, None)

    @functools.wraps(native)
    def method(self: Any, *arguments: Any, **keywords: Any) -> Any:
        session = self.__dict__.get(_OURS)
        if session is None:
            return native(self, *arguments, **keywords)
        if ours is None:
            raise UnsupportedError(f"onnx-opt's session has no {name}; make this session after uninstall()")
        return ours(session, *arguments, **keywords)

    return method


def _private_attribute(self: Any, name: str) -> Any:
    """Libraries read such attributes as `_model_path`."""
    session = vars(self).get(_OURS)
    if session is None or name not in vars(session):
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
    return vars(session)[name]


def _offer_the_gpu(onnxruntime: ModuleType) -> None:
    """Libraries look for the CUDA provider before they ask for it, and a CPU build cannot make values on a GPU."""
    others = [name for name in onnxruntime.get_available_providers() if name not in (CUDA, CPU)]
    _for_new_sessions.set(onnxruntime, "get_available_providers", lambda: [CUDA, *others, CPU])
    _for_new_sessions.set(onnxruntime, "get_device", lambda: "GPU")
    for name in _VALUE_FACTORIES:
        ours = getattr(_value_type(onnxruntime), name)
        _for_new_sessions.set(onnxruntime.OrtValue, name, staticmethod(ours))


@functools.cache
def _value_type(onnxruntime: ModuleType) -> type[OrtValue]:
    """Our values as instances of ONNX Runtime's class too, which its own sessions and options can read."""
    make_native = onnxruntime.OrtValue.ortvalue_from_numpy

    def as_native(value: OrtValue) -> Any:
        if "_native" not in vars(value) or value._gpu is not None:
            vars(value)["_native"] = make_native(moved(value._content, None))
        return vars(value)["_native"]._ortvalue

    members = {"_ortvalue": property(as_native), "_session": None}
    return type("OrtValue", (OrtValue, onnxruntime.OrtValue), members)


@functools.cache
def _binding_type(onnxruntime: ModuleType, asked: type) -> type[IOBinding]:
    """Our binding as an instance of ONNX Runtime's class, or of the caller's subclass of that."""
    if asked is onnxruntime.IOBinding:
        return type("IOBinding", (IOBinding, asked), {"_value_type": _value_type(onnxruntime)})
    return type(asked.__name__, (asked, _binding_type(onnxruntime, onnxruntime.IOBinding)), {})
