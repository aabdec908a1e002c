"""`Session`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnx_opt.passes.preparation import prepare
from onnx_opt.rewriter import Tensor, Variable
from onnx_opt.rewriter.io.files import ModelSource, load
from onnx_opt.runtime.interpreter import Interpreter
from onnx_opt.runtime.schedule import require_support


class Session:
    """A model, ready to run."""

    def __init__(self, model: ModelSource, *, device: str = "cpu") -> None:
        self._model = load(model)
        prepare(self._model, device)
        require_support(self._model.graph)
        self._interpreter = Interpreter(self._model.graph)

    def run(self, output_names: Sequence[str] | None, feed: Mapping[str, Any]) -> list[Any]:
        graph = self._model.graph
        inputs: dict[Tensor, Any] = {
            t: t.default.values if isinstance(t, Variable) and t.default and t.name not in feed else feed[t.name]
            for t in graph.inputs
        }
        results = dict(zip((t.name for t in graph.outputs), self._interpreter.run(inputs), strict=True))
        chosen = [results[name] for name in output_names or [t.name for t in graph.outputs]]
        return [np.array(y) if isinstance(y, np.ndarray) else y for y in chosen]
