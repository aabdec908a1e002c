"""The `onnx-opt` command. Its modules import NumPy and onnx inside functions, so that help is instant."""

from __future__ import annotations

import sys
import warnings
from typing import Annotated, Any

import typer

from onnx_opt.cli import bench, optimize, passes, quantize, run
from onnx_opt.cli.terminal import ExitCode, note

app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)
for _command in (optimize.optimize, quantize.quantize, run.run, bench.bench, passes.passes):
    app.command(no_args_is_help=_command is not passes.passes)(_command)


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
    """


def _show_warning(message: Warning | str, *_: Any) -> None:
    note(f"warning: {message}")


def main() -> None:
    """Run the command line. An expected failure becomes one line on standard error."""
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning  # type: ignore[assignment]
        try:
            app(prog_name="onnx-opt")
        except MemoryError:
            note("error: out of memory; free some, or use smaller inputs")
            sys.exit(ExitCode.FAILED)
        except Exception as error:
            from onnx_opt.rewriter.errors import OnnxOptError

            if not isinstance(error, OnnxOptError):
                raise
            note(f"error: {error}")
            sys.exit(ExitCode.FAILED)
