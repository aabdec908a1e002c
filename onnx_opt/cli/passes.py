"""`onnx-opt passes`."""

from __future__ import annotations

from onnx_opt.cli.terminal import print_table


def passes() -> None:
    """List the passes."""
    from onnx_opt.passes import available

    print_table(("Pass", "What it does"), [(name, each.description) for name, each in available().items()])
