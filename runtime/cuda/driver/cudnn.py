"""Convolutions with cuDNN's graph interface."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from importlib import metadata
from importlib.machinery import PathFinder
from typing import Any

from onnx_opt.rewriter.ir.dims import Dim
from onnx_opt.rewriter.ir.dtypes import FLOAT32
from onnx_opt.runtime.cuda.driver.device import Locate, missing_library
from onnx_opt.runtime.cuda.driver.loading import load_library
from onnx_opt.runtime.cuda.ir.expressions import Load
from onnx_opt.runtime.cuda.ir.launches import ConvCall, alignment, byte_offset
from onnx_opt.runtime.cuda.ir.sizes import dense_strides, fixed

_TYPES = {"float16": "HALF", "bfloat16": "BFLOAT16", "float32": "FLOAT"}
_COMPILED = "cudnn._compiled_module"
_LARGEST_WORKSPACE = 256 << 20
_REMEMBERED = 1024
_ALIGNMENT = 16


def installed_version() -> str:
    """Read without loading the library, which takes time that a model without convolutions should not pay."""
    names = ("nvidia-cudnn-cu12", "nvidia-cudnn-cu13", "nvidia-cudnn-frontend")
    return repr([found.version for name in names for found in metadata.distributions(name=name)])


@functools.cache
def _frontend() -> Any:
    """The frontend's compiled module alone. Its Python package would import PyTorch, which takes seconds."""
    library = ctypes.CDLL(load_library("cudnn"))
    if _COMPILED not in sys.modules:
        package = importlib.util.find_spec("cudnn")
        spec = package and PathFinder.find_spec(_COMPILED, package.submodule_search_locations)
        if spec is None or spec.loader is None:
            raise missing_library("nvidia-cudnn-frontend")
        sys.modules[_COMPILED] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[_COMPILED])
    sys.modules[_COMPILED]._set_dlhandle_cudnn(library._handle)
    return sys.modules[_COMPILED]


class Cudnn:
    def __init__(self) -> None:
        self._cudnn = cudnn = _frontend()
        self._handle = cudnn.create_handle()
        weakref.finalize(self, cudnn.destroy_handle, self._handle)
        self._problems: OrderedDict[Any, _Problem] = OrderedDict()

    def variants(self, call: ConvCall, count: int, start: int) -> list[int]:
        problem = self.problem(call)
        found = []
        for variant in range(start, problem.count):
            if problem.build(variant):
                found.append(variant)
                if len(found) == count:
                    break
        return found

    def workspace(self, call: ConvCall, variant: int) -> int:
        problem = self.problem(call)
        problem.build(variant)
        return int(problem.graph.get_workspace_size_plan_at_index(variant))

    def bind(self, call: ConvCall, variant: int, locate: Locate, workspace: int) -> Callable[[int], None]:
        problem = self.problem(call)
        addresses = [locate(view.buffer) + byte_offset(view) for view in call.views()]
        pointers = {tensor.get_uid(): address for tensor, address in zip(problem.tensors, addresses, strict=True)}

        def convolve(stream: int) -> None:
            self._cudnn.set_stream(handle=self._handle, stream=stream)
            problem.graph._execute_plan_at_index(pointers, workspace, variant, self._handle, None, None, None)

        return convolve

    def problem(self, call: ConvCall) -> _Problem:
        if (key := call.key) not in self._problems:
            self._problems[key] = _Problem(self._cudnn, self._handle, call)
            if len(self._problems) > _REMEMBERED:
                self._problems.popitem(last=False)
        return self._problems[key]


class _Problem:
    def __init__(self, cudnn: Any, handle: int, call: ConvCall) -> None:
        self._cudnn = cudnn
        self._built: dict[int, bool] = {}
        self.count = 0
        if any(alignment(view) < _ALIGNMENT or fixed(view.size) >= 2**31 for view in call.views()):
            return
        single = cudnn.data_type.FLOAT
        graph = self.graph = cudnn.pygraph(intermediate_data_type=single, compute_data_type=single, handle=handle)
        extra = len(call.strides) == 1  # cuDNN has no 1-D convolution

        def spatial(values: Sequence[Dim], neutral: int) -> list[int]:
            return [neutral] * extra + list(map(fixed, values))

        def facts(view: Load) -> dict[str, Any]:
            shape = [*map(fixed, view.shape[:2]), *spatial(view.shape[2:], 1)]
            strides = dense_strides(shape, [0, *range(2, len(shape)), 1])
            dtype = getattr(cudnn.data_type, _TYPES[view.buffer.dtype.name])
            return {"dim": shape, "stride": list(strides), "data_type": dtype}

        tensors = {view: graph._make_tensor(**facts(view)) for view in call.views() if view is not call.out}
        result = graph.conv_fprop(
            image=tensors[call.a],
            weight=tensors[call.b],
            pre_padding=spatial(call.before, 0),
            post_padding=spatial(_after(call), 0),
            stride=spatial(call.strides, 1),
            dilation=spatial(call.dilations, 1),
        )
        if call.residual:
            result = graph.add(a=result, b=tensors[call.residual])
        if call.bias:
            result = graph.bias(input=result, bias=tensors[call.bias])
        if call.activation:
            result = graph.relu(input=result)
        out = facts(call.out)
        result.set_output(True).set_dim(out["dim"]).set_stride(out["stride"])._set_data_type(out["data_type"])
        self.tensors = [*tensors.values(), result]
        notes = cudnn.numerical_note
        inexact = [notes.REDUCED_PRECISION_REDUCTION, notes.NONDETERMINISTIC]
        if call.a.buffer.dtype == FLOAT32 and not call.tf32:
            inexact += [notes.TENSOR_CORE, notes.DOWN_CONVERT_INPUTS]
        try:
            graph.validate()
            graph.build_operation_graph()
            graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
            graph.deselect_numeric_notes(inexact)
            graph.deselect_workspace_greater_than(_LARGEST_WORKSPACE)
            graph.check_support()
        except (cudnn.cudnnGraphNotSupportedError, RuntimeError, ValueError):
            return
        self.count = graph.get_execution_plan_count()

    def build(self, variant: int) -> bool:
        if variant not in self._built:
            try:
                self.graph.build_plan_at_index(variant)
                self._built[variant] = True
            except (self._cudnn.cudnnGraphNotSupportedError, RuntimeError):
                self._built[variant] = False
        return self._built[variant]


def _after(call: ConvCall) -> tuple[int, ...]:
    """Equal padding on both sides wherever it gives the same windows: most of cuDNN's kernels need that."""
    sides = zip(call.before, call.after, call.strides, strict=True)
    return tuple(before if after and 0 <= before - after < stride else after for before, after, stride in sides)
