"""The `onnx-opt` command. Its modules import NumPy and onnx inside functions, so that help is instant."""

from __future__ import annotations

import atexit
import gc
import io
import os
import sys
import warnings
from typing import Annotated, Any

import typer

from onnx_opt.cli import bench, doctor, edit, execute, generate, inspect, optimize, passes, quantize, run, verify
from onnx_opt.cli.stopping import stopping_on_sigterm
from onnx_opt.cli.terminal import ExitCode, note

_ALLOCATIONS_BETWEEN_COLLECTIONS = 20_000
_COMMANDS = (
    optimize.optimize,
    edit.edit,
    edit.join,
    quantize.quantize,
    run.run,
    generate.generate,
    verify.verify,
    bench.bench,
    inspect.inspect,
    passes.passes,
    doctor.doctor,
)

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
for _command in _COMMANDS:
    app.command()(_command)
app.command("exec", context_settings={"allow_interspersed_args": False})(execute.execute)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"onnx-opt {version('onnx-opt')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Rewrite, quantize and run ONNX models.

    \b
    Examples:
      onnx-opt inspect model.onnx
      onnx-opt optimize model.onnx -o small.onnx --verify
      onnx-opt run small.onnx --inputs feed.npz --device cuda

    \b
    Exit codes: 0 success, 1 failure, 2 wrong usage, 3 outputs differ, 4 not verified.
    """


def main() -> None:
    """Run the command line. A failure becomes one line on standard error, unless ONNX_OPT_DEBUG is set."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # A graph is many small objects that live to the end: searching them for garbage often, or at exit, is wasted.
    thresholds = gc.get_threshold()
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
    try:
        with stopping_on_sigterm(), warnings.catch_warnings():
            warnings.showwarning = _show_warning  # type: ignore[assignment]
            app(prog_name="onnx-opt")
    except Exception as error:
        if os.environ.get("ONNX_OPT_DEBUG"):
            raise
        message, code = _describe(error)
        note(f"error: {message}")
        sys.exit(code)
    finally:
        gc.set_threshold(*thresholds)


def _show_warning(message: Warning | str, *_: Any) -> None:
    note(f"warning: {message}")


def _describe(error: Exception) -> tuple[str, ExitCode]:
    if isinstance(error, MemoryError):
        return "out of memory; free some, or use smaller inputs", ExitCode.FAILED
    if isinstance(error, OSError):
        return f"{error}; check the path and the disk", ExitCode.FAILED
    from onnx_opt.rewriter.errors import MismatchError, NotVerifiedError, OnnxOptError

    if not isinstance(error, OnnxOptError):
        return f"unexpected {type(error).__name__}: {error}; set ONNX_OPT_DEBUG=1 for a traceback", ExitCode.FAILED
    if isinstance(error, MismatchError):
        return str(error), ExitCode.MISMATCH
    return str(error), ExitCode.NOT_VERIFIED if isinstance(error, NotVerifiedError) else ExitCode.FAILED
