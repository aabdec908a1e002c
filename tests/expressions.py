"""Builds models from Python expressions: `m.Softmax(q @ k * 0.5)`."""

from collections import Counter

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnx_opt import Session, optimize
from tests.judge import assert_same, run_onnxruntime


class Value:
    __array_ufunc__ = None

    def __init__(self, builder, name):
        self.builder, self.name = builder, name

    def __neg__(self):
        return self.builder.Neg(self)

    def reshape(self, *shape):
        return self.builder.Reshape(self, list(shape))

    def transpose(self, *perm):
        return self.builder.Transpose(self, perm=perm)

    def unsqueeze(self, *axes):
        return self.builder.Unsqueeze(self, list(axes))

    def slice(self, start, end, axis=-1, step=1):
        return self.builder.Slice(self, [start], [end], [axis], [step])

    def size(self, axis):
        """One size, as a vector."""
        return self.builder.Gather(self.builder.Shape(self), [axis])

    def cast(self, dtype):
        return self.builder.Cast(self, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def _define_arithmetic(name, op):
    setattr(Value, f"__{name}__", lambda a, b: getattr(a.builder, op)(a, b))
    setattr(Value, f"__r{name}__", lambda a, b: getattr(a.builder, op)(b, a))


for _name, _op in {
    "add": "Add",
    "sub": "Sub",
    "mul": "Mul",
    "truediv": "Div",
    "pow": "Pow",
    "matmul": "MatMul",
}.items():
    _define_arithmetic(_name, _op)


class Builder:
    """Each attribute that starts with a capital is an operator. Floats become constants of `dtype`, and ints int64."""

    def __init__(self, opset=23, dtype=np.float32, seed=0):
        self.opset, self.dtype, self.rng = opset, np.dtype(dtype), np.random.default_rng(seed)
        self._inputs, self._nodes, self._weights = {}, [], []

    def input(self, name, *shape, dtype=None):
        self._inputs[name] = (np.dtype(dtype or self.dtype), shape)
        return Value(self, name)

    def weight(self, *shape):
        return self.constant(self.rng.uniform(0.5, 1.5, shape) * self.rng.choice([-1, 1], shape))

    def constant(self, values):
        array = np.asarray(values)
        array = array.astype(self.dtype) if array.dtype == np.float64 else array
        self._weights.append(numpy_helper.from_array(array, f"c{len(self._weights)}"))
        return Value(self, self._weights[-1].name)

    def __getattr__(self, op):
        def add_node(*operands, outputs=1, **attributes):
            inputs = ["" if x is None else (x if isinstance(x, Value) else self.constant(x)).name for x in operands]
            names = [f"t{len(self._nodes)}_{index}" for index in range(outputs)]
            self._nodes.append(helper.make_node(op, inputs, names, f"{op}{len(self._nodes)}", **attributes))
            return Value(self, names[0]) if outputs == 1 else [Value(self, name) for name in names]

        if not op[0].isupper():
            raise AttributeError(op)
        return add_node

    def feed(self, sizes):
        """Random floats; for other types, padding masks whose first row is all padding."""
        feed = {}
        for name, (dtype, shape) in self._inputs.items():
            shape = [sizes.get(size, size) for size in shape]
            values = self.rng.normal(size=shape) if dtype.kind == "f" else self.rng.random(shape) < 0.7
            if dtype.kind != "f" and shape:
                values[0] = 0
            feed[name] = np.asarray(values).astype(dtype)
        return feed

    def model(self, *outputs, feed):
        """The outputs get the types and ranks that they have on `feed`."""
        inputs = [_declared(name, dtype, shape) for name, (dtype, shape) in self._inputs.items()]
        results = [onnx.ValueInfoProto(name=output.name) for output in outputs]
        graph = helper.make_graph(self._nodes, "g", inputs, results, self._weights)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=10)
        for declared, array in zip(model.graph.output, run_onnxruntime(model, feed), strict=True):
            declared.CopyFrom(_declared(declared.name, array.dtype, [None] * array.ndim))
        return model


SIZES = ({"B": 2, "S": 3, "P": 4, "T": 7, "N": 2}, {"B": 3, "S": 5, "P": 1, "T": 6, "N": 3})


def optimized(builder, *outputs, passes=None, sizes=SIZES, tolerance=2e-5, **options):
    """Optimize, and hold the saved result and a Session's own to ONNX Runtime's values for the original."""
    feeds = [builder.feed(each) for each in sizes]
    before = builder.model(*outputs, feed=feeds[0])
    after = optimize(before, passes=passes, **options)
    onnx.checker.check_model(after.to_proto(), full_check=True)
    session = Session(before)
    for feed in feeds:
        expected = run_onnxruntime(before, feed)
        assert_same(run_onnxruntime(after, feed), expected, tolerance)
        assert_same(session.run(None, feed), expected, tolerance)
    return after


def ops(model):
    return [node.op for node in model.graph.nodes]


def counts(model):
    return Counter(ops(model))


def only(model, op):
    (node,) = (node for node in model.graph.nodes if node.op == op)
    return node


def _declared(name, dtype, shape):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)
