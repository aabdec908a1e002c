"""Finds passes by name: built in, in a Python file, or registered by an installed package."""

from __future__ import annotations

import inspect
import runpy
import sys
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnx_opt.passes import available, get
from onnx_opt.rewriter import Pass, RuleSet
from onnx_opt.rewriter.errors import InputError
from onnx_opt.rewriter.manager import as_pass

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

_ENTRY_POINT_GROUP = "onnx_opt.passes"
_MODULE_NAME = "onnx_opt_user_passes"


def find_passes(name: str) -> list[Pass]:
    """The passes that a name, "FILE.py" or "FILE.py:NAME" stands for."""
    file, _, member = name.rpartition(":")
    if name.endswith(".py"):
        return _all_in(name, _run_file(name))
    if file.endswith(".py"):
        members = _run_file(file)
        if member not in members:
            raise InputError(f"{file!r} defines no {member!r}; it has {', '.join(_candidates(members)) or 'no pass'}")
        return [as_pass(members[member])]
    if name not in available() and name in (installed := _entry_points()):
        return [_load(installed[name])]
    return [get(name)]


def installed_passes() -> dict[str, Pass]:
    return {name: _load(entry) for name, entry in _entry_points().items() if name not in available()}


def _entry_points() -> dict[str, EntryPoint]:
    from importlib.metadata import entry_points  # slow, and only needed for a name that is not built in

    return {entry.name: entry for entry in entry_points(group=_ENTRY_POINT_GROUP)}


def _load(entry: EntryPoint) -> Pass:
    try:
        found = entry.load()
    except Exception as error:
        raise InputError(f"the pass {entry.name!r} cannot be loaded ({error!r}); reinstall its package") from error
    return as_pass(found)


def _run_file(file: str) -> dict[str, Any]:
    """Run it as Python runs a script, with its neighbours importable, but not as `__main__`."""
    if not Path(file).is_file():
        raise InputError(f"there is no file {file!r}; check the path")
    if (folder := str(Path(file).resolve().parent)) not in sys.path:
        sys.path.append(folder)
    try:
        return runpy.run_path(file, run_name=_MODULE_NAME)
    except Exception as error:
        lines = [
            f", line {frame.lineno}" for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file
        ]
        raise InputError(f"{file!r}{''.join(lines[-1:])}: {type(error).__name__}: {error}; correct the file") from error


def _candidates(members: dict[str, Any]) -> dict[str, Any]:
    """A file's own public passes or, if it has none, its functions of one argument."""
    public = {name: value for name, value in members.items() if not name.startswith("_")}
    grouped = [each for value in public.values() if isinstance(value, RuleSet) for each in value.rules]
    excluded = {*grouped, *available().values()}
    passes = {name: value for name, value in public.items() if isinstance(value, Pass) and value not in excluded}
    own = {name: value for name, value in public.items() if getattr(value, "__module__", None) == _MODULE_NAME}
    return passes or {name: value for name, value in own.items() if _is_pass_class(value) or _takes_a_graph(value)}


def _all_in(file: str, members: dict[str, Any]) -> list[Pass]:
    found = _candidates(members)
    if not found:
        raise InputError(f"{file!r} defines no pass; add a rule, or a function that takes the graph")
    if len(found) > 1 and not all(isinstance(value, Pass) for value in found.values()):
        raise InputError(f"{file!r} defines {', '.join(found)}; name one, as in {file}:{next(iter(found))}")
    return [as_pass(value) for value in found.values()]


def _is_pass_class(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, Pass)


def _takes_a_graph(value: Any) -> bool:
    if not inspect.isfunction(value):
        return False
    return sum(parameter.default is parameter.empty for parameter in inspect.signature(value).parameters.values()) == 1
