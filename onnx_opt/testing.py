"""A helper for testing passes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx.parser

from onnx_opt.optimizer import optimize
from onnx_opt.rewriter import Model, Variable
from onnx_opt.rewriter.io.files import ModelSource, load
from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.manager import PassLike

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
    expected afterwards, in order. Without `feeds`, seeded ones are made at two shapes.
    """
    if isinstance(model, str) and "=>" in model:
        header = "" if model.lstrip().startswith("<") else f'<ir_version: 10, opset_import: ["": {opset}]>\n'
        model = onnx.parser.parse_model(header + model)
    before = load(model)
    chosen = passes if passes is None or (isinstance(passes, Iterable) and not isinstance(passes, str)) else [passes]
    after = optimize(before, passes=chosen)
    found = [node.op for node in after.graph.nodes]
    assert ops is None or found == list(ops), f"expected the operators {list(ops or ())}, found {found}"
    onnx.checker.check_model(after.to_proto(), full_check=True)
    for feed in feeds or [_feed(before, seed) for seed in (0, 1)]:
        for got, want in zip(_run(after, feed), _run(before, feed), strict=True):
            if dtypes.is_float(want.dtype):
                scale = float(np.abs(want[np.isfinite(want)]).max(initial=0))
                np.testing.assert_allclose(got, want, tolerance, tolerance * scale, strict=True)
            else:
                np.testing.assert_array_equal(got, want, strict=True)
    return after


def _feed(model: Model, seed: int) -> dict[str, Any]:
    rng, feed = np.random.default_rng(seed), {}
    sizes: dict[object, int] = {}
    for tensor in model.graph.inputs:
        if isinstance(tensor, Variable) and not tensor.default and tensor.dtype is not None:
            shape = [
                d if isinstance(d, int) else sizes.setdefault(d, 2 + 3 * seed + len(sizes)) for d in tensor.shape or ()
            ]
            if tensor.dtype in (dtypes.INT8, dtypes.UINT8):
                values: Any = rng.integers(0, 256, shape)
            else:
                values = rng.uniform(-1, 1, shape) if dtypes.is_float(tensor.dtype) else rng.integers(0, 2, shape)
            feed[tensor.name] = np.asarray(values).astype(tensor.dtype)
    return feed


def _run(model: Model, feed: Mapping[str, Any]) -> list[Any]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return list(onnxruntime.InferenceSession(model.to_proto().SerializeToString(), options).run(None, dict(feed)))
