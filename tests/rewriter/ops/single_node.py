"""Runs one node every way that its definition is used, and compares with ONNX Runtime."""

import numpy as np
import onnx

import onnx_opt
from onnx_opt.rewriter.inference import shape_rule_infos
from onnx_opt.rewriter.ir import dims, dtypes
from onnx_opt.rewriter.ir.info import Info
from onnx_opt.rewriter.ops import definition
from onnx_opt.rewriter.ops.math import special
from tests.judge import run_onnxruntime
from tests.rewriter.ops.differential import NotNumpy, one_node


class Device(NotNumpy):
    """With the functions that the GPU's namespace adds."""

    def erf(self, x):
        return special.erf(np, x)

    def integer_matmul(self, a, b):
        return a.astype(np.int32) @ b.astype(np.int32)


def sample(*shape, dtype="float32", seed=0):
    rng = np.random.default_rng([seed, *shape])
    if np.dtype(dtype) == bool:
        return np.asarray(rng.random(shape) < 0.7)
    if dtypes.is_float(np.dtype(dtype)):
        return np.asarray(rng.standard_normal(shape)).astype(dtype)
    limits = dtypes.limits(np.dtype(dtype))
    return np.asarray(rng.integers(max(limits.min, -300), min(limits.max, 300) + 1, shape)).astype(dtype)


def compute(op, *inputs, **options):
    """Our results alone."""
    return _compute(_build(op, inputs, **options)[0], inputs, np)


def agree(op, *inputs, tolerance=2e-5, want=None, **options):
    """Assert that both branches of the definition and its shape rule give ONNX Runtime's results, or `want`.

    The tolerance is relative to the largest float, and a number of steps for integers.
    """
    node, model, feed = _build(op, inputs, **options)
    want = want or run_onnxruntime(model, feed)
    for xp in (np,) if definition(node).numpy_only else (np, Device()):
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


def _build(op, inputs, *, version=22, **options):
    """`op` may start with "com.microsoft.", and `version` is the standard opset. None omits an input or attribute."""
    domain, _, name = op.rpartition(".")
    own_opset = options.pop("opset", None)  # an attribute of QLinearSoftmax
    model, feed = one_node(name, inputs, domain=domain, opset=1 if domain else version, **options)
    if own_opset:
        model.graph.node[0].attribute.append(onnx.helper.make_attribute("opset", own_opset))
    return onnx_opt.load(model).graph.nodes[0], model, feed


def _compute(node, inputs, xp):
    operator = definition(node)
    assert not operator.unknown_attributes(node)
    for x in inputs:
        if x is not None:
            x.flags.writeable = False
    with np.errstate(all="ignore"):
        return operator.run(xp, inputs, operator.arguments(node, operator.compute))[: len(node.outputs)]


def _check_shape_rule(node, inputs, want):
    """With plain sizes, and then with symbols for those of the first input."""
    infos = [None if x is None else Info.of(x) for x in inputs]
    symbols = tuple(dims.named(f"d{axis}") for axis in range(inputs[0].ndim))
    sizes = {symbol.atom: size for symbol, size in zip(symbols, inputs[0].shape, strict=True)}
    for first in (infos[0], Info(inputs[0].dtype, symbols)):
        found = shape_rule_infos(node, definition(node), [first, *infos[1:]])[: len(want)]
        evaluated = [(info.dtype, tuple(dims.evaluate(dim, sizes) for dim in info.shape)) for info in found]
        assert evaluated == [(y.dtype, y.shape) for y in want]
