"""`onnx-opt exec`."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Annotated

import typer

from onnx_opt.cli import arguments

_STARTUP = Path(__file__).parents[1] / "compat" / "startup"


def execute(
    command: Annotated[
        list[str],
        typer.Argument(metavar="PROGRAM [ARGS]...", help="A Python script, or a command.", show_default=False),
    ],
    device: arguments.Device = "cpu",
    precision: arguments.Precision = None,
    fallback: Annotated[
        bool, typer.Option("--fallback", help="Warn and use ONNX Runtime for a model that onnx-opt cannot run.")
    ] = False,
) -> None:
    """Run a program that uses ONNX Runtime, unchanged, on onnx-opt.

    The Python processes that it starts are covered too. Everything after PROGRAM is passed on to it.

    \b
    Examples:
      onnx-opt exec --device cuda app.py --port 8000
      onnx-opt exec --device cuda --precision fp16 python -m my_service
    """
    from onnx_opt.rewriter.errors import InputError
    from onnx_opt.sessions.choices import check_choices

    check_choices(device, precision)
    program = command[0]
    is_script = program.endswith(".py") or (os.path.isfile(program) and not shutil.which(program))
    if is_script and os.path.isfile(program):
        command = [sys.executable, *command]
    elif not shutil.which(program):
        raise InputError(f"there is no script or command {program!r}; check the path")
    search_path = [str(_STARTUP), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {
        "ONNX_OPT_COMPAT": json.dumps({"device": device, "precision": precision, "fallback": fallback}),
        "PYTHONPATH": os.pathsep.join(search_path),
    }
    if os.name == "posix":
        os.execvpe(command[0], command, environment)  # so that signals and the exit code are the program's own
    raise typer.Exit(subprocess.call(command, env=environment))
