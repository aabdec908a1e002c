"""Calls `onnx_opt.compat.install` as soon as the program has imported onnxruntime, and not before.

A script may set variables such as CUDA_VISIBLE_DEVICES ahead of its imports, and most processes never import it.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import json
import os
import sys
from types import ModuleType
from typing import Any


class _InstallAfterImport:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name != "onnxruntime":
            return None
        others = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, others), None)
        loader: Any = spec and spec.loader
        if loader is None:
            return spec
        execute = loader.exec_module

        def execute_and_install(module: ModuleType) -> None:
            execute(module)
            import onnx_opt.compat

            onnx_opt.compat.install(**json.loads(os.environ["ONNX_OPT_COMPAT"]))

        loader.exec_module = execute_and_install
        return spec


def _run_the_hidden_module() -> None:
    """The environment may have a sitecustomize of its own, further down the path."""
    folder = os.path.dirname(__file__)
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", [each for each in sys.path if each != folder])
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    if "ONNX_OPT_COMPAT" in os.environ:
        sys.meta_path.insert(0, _InstallAfterImport())
    _run_the_hidden_module()
