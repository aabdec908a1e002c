"""Checks a feed against the inputs that a model declares."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx

from onnx_opt.feeds.signature import type_text
from onnx_opt.rewriter import Graph, Tensor, Variable
from onnx_opt.rewriter.errors import InputError, unknown_name
from onnx_opt.rewriter.io.declarations import declaration, declared_info, plain_dim
from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.dtypes import Array, DType
from onnx_opt.rewriter.ir.info import Info
from onnx_opt.runtime.engine import Engine


class FeedChecker:
    """Turns feeds into an engine's inputs. `declared` is the graph as it was loaded, and `graph` what runs."""

    def __init__(self, declared: Graph, graph: Graph, engine: Engine) -> None:
        running = {tensor.name: tensor for tensor in graph.inputs}
        self._inputs = {
            tensor.name: _Input(tensor, running[tensor.name], engine)
            for tensor in declared.inputs
            if isinstance(tensor, Variable)
        }

    def __call__(self, feed: Mapping[str, Any]) -> tuple[dict[Tensor, Any], bool]:
        """The inputs, and whether all axes that share a name have one size."""
        if not isinstance(feed, Mapping):
            raise InputError(f"the feed is a {type(feed).__name__}; pass a dict from input names to arrays")
        for name in feed:
            if name not in self._inputs:
                raise unknown_name("input", name, self._inputs)
        values: dict[Tensor, Any] = {}
        sizes: dict[str, int] = {}
        agree = True
        for name, entry in self._inputs.items():
            value = values[entry.tensor] = entry.check(feed[name]) if name in feed else entry.fallback()
            for axis, size_name in entry.named_axes:
                size = value.shape[axis]
                agree &= sizes.setdefault(size_name, size) == size
        return values, agree


class _Input:
    def __init__(self, declared: Variable, tensor: Tensor, engine: Engine) -> None:
        self.tensor = tensor
        self._accept = engine.accept
        self._type = declaration(declared).type
        self._default = tensor.default.values if isinstance(tensor, Variable) and tensor.default else None
        self._label = f"input {declared.name!r}"
        self._expected = None
        if self._type.WhichOneof("value") in (None, "tensor_type"):
            exchanged = None if tensor.dtype is None else engine.io_dtype(tensor.dtype)
            self._expected = _Expected(self._label, declared.info, exchanged)
        self.named_axes = self._expected.named_axes if self._expected else []

    def check(self, value: Any) -> Any:
        return self._tensor(value, self._expected) if self._expected else self._nested(value, self._type)

    def fallback(self) -> Any:
        if self._default is None and not self._type.HasField("optional_type"):
            raise InputError(
                f"{self._label} is missing from the feed; give it {self._expected or type_text(self._type)}"
            )
        return self._default

    def _tensor(self, value: Any, expected: _Expected) -> Any:
        if type(value) is not np.ndarray:
            accepted = self._accept(value)
            on_device = hasattr(accepted, "__cuda_array_interface__") and isinstance(accepted.dtype, np.dtype)
            value = accepted if accepted is not value or on_device else expected.to_array(value)
        return expected.check(value)

    def _nested(self, value: Any, declared: onnx.TypeProto) -> Any:
        match declared.WhichOneof("value"):
            case "optional_type":
                return None if value is None else self._nested(value, declared.optional_type.elem_type)
            case "sequence_type" if isinstance(value, list | tuple):
                return [self._nested(item, declared.sequence_type.elem_type) for item in value]
            case "map_type" if isinstance(value, Mapping):
                return dict(value)
            case "tensor_type" | None:
                return self._tensor(value, _Expected(self._label, Info(declared_info(declared).dtype), None))
        raise InputError(f"{self._label} must be {type_text(self._type)}, but got a {type(value).__name__}")


class _Expected:
    """A tensor's type and shape. `exchanged` is a second type that is passed on as it is."""

    def __init__(self, label: str, info: Info, exchanged: DType | None) -> None:
        self._label = label
        self._dtype = info.dtype
        self._exchanged = info.dtype if exchanged is None else exchanged
        self._shape = None if info.shape is None else [plain_dim(dim) for dim in info.shape]
        self._fixed_axes = [(axis, dim) for axis, dim in enumerate(self._shape or ()) if isinstance(dim, int)]
        self.named_axes = [(axis, dim) for axis, dim in enumerate(self._shape or ()) if isinstance(dim, str)]

    def __str__(self) -> str:
        if self._dtype is None:
            element = "any type"
        elif self._dtype == dtypes.STRING:
            element = "string"
        else:
            element = str(self._dtype)
        sizes = ", ".join("?" if dim is None else repr(dim) for dim in self._shape or ())
        return element if self._shape is None else f"{element} of shape [{sizes}]"

    def to_array(self, value: Any) -> Array:
        """Python's numbers have no width, so they take the input's type if they fit."""
        try:
            array = np.asarray(value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"{self._label} must be {self}, but its value is no host array ({error})") from error
        if isinstance(value, list | tuple | int) and self._dtype is not None:
            whole_for_float = array.dtype.kind in "iu" and dtypes.is_float(self._dtype)
            if whole_for_float or not array.size:
                return array.astype(dtypes.FLOAT64 if whole_for_float else self._dtype)
        return array

    def check(self, value: Any) -> Any:
        if self._dtype is not None and value.dtype != self._dtype and value.dtype != self._exchanged:
            value = self._converted(value, self._dtype)
        if self._shape is not None:
            shape = value.shape
            fits = len(shape) == len(self._shape)
            for axis, size in self._fixed_axes:
                fits = fits and shape[axis] == size
            if not fits:
                raise InputError(f"{self._label} must be {self}, but has shape {list(shape)}")
        return value

    def _converted(self, value: Any, dtype: DType) -> Array:
        problem = f"{self._label} must be {self}, but is {value.dtype}"
        if not isinstance(value, np.ndarray) or not _is_convertible(value.dtype.newbyteorder("="), dtype):
            raise InputError(f"{problem}; convert it first")
        if dtype == dtypes.STRING:
            return (np.char.decode(value) if value.dtype.kind == "S" else value).astype(dtype)
        with np.errstate(all="ignore"):
            result = value.astype(dtype)
            lost = np.isfinite(value) & ~np.isfinite(result) if dtypes.is_float(dtype) else result != value
        if lost.any():
            raise InputError(f"{problem} and holds {value[lost][0]}, which {dtype} cannot; correct the data")
        return result


def _is_convertible(source: DType, target: DType) -> bool:
    """Integers never become floats: raw pixels fed to a float input are usually a mistake."""
    if target == dtypes.STRING:
        return source.kind in "US"
    if dtypes.is_float(source) and dtypes.is_float(target):
        return source == target or source == dtypes.FLOAT64 or source.itemsize < target.itemsize
    return dtypes.is_integer(source) and dtypes.is_integer(target)
