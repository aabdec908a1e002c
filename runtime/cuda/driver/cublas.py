"""Matrix products with cuBLASLt."""

from __future__ import annotations

import functools
import math
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np
from nvmath.bindings import cublas, cublasLt

from onnx_opt.rewriter.ir.dtypes import FLOAT32, FLOAT64
from onnx_opt.runtime.cuda.driver.device import Locate
from onnx_opt.runtime.cuda.ir.expressions import Load
from onnx_opt.runtime.cuda.ir.launches import MatmulCall, alignment, byte_offset
from onnx_opt.runtime.cuda.ir.sizes import fixed

_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}  # cudaDataType
_ALGORITHMS = 8
_REMEMBERED = 4096
# Partial sums of a split product stay in the compute type: CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE.
_PRECISE_REDUCTIONS = 2


class Cublas:
    def __init__(self) -> None:
        self.version = cublasLt.get_version()
        self._problems: OrderedDict[Any, _Problem] = OrderedDict()

    @functools.cached_property
    def _handle(self) -> int:
        handle: int = cublasLt.create()
        weakref.finalize(self, cublasLt.destroy, handle)
        return handle

    def variants(self, call: MatmulCall, count: int, start: int) -> list[int]:
        problem = self.problem(call)
        return [variant for variant in range(start, start + count) if problem.algorithm(variant) is not None]

    def workspace(self, call: MatmulCall, variant: int) -> int:
        return int(self.problem(call).algorithm(variant).workspace_size)

    def bind(self, call: MatmulCall, variant: int, locate: Locate, workspace: int) -> Callable[[int], None]:
        problem = self.problem(call)
        a, b, out, residual, bias = (
            view and locate(view.buffer) + byte_offset(view)
            for view in (call.a, call.b, call.out, call.residual or call.out, call.bias)
        )
        factors = np.array([1, call.residual is not None], problem.scale_type)
        algorithm = problem.algorithm(variant)
        b_layout, a_layout, residual_layout, out_layout = problem.layouts

        def multiply(stream: int) -> None:
            if bias:
                problem.set("BIAS_POINTER", np.uint64(bias))
            cublasLt.matmul(
                *(self._handle, problem.description, factors.ctypes.data, b, b_layout, a, a_layout),
                *(factors[1:].ctypes.data, residual, residual_layout, out, out_layout),
                *(algorithm.ptr, workspace, int(algorithm.workspace_size), stream),
            )

        return multiply

    def problem(self, call: MatmulCall) -> _Problem:
        if (key := call.key) not in self._problems:
            self._problems[key] = _Problem(self._handle, call)
            if len(self._problems) > _REMEMBERED:
                self._problems.popitem(last=False)
        return self._problems[key]


class _Problem:
    """cuBLASLt's matrices are column-major, so it is asked for the transposed result, b times a."""

    def __init__(self, handle: int, call: MatmulCall) -> None:
        dtype = call.a.buffer.dtype
        types = cublas.ComputeType
        self.scale_type = FLOAT64 if dtype == FLOAT64 else FLOAT32
        compute = types.COMPUTE_32F_FAST_TF32 if call.tf32 and dtype == FLOAT32 else types.COMPUTE_32F
        compute = types.COMPUTE_64F if dtype == FLOAT64 else compute
        self.description = cublasLt.matmul_desc_create(compute, _TYPES[self.scale_type.name])
        weakref.finalize(self, cublasLt.matmul_desc_destroy, self.description)
        operands = (call.b, call.a, call.residual or call.out, call.out)
        self.layouts = [self._layout(view) for view in operands]
        self.set("TRANSA", np.int32(_is_by_rows(call.b)))
        self.set("TRANSB", np.int32(not _is_by_rows(call.a)))
        epilogue = "_".join(filter(None, (call.activation.upper(), "BIAS" * bool(call.bias)))) or "DEFAULT"
        self.set("EPILOGUE", np.uint32(cublasLt.Epilogue[epilogue]))
        if call.bias:
            self.set("BIAS_POINTER", np.uint64(alignment(call.bias)))  # the heuristics look at its alignment
        self._handle = handle
        self._rankings: dict[int, tuple[Any, int]] = {}
        self._wishes: dict[str, np.generic] = {
            "MAX_WORKSPACE_BYTES": np.uint64(call.workspace_limit),
            "REDUCTION_SCHEME_MASK": np.uint32(_PRECISE_REDUCTIONS),
        }
        for name, view in zip("ABCD", operands, strict=True):
            common = math.gcd(alignment(view), fixed(view.strides[0]) * dtype.itemsize)
            self._wishes[f"MIN_ALIGNMENT_{name}_BYTES"] = np.uint32(common)

    def algorithm(self, variant: int) -> Any:
        """By its rank in the heuristics, or None. They are asked for a whole list only when tuning needs one."""
        count = _ALGORITHMS if variant else 1
        if count not in self._rankings:
            self._rankings[count] = self._ask_heuristics(count)
        algorithms, found = self._rankings[count]
        return algorithms[variant] if variant < found else None

    def _ask_heuristics(self, count: int) -> tuple[Any, int]:
        preference = cublasLt.matmul_preference_create()
        found = np.zeros(1, np.int32)
        algorithms = cublasLt.MatmulHeuristicResult(_ALGORITHMS)
        try:
            for name, value in self._wishes.items():
                attribute = cublasLt.MatmulPreferenceAttribute[name]
                _set(cublasLt.matmul_preference_set_attribute, preference, attribute, value)
            cublasLt.matmul_algo_get_heuristic(
                self._handle, self.description, *self.layouts, preference, count, algorithms.ptr, found.ctypes.data
            )
        except cublasLt.cuBLASLtError:
            found[0] = 0  # it has no kernel for this epilogue or alignment
        finally:
            cublasLt.matmul_preference_destroy(preference)
        return algorithms, int(found[0])

    def set(self, name: str, value: np.generic) -> None:
        _set(cublasLt.matmul_desc_set_attribute, self.description, cublasLt.MatmulDescAttribute[name], value)

    def _layout(self, view: Load) -> int:
        along, across = (2, 1) if _is_by_rows(view) else (1, 2)
        length = fixed(view.shape[along])
        count = fixed(view.shape[across])
        kind = _TYPES[view.buffer.dtype.name]
        layout: int = cublasLt.matrix_layout_create(kind, length, count, fixed(view.strides[across]) or length)
        weakref.finalize(self, cublasLt.matrix_layout_destroy, layout)
        if (batches := fixed(view.shape[0])) > 1:
            batch = {"BATCH_COUNT": np.int32(batches), "STRIDED_BATCH_OFFSET": np.int64(fixed(view.strides[0]))}
            for name, value in batch.items():
                _set(cublasLt.matrix_layout_set_attribute, layout, cublasLt.MatrixLayoutAttribute[name], value)
        return layout


def _is_by_rows(view: Load) -> bool:
    return view.strides[2] == 1 or view.shape[2] == 1


def _set(setter: Any, target: int, attribute: Any, value: Any) -> None:
    cell = np.array([value])
    setter(target, attribute, cell.ctypes.data, cell.nbytes)
