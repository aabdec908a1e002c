"""Operator definitions. Importing this package registers those of every module in it."""

import importlib
import pkgutil

from onnx_opt.rewriter.ops.registry import Operator, all_operators, definition, operator

__all__ = ["Operator", "all_operators", "definition", "operator"]

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
