"""`optimize`."""

from __future__ import annotations

from collections.abc import Iterable

from onnx_opt.passes import get, pipeline
from onnx_opt.rewriter import Model, Options, PassManager
from onnx_opt.rewriter.io.files import ModelSource, load
from onnx_opt.rewriter.manager import PassLike
from onnx_opt.rewriter.options import DEFAULT_FOLD_LIMIT


def optimize(
    model: ModelSource,
    *,
    passes: Iterable[str | PassLike] | None = None,
    skip: Iterable[str] = (),
    target: str = "portable",
    fold_limit: int = DEFAULT_FOLD_LIMIT,
) -> Model:
    """Return an optimized copy of the model. `passes` runs exactly those passes instead of the target's."""
    result = load(model)
    chosen = pipeline(target, skip=skip) if passes is None else [get(p) if isinstance(p, str) else p for p in passes]
    PassManager(chosen, options=Options(fold_limit=fold_limit)).run(result)
    return result
