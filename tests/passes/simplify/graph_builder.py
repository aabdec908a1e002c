"""Builds a graph while following each tensor's real shape in several runs, without the optimizer's inference."""

import itertools
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto, helper, numpy_helper

RUNS = 4


@dataclass(frozen=True)
class Value:
    """A float tensor."""

    name: str
    shapes: tuple[tuple[int, ...], ...]
    """One for each run."""
    exact: bool = True
    """Whether it is free of rounding, so that it may be compared or truncated."""

    @property
    def rank(self):
        return len(self.shapes[0])

    def sizes(self, axis):
        return tuple(shape[axis] for shape in self.shapes)

    def fixed(self, axis):
        """The axis's size if it is positive and the same in every run, which the graph need not guarantee."""
        sizes = set(self.sizes(axis))
        return (sizes.pop() or None) if len(sizes) == 1 else None


class Builder:
    def __init__(self, rng, opset, values=(), outer=None):
        self.rng, self.opset, self.values = rng, opset, list(values)
        self.nodes, self.initializers, self.integer_outputs = [], [], []
        self.depth = outer.depth + 1 if outer else 0
        self._serial = outer._serial if outer else itertools.count()
        self.undefined_runs = outer.undefined_runs if outer else set()
        self._constants = {}

    def chance(self, probability):
        return self.rng.random() < probability

    def choice(self, options):
        options = list(options)
        return options[self.rng.integers(len(options))]

    def axis(self, rank):
        return int(self.rng.integers(rank))

    def spelled(self, axis, rank):
        """An axis, sometimes counted from the end."""
        return axis - rank if self.opset >= 11 and self.chance(0.3) else axis

    def name(self):
        return f"t{next(self._serial)}"

    def numbers(self, *shape):
        """Small multiples of a half, on which most arithmetic is exact."""
        return np.asarray(self.rng.integers(-4, 5, shape) / 2, np.float32)

    def constant(self, array):
        array = np.asarray(array, np.int64 if isinstance(array, int | list) else None)
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._constants or self.chance(0.5):
            self._constants[key] = name = self.name()
            if self.chance(0.2):
                self.nodes.append(helper.make_node("Constant", [], [name], value=numpy_helper.from_array(array)))
            else:
                self.initializers.append(numpy_helper.from_array(array, name))
        return self._constants[key]

    def ops(self, op, *inputs, outputs, **attrs):
        names = [x.name if isinstance(x, Value) else x if isinstance(x, str) else self.constant(x) for x in inputs]
        results = [self.name() for _ in range(outputs)]
        self.nodes.append(helper.make_node(op, names, results, f"n_{results[0]}", **attrs))
        return results

    def op(self, op, *inputs, **attrs):
        return self.ops(op, *inputs, outputs=1, **attrs)[0]

    def value(self, name, shapes, *sources, exact=True):
        self.values.append(Value(name, tuple(map(tuple, shapes)), exact and all(x.exact for x in sources)))
        return self.values[-1]

    def like(self, x, name, *, exact=True):
        return self.value(name, x.shapes, x, exact=exact)

    def with_list(self, op, x, key, numbers, *, since=13, outputs=1, **attrs):
        """An operator whose list of integers was an attribute before some opset."""
        if self.opset >= since:
            return self.ops(op, x, list(numbers), outputs=outputs, **attrs)
        return self.ops(op, x, outputs=outputs, **attrs, **{key: list(numbers)})

    def unsqueeze(self, x, axes):
        return self.with_list("Unsqueeze", x, "axes", axes)[0]

    def scalar_size(self, x, axis):
        return self.op("Gather", self.op("Shape", x), self.spelled(axis, x.rank))

    def size(self, x, axis):
        """The axis's size as a vector, in one of the exporters' spellings."""
        if x.fixed(axis) and self.chance(0.6):
            return self.constant([x.fixed(axis)])
        if self.opset >= 15 and self.chance(0.3):
            return self.op("Shape", x, start=axis, end=axis + 1)
        if self.opset >= 10 and self.chance(0.3):
            return self.op("Slice", self.op("Shape", x), [axis], [axis + 1])
        return self.unsqueeze(self.scalar_size(x, axis), [0])

    def graph(self, inputs, results):
        outputs = [helper.make_tensor_value_info(x.name, TensorProto.FLOAT, [None] * x.rank) for x in results]
        if not self.depth:
            outputs += [helper.make_tensor_value_info(x, TensorProto.INT64, [None]) for x in self.integer_outputs]
        return helper.make_graph(self.nodes, self.name(), inputs, outputs, self.initializers)
