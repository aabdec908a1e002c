"""`onnx-opt passes`."""

from __future__ import annotations

from onnx_opt.cli import arguments
from onnx_opt.cli.terminal import print_json, print_table


def passes(as_json: arguments.Json = False) -> None:
    """List the passes, with the targets that run them.

    An exact pass changes no result; the others may change it by rounding.

    \b
    Example:
      onnx-opt passes --json
    """
    from onnx_opt.optimization.plugins import installed_passes
    from onnx_opt.passes.pipelines import TARGETS, available, pipeline
    from onnx_opt.rewriter import Repeat

    members = {
        target: {
            each for stage in pipeline(target) for each in (stage.passes if isinstance(stage, Repeat) else [stage])
        }
        for target in TARGETS
    }
    rows = [
        (name, [target for target in TARGETS if each in members[target]], each.exact, each.description)
        for name, each in (available() | installed_passes()).items()
    ]
    if as_json:
        print_json(
            {"passes": [dict(zip(("name", "targets", "exact", "description"), row, strict=True)) for row in rows]}
        )
        return
    print_table(
        ("Pass", "Targets", "Exact", "What it does"),
        [(name, ",".join(targets) or "-", "yes" if exact else "no", text) for name, targets, exact, text in rows],
    )
