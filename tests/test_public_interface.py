"""Pins the public names, arguments and flags. Run this module to record a deliberate change."""

import enum
import importlib
import inspect
from pathlib import Path

import typer

from onnx_opt import passes
from onnx_opt.cli import app

RECORD = Path(__file__).with_name("public_interface.txt")
MODULES = (
    "onnx_opt",
    "onnx_opt.backend",
    "onnx_opt.compat",
    "onnx_opt.passes",
    "onnx_opt.rewriter",
    "onnx_opt.surgery",
    "onnx_opt.testing",
)
# Of the other classes, only these members are promised.
MEMBERS = {
    "Calibration": ("load", "merge", "save"),
    "Generator": ("generate", "stream"),
    "Model": ("copy", "to_proto"),
    "Pass": ("run",),
    "PassManager": ("run",),
    "Rewriter": ("constant", "decline", "nodes", "op", "ops", "rebuild", "replace"),
    "Session": ("bind", "get_inputs", "get_outputs", "get_overridable_initializers", "profile", "run"),
}
MADE_BY_THE_LIBRARY = ("Calibration", "Model", "OrtValue", "Rewriter", "Tensor")


def signature(function):
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(parameters))


def python_lines():
    for module in map(importlib.import_module, MODULES):
        for name in sorted(module.__all__):
            value = getattr(module, name)
            is_error_or_enum = isinstance(value, type) and issubclass(value, Exception | enum.Enum)
            called = callable(value) and not is_error_or_enum and name not in MADE_BY_THE_LIBRARY
            yield f"{module.__name__}.{name}{signature(value) if called else ''}"
            for member in MEMBERS.get(name, ()):
                yield f"{module.__name__}.{name}.{member}{signature(getattr(value, member))}"


def command_lines():
    for name, command in sorted(typer.main.get_command(app).commands.items()):
        for parameter in command.params:
            yield f"onnx-opt {name} {' '.join([*parameter.opts, *parameter.secondary_opts])}"


def present():
    return [*python_lines(), *command_lines(), *(f"pass {name}" for name in sorted(passes.available()))]


def test_the_public_interface_is_as_recorded():
    assert present() == RECORD.read_text().splitlines()


if __name__ == "__main__":
    RECORD.write_text("\n".join(present()) + "\n")
