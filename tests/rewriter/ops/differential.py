"""Compares operators with ONNX Runtime: their values, their shape rules, and their code for other array libraries."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime

import onnx_opt
from onnx_opt.rewriter.inference import infer_graph, shape_rule_infos
from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.info import Info
from onnx_opt.rewriter.ops import definition


class NotNumpy:
    """NumPy under another identity, so that `compute` takes the branches that it takes on a GPU."""

    def __getattr__(self, name):
        return getattr(np, name)


def floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def parse(text, opset=18):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "my": 1]>\n{text}')


def one_node(op, inputs, *, opset=18, outputs=1, domain="", **attributes):
    """A model of one node, and its feed. None omits an input."""
    names = ["" if x is None else f"x{index}" for index, x in enumerate(inputs)]
    feed = {name: np.asarray(x) for name, x in zip(names, inputs, strict=True) if name}
    node = onnx.helper.make_node(op, names, [f"y{index}" for index in range(outputs)], domain=domain, **attributes)
    declared = [onnx.helper.make_tensor_value_info(name, dtypes.to_onnx(x.dtype), x.shape) for name, x in feed.items()]
    graph = onnx.helper.make_graph([node], "g", declared, [onnx.ValueInfoProto(name=name) for name in node.output])
    opsets = [onnx.helper.make_opsetid(*entry) for entry in ({"": 18} | {domain: opset}).items()]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10), feed


def run(op, *inputs, **options):
    model, feed = one_node(op, inputs, **options)
    return onnx_opt.Session(model).run(None, feed)


def run_as_on_device(op, *inputs, **options):
    (node,) = onnx_opt.load(one_node(op, inputs, **options)[0]).graph.nodes
    operator = definition(node)
    arrays = [None if x is None else np.asarray(x) for x in inputs]
    with np.errstate(all="ignore"):
        results = operator.run(
            np if operator.numpy_only else NotNumpy(), arrays, operator.arguments(node, operator.compute)
        )
    return list(results[: len(node.outputs)])


def agree(op, *inputs, tolerance=1e-5, **options):
    model, feed = one_node(op, inputs, **options)
    expected = agree_on_model(model, feed, tolerance)
    assert_same(run_as_on_device(op, *inputs, **options), expected, tolerance)
    (node,) = onnx_opt.load(model).graph.nodes
    infos = shape_rule_infos(node, definition(node), [Info.of(feed[t.name]) if t.name else None for t in node.inputs])
    for info, want in zip(infos, expected, strict=False):
        _assert_describes(info, want)


def agree_on_model(model, feed, tolerance=1e-5):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    expected = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed)
    assert_same(onnx_opt.Session(model).run(None, feed), expected, tolerance)
    graph = onnx_opt.load(model).graph
    infer_graph(graph)
    for tensor, want in zip(graph.outputs, expected, strict=True):
        _assert_describes(tensor.info, want)
    return expected


def assert_same(got, want, tolerance=1e-5):
    if isinstance(want, list):
        assert len(got) == len(want)
        for ours, theirs in zip(got, want, strict=True):
            assert_same(ours, theirs, tolerance)
    elif not isinstance(want, np.ndarray):
        assert got == want
    elif dtypes.is_float(want.dtype):
        np.testing.assert_allclose(got, want, tolerance, tolerance, strict=True)
    else:
        np.testing.assert_array_equal(got, want, strict=True)


def _assert_describes(info, value):
    assert info.dtype is None or info.dtype == value.dtype
    if info.shape is not None:
        assert all(dim == size for dim, size in zip(info.shape, value.shape, strict=True) if isinstance(dim, int))
