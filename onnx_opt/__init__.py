"""Rewrite, quantize and run ONNX models."""

import importlib
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from onnx_opt.generation.generator import Generator as Generator
    from onnx_opt.optimization.optimizer import optimize as optimize
    from onnx_opt.quantization.quantizer import Calibration as Calibration
    from onnx_opt.quantization.quantizer import ImageFolder as ImageFolder
    from onnx_opt.quantization.quantizer import TextFile as TextFile
    from onnx_opt.quantization.quantizer import calibrate as calibrate
    from onnx_opt.quantization.quantizer import quantize as quantize
    from onnx_opt.rewriter.errors import MismatchError as MismatchError
    from onnx_opt.rewriter.errors import NotVerifiedError as NotVerifiedError
    from onnx_opt.rewriter.errors import OnnxOptError as OnnxOptError
    from onnx_opt.rewriter.io.files import load as load
    from onnx_opt.rewriter.io.files import save as save
    from onnx_opt.rewriter.io.model import Model as Model
    from onnx_opt.sessions.custom_operators import register_operator as register_operator
    from onnx_opt.sessions.session import Session as Session
    from onnx_opt.verification import verify as verify

# Where git makes no symbolic links, the links to the three folders beside this one are plain files.
if os.path.isfile(os.path.join(__path__[0], "rewriter")):
    __path__.append(os.path.dirname(__path__[0]))

# Imported on first use, so that `onnx-opt --help` does not wait for NumPy and onnx.
_HOMES = {
    "Calibration": "quantization.quantizer",
    "Generator": "generation.generator",
    "ImageFolder": "quantization.quantizer",
    "MismatchError": "rewriter.errors",
    "Model": "rewriter.io.model",
    "NotVerifiedError": "rewriter.errors",
    "OnnxOptError": "rewriter.errors",
    "Session": "sessions.session",
    "TextFile": "quantization.quantizer",
    "calibrate": "quantization.quantizer",
    "load": "rewriter.io.files",
    "optimize": "optimization.optimizer",
    "quantize": "quantization.quantizer",
    "register_operator": "sessions.custom_operators",
    "save": "rewriter.io.files",
    "verify": "verification",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'onnx_opt' has no attribute {name!r}")
    return getattr(importlib.import_module(f"onnx_opt.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
