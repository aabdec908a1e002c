"""`onnx-opt optimize`."""

from __future__ import annotations

from typing import Annotated

import typer

from onnx_opt.cli.arguments import ModelPath, OutputModel, names
from onnx_opt.cli.terminal import print_table


def optimize(
    model: ModelPath,
    output: OutputModel,
    passes: Annotated[list[str] | None, typer.Option(metavar="A,B", help="Run exactly these passes.")] = None,
    skip: Annotated[list[str] | None, typer.Option(metavar="A,B", help="Leave out these passes.")] = None,
    target: Annotated[str, typer.Option(metavar="portable|cuda", help="cuda adds the GPU's lowerings.")] = "portable",
    opset: Annotated[int | None, typer.Option(metavar="N", help="Convert to this opset first.")] = None,
) -> None:
    """Rewrite a model into a smaller one that computes the same."""
    from collections import Counter

    from onnx_opt.optimizer import plan
    from onnx_opt.rewriter import PassManager
    from onnx_opt.rewriter.io.files import load, save

    chosen = plan(passes=None if passes is None else names(passes), skip=names(skip), target=target, opset=opset)
    result = load(model)
    before = Counter(node.op for node in result.graph.walk() if not node.is_op("Constant"))
    PassManager(chosen).run(result)
    save(result, output)
    after = Counter(node.op for node in result.graph.walk())
    rows = [(op, before[op], after[op]) for op in sorted(before | after)]
    print_table(("Operator", "Before", "After"), [*rows, ("Nodes", before.total(), after.total())], right=(1, 2))
