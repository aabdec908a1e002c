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
    opset: int | None = None,
    fold_limit: int = DEFAULT_FOLD_LIMIT,
) -> Model:
    """Return an optimized copy of the model. `passes` runs exactly those passes instead of the target's."""
    result = load(model)
    chosen = plan(passes=passes, skip=skip, target=target, opset=opset)
    PassManager(chosen, options=Options(fold_limit=fold_limit)).run(result)
    return result


def plan(
    *, passes: Iterable[str | PassLike] | None, skip: Iterable[str], target: str, opset: int | None
) -> list[PassLike]:
    chosen: list[PassLike] = []
    if opset is not None:
        from onnx_opt.passes.opset import ConvertOpset  # type: ignore[import-not-found,import-untyped,unused-ignore]

        chosen.append(ConvertOpset(opset))
    if passes is None:
        return [*chosen, *pipeline(target, skip=skip)]
    return [*chosen, *(get(each) if isinstance(each, str) else each for each in passes)]
