"""Small models from arrays, and ONNX Runtime as their judge."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper

from onnx_opt import Model, load
from onnx_opt.passes import get
from onnx_opt.rewriter import PassManager
from onnx_opt.verification.exactness import with_exact_integers

onnxruntime.set_default_logger_severity(4)


def one_node(op, inputs, like, *, fed=("x",), shapes=None, opset=19, **attributes):
    """A model and its feed. `inputs` maps names to arrays or None; those not in `fed` become weights.

    The output has the type and rank of `like`. `shapes` overrides the declared shapes of fed inputs.
    """
    given = {name: np.asarray(array) for name, array in inputs.items() if array is not None}
    feed = {name: array for name, array in given.items() if name in fed}
    graph = helper.make_graph(
        [helper.make_node(op, [name if name in given else "" for name in inputs], ["y"], **attributes)],
        op,
        [_declare(name, array, (shapes or {}).get(name, array.shape)) for name, array in feed.items()],
        [_declare("y", like, [None] * like.ndim)],
        [onnx.numpy_helper.from_array(array, name) for name, array in given.items() if name not in feed],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10), feed


def apply_pass(name, model):
    """The valid model that one pass makes, and the reasons for which it declined."""
    result, reasons = load(model), []
    PassManager([get(name)], on_decline=lambda _pass, _node, reason: reasons.append(reason)).run(result)
    proto = result.to_proto()
    onnx.checker.check_model(proto, full_check=True)
    return proto, reasons


def operators(proto):
    return [node.op_type for node in proto.graph.node]


def onnxruntime_session(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    model = model.to_proto() if isinstance(model, Model) else model
    if isinstance(model, onnx.ModelProto) and multiplies_integers(model.graph):
        model = with_exact_integers(load(model)).to_proto()
    return onnxruntime.InferenceSession(
        model.SerializeToString() if isinstance(model, onnx.ModelProto) else model, options
    )


def multiplies_integers(graph):
    subgraphs = (attribute.g for node in graph.node for attribute in node.attribute if attribute.HasField("g"))
    return any(node.op_type.endswith("Integer") for node in graph.node) or any(map(multiplies_integers, subgraphs))


def run_onnxruntime(model, feed):
    return onnxruntime_session(model).run(None, feed)


def assert_same(actual, expected, tolerance=1e-5):
    """Lists of outputs: floats within `tolerance` of the value and of the largest value, all else exactly."""
    for got, want in zip(actual, expected, strict=True):
        if want.dtype.kind == "f":
            scale = float(np.abs(want[np.isfinite(want)]).max(initial=0))
            np.testing.assert_allclose(got, want, tolerance, tolerance * scale, strict=True)
        else:
            np.testing.assert_array_equal(got, want, strict=True)


def _declare(name, array, shape):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape)
