"""A helper for testing passes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import onnx
import onnx.parser

from onnx_opt.optimization.optimizer import apply, plan
from onnx_opt.rewriter import Model
from onnx_opt.rewriter.errors import MismatchError, NotVerifiedError, UnsupportedError
from onnx_opt.rewriter.io.files import ModelSource, load
from onnx_opt.rewriter.manager import PassLike
from onnx_opt.verification.engines import choose_engines
from onnx_opt.verification.trial import Trial

__all__ = ["check"]


def check(
    passes: str | PassLike | Iterable[str | PassLike] | None,
    model: ModelSource,
    *,
    ops: Sequence[str] | None = None,
    opset: int = 18,
    feeds: Sequence[Mapping[str, Any]] | None = None,
    tolerance: float = 1e-5,
) -> Model:
    """Run passes (None: the default pipeline) and assert that the result is valid and computes the same values.

    `model` may be ONNX text, whose header can be left out in favour of `opset`. `ops` lists the operators
    expected afterwards, in order. Without `feeds`, seeded ones are made at two shapes. The models run in
    ONNX Runtime if it is installed, else in the built-in interpreter.
    """
    __tracebackhide__ = True
    if isinstance(model, str) and "=>" in model:
        header = "" if model.lstrip().startswith("<") else f'<ir_version: 10, opset_import: ["": {opset}]>\n'
        model = onnx.parser.parse_model(header + model)
    before = load(model)
    after = before.copy()
    chosen = passes if passes is None or (isinstance(passes, Iterable) and not isinstance(passes, str)) else [passes]
    declines = apply(after, plan(chosen), explain=True).declines
    found = [node.op for node in after.graph.nodes]
    if ops is not None and found != list(ops):
        raise AssertionError("\n".join([f"expected the operators {list(ops)}, found {found}", *map(str, declines)]))
    try:
        onnx.checker.check_model(after.to_proto(), full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise AssertionError(f"the result is not valid: {error}") from error
    try:
        trial = Trial(before, after, engine=choose_engines(None)[0], tolerance=tolerance, strict=True)
        if feeds:
            trial.run(feeds)
        else:
            trial.explore(before, 2, unusual=False)
    except (MismatchError, NotVerifiedError, UnsupportedError) as error:
        raise AssertionError(str(error)) from error
    return after
