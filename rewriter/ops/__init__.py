"""Operator definitions. Importing this package registers those of every module in it."""

import importlib
import pkgutil

from onnx_opt.rewriter.ops.registry import Operator, all_operators, definition, operator

__all__ = ["Operator", "all_operators", "definition", "operator"]

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
