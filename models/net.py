"""A small vocabulary for writing ONNX graphs with seeded weights."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx
from numpy.typing import DTypeLike, NDArray
from onnx import helper

Array: TypeAlias = NDArray[Any]
Feed: TypeAlias = dict[str, Array]
Shape: TypeAlias = Sequence[int | str | None]
Operand: TypeAlias = "Value | Array | float | Sequence[int] | None"
"""Python floats become float32 constants, and ints and lists of them int64. None omits an input."""

_PAGE = 4096


class Example(NamedTuple):
    """A model, and two feeds of different shapes."""

    model: onnx.ModelProto
    feeds: list[Feed]


@dataclass(frozen=True)
class Value:
    """A tensor in a net. `width` counts its channels or features, from which layers size their weights."""

    net: Net
    name: str
    width: int = 0

    def __add__(self, other: Operand) -> Value:
        return self.net.op("Add", self, other)

    def __sub__(self, other: Operand) -> Value:
        return self.net.op("Sub", self, other)

    def __mul__(self, other: Operand) -> Value:
        return self.net.op("Mul", self, other)

    def __truediv__(self, other: Operand) -> Value:
        return self.net.op("Div", self, other)

    def __matmul__(self, other: Operand) -> Value:
        return self.net.op("MatMul", self, other)

    def op(self, op: str, *inputs: Operand, **attributes: Any) -> Value:
        """A node with this value as its first input."""
        return self.net.op(op, self, *inputs, **attributes)

    def with_width(self, width: int) -> Value:
        return replace(self, width=width)

    def cast(self, dtype: DTypeLike) -> Value:
        return self.op("Cast", to=_element_type(dtype))

    def reshape(self, *shape: int) -> Value:
        return self.op("Reshape", shape)

    def transpose(self, *axes: int) -> Value:
        return self.op("Transpose", perm=axes)

    def slice(self, axis: int, start: int, end: int) -> Value:
        return self.op("Slice", [start], [end], [axis]).with_width(end - start)

    def size(self, axis: int) -> Value:
        """The length of an axis, as a scalar."""
        return self.op("Shape").op("Gather", axis)


class Net:
    """Collects nodes and weights. Every random number comes from `rng`, so a builder always gives the same model.

    With `data_file`, each large weight goes there at once, and the model must be saved in the same folder.
    """

    def __init__(self, name: str, *, opset: int = 17, data_file: Path | None = None) -> None:
        self.rng = np.random.default_rng(0)
        self._data_file = data_file
        if data_file:
            data_file.write_bytes(b"")
        self._model = helper.make_model(
            onnx.GraphProto(name=name), opset_imports=[helper.make_opsetid("", opset)], ir_version=8
        )
        self._graph = self._model.graph
        self._serial = itertools.count()

    def input(self, name: str, dtype: DTypeLike, shape: Shape, *, width: int = 0) -> Value:
        self._graph.input.append(helper.make_tensor_value_info(name, _element_type(dtype), shape))
        return Value(self, name, width)

    def output(self, name: str, value: Value, dtype: DTypeLike, shape: Shape) -> None:
        self._graph.node.append(helper.make_node("Identity", [value.name], [name]))
        self._graph.output.append(helper.make_tensor_value_info(name, _element_type(dtype), shape))

    def op(self, op: str, *inputs: Operand, **attributes: Any) -> Value:
        """A node with one output, which has the width of the first input."""
        return self.ops(op, *inputs, outputs=1, **attributes)[0]

    def ops(self, op: str, *inputs: Operand, outputs: int, **attributes: Any) -> list[Value]:
        name = f"{op}_{next(self._serial)}"
        results = [f"{name}_{index}" for index in range(outputs)]
        self._graph.node.append(helper.make_node(op, list(map(self._name, inputs)), results, name, **attributes))
        return [Value(self, result, inputs[0].width if isinstance(inputs[0], Value) else 0) for result in results]

    def concat(self, values: Sequence[Value], axis: int = 1) -> Value:
        return self.op("Concat", *values, axis=axis).with_width(sum(value.width for value in values))

    def constant(self, array: Array) -> Value:
        name = f"weight_{next(self._serial)}"
        weights = self._model.graph.initializer
        if self._data_file is None or array.nbytes < _PAGE:
            weights.append(onnx.numpy_helper.from_array(array, name))
            return Value(self, name)
        tensor = weights.add(name=name, data_type=_element_type(array.dtype), dims=array.shape)
        tensor.data_location = onnx.TensorProto.EXTERNAL
        with self._data_file.open("ab") as data:
            data.write(bytes(-data.tell() % _PAGE))
            for key, entry in ("location", self._data_file.name), ("offset", data.tell()), ("length", array.nbytes):
                tensor.external_data.add(key=key, value=str(entry))
            array.tofile(data)
        return Value(self, name)

    def random(self, *shape: int, spread: float = 1.0, mean: float = 0.0) -> Array:
        """Uniform float32 numbers with this standard deviation."""
        values = self.rng.random(shape, np.float32)
        values *= spread * math.sqrt(12)
        values += mean - spread * math.sqrt(3)
        return values

    @contextmanager
    def subgraph(self, name: str) -> Iterator[onnx.GraphProto]:
        """Inputs, nodes and outputs go to a new graph meanwhile. Weights stay in the main one."""
        outer = self._graph
        self._graph = onnx.GraphProto(name=name)
        yield self._graph
        self._graph = outer

    def example(self, *feeds: Feed) -> Example:
        return Example(self._model, list(feeds))

    def _name(self, operand: Operand) -> str:
        if operand is None:
            return ""
        if isinstance(operand, Value):
            return operand.name
        return self.constant(np.asarray(operand, np.float32 if isinstance(operand, float) else None)).name


def _element_type(dtype: DTypeLike) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
