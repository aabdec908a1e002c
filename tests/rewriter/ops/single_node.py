"""Runs one node every way that its definition is used, and compares with ONNX Runtime."""

from types import SimpleNamespace

import numpy as np
import onnxruntime
from onnx import helper

import onnx_opt
from onnx_opt.rewriter.inference import shape_rule_infos
from onnx_opt.rewriter.ir import dims, dtypes
from onnx_opt.rewriter.ir.info import Info
from onnx_opt.rewriter.ops import definition, special

# NumPy under another name, so that definitions take the branch that the GPU takes.
DEVICE = SimpleNamespace(
    **vars(np),
    erf=lambda x: special.erf(np, x),
    integer_matmul=lambda a, b: a.astype(np.int32) @ b.astype(np.int32),
)


def sample(*shape, dtype="float32", seed=0):
    rng = np.random.default_rng([seed, *shape])
    if np.dtype(dtype) == bool:
        return np.asarray(rng.random(shape) < 0.7)
    if dtypes.is_float(np.dtype(dtype)):
        return np.asarray(rng.standard_normal(shape)).astype(dtype)
    limits = dtypes.limits(np.dtype(dtype))
    return np.asarray(rng.integers(max(limits.min, -300), min(limits.max, 300) + 1, shape)).astype(dtype)


def model_of(op, inputs, *, version=22, outputs=1, **attributes):
    """`op` may start with "com.microsoft.". An input of None is omitted, and so is an attribute."""
    domain, _, name = op.rpartition(".")
    names = ["" if x is None else f"x{index}" for index, x in enumerate(inputs)]
    results = [f"y{index}" for index in range(outputs)]
    declared = [
        helper.make_tensor_value_info(name, dtypes.to_onnx(x.dtype), x.shape)
        for name, x in zip(names, inputs, strict=True)
        if name
    ]
    node = helper.make_node(name, names, results, domain=domain, **attributes)
    graph = helper.make_graph([node], "g", declared, [helper.make_empty_tensor_value_info(y) for y in results])
    opsets = [helper.make_opsetid("", version), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=11)


def compute(op, *inputs, xp=np, **options):
    """Our results alone."""
    return _compute(_node(model_of(op, inputs, **options)), inputs, xp)


def agree(op, *inputs, tolerance=2e-5, want=None, **options):
    """Assert that both branches of the definition and its shape rule give ONNX Runtime's results, or `want`.

    The tolerance is relative to the largest float, and a number of steps for integers.
    """
    model = model_of(op, inputs, **options)
    node, want = _node(model), want or _onnx_runtime(model, inputs)
    for xp in (np,) if definition(node).numpy_only else (np, DEVICE):
        for got, expected in zip(_compute(node, inputs, xp), want, strict=True):
            assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
            if dtypes.is_float(got.dtype):
                got, expected = got.astype(float), expected.astype(float)
                largest = np.abs(expected[np.isfinite(expected)]).max(initial=1)
                np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * largest)
            elif tolerance >= 1:
                np.testing.assert_allclose(got.astype(int), expected.astype(int), rtol=0, atol=tolerance)
            else:
                np.testing.assert_array_equal(got, expected)
    _check_shape_rule(node, inputs, want)


def _node(model):
    return onnx_opt.load(model).graph.nodes[0]


def _compute(node, inputs, xp):
    operator = definition(node)
    assert not operator.unknown_attributes(node)
    for x in inputs:
        if x is not None:
            x.flags.writeable = False
    with np.errstate(all="ignore"):
        return operator.run(xp, inputs, operator.arguments(node, operator.compute))[: len(node.outputs)]


def _onnx_runtime(model, inputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return session.run(None, {f"x{index}": x for index, x in enumerate(inputs) if x is not None})


def _check_shape_rule(node, inputs, want):
    """With plain sizes, and then with symbols for those of the first input."""
    infos = [None if x is None else Info.of(x) for x in inputs]
    symbols = tuple(dims.named(f"d{axis}") for axis in range(inputs[0].ndim))
    sizes = {symbol.atom: size for symbol, size in zip(symbols, inputs[0].shape, strict=True)}
    for first in (infos[0], Info(inputs[0].dtype, symbols)):
        found = shape_rule_infos(node, definition(node), [first, *infos[1:]])[: len(want)]
        evaluated = [(info.dtype, tuple(dims.evaluate(dim, sizes) for dim in info.shape)) for info in found]
        assert evaluated == [(y.dtype, y.shape) for y in want]
