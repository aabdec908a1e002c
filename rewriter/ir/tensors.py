"""Tensors: GraphSurgeon's, typed and compared by identity."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx_graphsurgeon.ir.tensor import LazyValues
from onnx_graphsurgeon.util.misc import SynchronizedList

from onnx_opt.rewriter.ir.dims import Dim, Shape
from onnx_opt.rewriter.ir.dtypes import STRING, Array, DType
from onnx_opt.rewriter.ir.info import TRACKED_ELEMENTS, Info

if TYPE_CHECKING:
    from onnx_opt.rewriter.ir.node import Node

_SEARCHED_USERS = 32


class Tensor(gs.Tensor):  # type: ignore[misc]
    """A value in a graph. As in GraphSurgeon, `inputs` holds its producer and `outputs` its users.

    Users include nodes inside subgraphs, once for each input that names this tensor.
    """

    name: str
    inputs: list[Node]
    outputs: list[Node]
    dtype: DType | None
    shape: Shape | None
    is_output: bool = False
    """Whether a graph or subgraph returns it."""
    declared: onnx.ValueInfoProto | None = None
    """What the file says of it. Never changed in place, and trusted only for the model's inputs."""
    _user_positions: dict[Node, list[int]] | None = None

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def _start(self, name: str, **fields: object) -> None:
        inputs = SynchronizedList(self, "outputs", ())
        outputs = SynchronizedList(self, "inputs", ())
        self.__dict__.update(fields, name=name, inputs=inputs, outputs=outputs)

    @property
    def info(self) -> Info:
        raise NotImplementedError

    @property
    def producer(self) -> Node | None:
        return self.inputs[0] if self.inputs else None

    @property
    def is_used(self) -> bool:
        return self.is_output or bool(self.outputs)

    @property
    def only_user(self) -> Node | None:
        """The one node that reads this tensor, once, if no graph returns it."""
        return self.outputs[0] if len(self.outputs) == 1 and not self.is_output else None

    def add_user(self, node: Node) -> None:
        if self._user_positions is not None:
            self._user_positions.setdefault(node, []).append(len(self.outputs))
        list.append(self.outputs, node)

    def drop_user(self, node: Node) -> None:
        """Forget one use in constant time, however many nodes share this tensor."""
        users = self.outputs
        if len(users) <= _SEARCHED_USERS:
            self.__dict__.pop("_user_positions", None)
            list.remove(users, node)
            return
        positions = self._user_positions
        if positions is None:
            positions = self._user_positions = {}
            for position, user in enumerate(users):
                positions.setdefault(user, []).append(position)
        position = positions[node].pop()
        last = list.pop(users)
        if position < len(users):
            list.__setitem__(users, position, last)
            positions[last][positions[last].index(len(users))] = position

    def take_users(self) -> list[Node]:
        """Forget every use, and return the users."""
        users = list(self.outputs)
        list.clear(self.outputs)
        self.__dict__.pop("_user_positions", None)
        return users

    def to_constant(self, values: Array | Encoded, data_location: int | None = None) -> Self:
        self.__class__ = Constant
        self.values = values
        return self

    def to_variable(self, dtype: Any = None, shape: Sequence[Dim] | None = None) -> Self:
        fields = {"dtype": self.dtype if dtype is None else dtype, "shape": shape, "type": "tensor_type"}
        self.__class__ = Variable
        self.__dict__.update(fields)
        return self


class Variable(Tensor, gs.Variable):  # type: ignore[misc]
    """A graph input or a node's output. The one named "" stands for an omitted input or output."""

    value: Array | None = None
    """The elements, where inference tracks them; see `Info`."""
    default: Constant | None = None
    """The initializer of a graph input that callers may override."""

    def __init__(self, name: str, dtype: Any = None, shape: Sequence[Dim] | None = None) -> None:
        dtype = None if dtype is None else np.dtype(dtype)
        self._start(name, dtype=dtype, shape=None if shape is None else tuple(shape), type="tensor_type")

    @staticmethod
    def empty() -> Variable:
        return Variable("")

    @property
    def info(self) -> Info:
        return Info(self.dtype, self.shape, self.value)

    def learn(self, info: Info) -> None:
        self.__dict__.update(dtype=info.dtype, shape=info.shape, value=info.value)

    def copy(self) -> Variable:
        twin = Variable(self.name)
        twin.learn(self.info)
        twin.__dict__.update(declared=self.declared, default=self.default and self.default.copy(), type=self.type)
        return twin


class Encoded(LazyValues):  # type: ignore[misc]
    """Elements kept as the file stores them, packed or sparse, and decoded when read."""

    dtype: DType
    shape: tuple[int, ...]

    def load(self) -> Array:
        raise NotImplementedError

    @property
    def tensor(self) -> onnx.TensorProto:
        """What GraphSurgeon's exporter writes."""
        return onnx.numpy_helper.from_array(self.load())


class Constant(Tensor, gs.Constant):  # type: ignore[misc]
    """A weight. Its array is read-only because copies of a model share it: assign `values` to change it."""

    extras: onnx.TensorProto | None = None
    """The fields of the stored tensor that are not modelled here."""
    data_location = _export_dtype = None

    def __init__(self, name: str, values: Array | Encoded) -> None:
        self._start(name)
        self.values = values

    @property
    def stored(self) -> Array | Encoded:
        return self._values

    @property
    def values(self) -> Array:
        return _read_only(self._values.load()) if isinstance(self._values, Encoded) else self._values

    @values.setter
    def values(self, values: Array | Encoded) -> None:
        self._values: Array | Encoded = values if isinstance(values, Encoded) else _read_only(values)

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return self._values.shape

    @property
    def dtype(self) -> DType:  # type: ignore[override]
        return self._values.dtype

    @property
    def size(self) -> int:
        return int(np.prod(self.shape)) if isinstance(self._values, Encoded) else self._values.size

    @property
    def info(self) -> Info:
        return Info.of(self.values) if self.size <= TRACKED_ELEMENTS else Info(self.dtype, self.shape)

    def copy(self) -> Constant:
        twin = Constant(self.name, self._values)
        twin.__dict__.update(declared=self.declared, extras=self.extras)
        return twin


def _read_only(values: Array) -> Array:
    view = np.asarray(values).view()
    if view.dtype.kind == "U":
        view = view.astype(STRING)
    view.flags.writeable = False
    return view
