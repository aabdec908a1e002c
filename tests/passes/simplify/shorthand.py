"""ONNX text with constants written in place, and a check at ordinary, unit and empty sizes.

`{1,2}` is an int64 vector, `#3` an int64 scalar, `0.5f` a float, `true` a boolean, and `W[2,3]` seeded floats
between 0.5 and 1.5 (`H[2,3]` in float16, `U[2,3]` in uint8). The outputs are the tensors whose names start with y.
"""

import re

import numpy as np
import onnx

from onnx_opt import load
from onnx_opt.testing import check
from tests.judge import run_onnxruntime

_LITERAL = re.compile(r"(?<=[(,]) ?(\{[-\d,END]*\}|#-?\d+|-?(?:[\d.e-]+|inf)f|true|false|[WHU]\[[\d,]*\])(?=[,)])")


def _array(text, rng):
    if text[0] in "WHU":
        values = rng.uniform(0.5, 1.5, [int(size) for size in re.findall(r"\d+", text)])
        return np.asarray(values * (100 if text[0] == "U" else 1)).astype({"W": "f", "H": "e", "U": "B"}[text[0]])
    if text[0] == "{":
        return np.array([int(item) for item in re.findall(r"-?\d+", text.replace("END", str(2**63 - 1)))], np.int64)
    if text in ("true", "false"):
        return np.array(text == "true")
    return np.array(int(text[1:])) if text[0] == "#" else np.array(float(text[:-1]), np.float32)


def build(inputs, body, opset=18, *, empty=True):
    """A model and its feeds. Each node is named after its first output."""
    rng, constants = np.random.default_rng(0), []

    def lifted(match):
        constants.append(onnx.numpy_helper.from_array(_array(match[1], rng), f"k{len(constants)}"))
        return constants[-1].name

    text = _LITERAL.sub(lifted, body)
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> g ({inputs}) => () {{ {text} }}')
    model.graph.initializer.extend(constants)
    for node in model.graph.node:
        node.name = node.output[0]
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in node.output if name.startswith("y"))
    runs = [[2, 3, 4, 5], [5, 4, 3, 2], [1, 1, 1, 1], *([[0, 3, 2, 2], [2, 0, 3, 3]] if empty else [])]
    feeds = [_feed(model, sizes, rng) for sizes in runs]
    for output, value in zip(model.graph.output, run_onnxruntime(model, feeds[0]), strict=True):
        code = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
        output.type.CopyFrom(onnx.helper.make_tensor_type_proto(code, [None] * value.ndim))
    return model, feeds


def _feed(model, sizes, rng):
    named, feed = {}, {}
    for x in load(model).graph.inputs:
        shape = [size if isinstance(size, int) else named.setdefault(size, sizes[len(named) % 4]) for size in x.shape]
        values = rng.uniform(-2, 2, shape) if x.dtype.kind == "f" else rng.integers(0, 2, shape)
        feed[x.name] = np.asarray(values).astype(x.dtype)
    return feed


def becomes(passes, inputs, body, ops, opset=18, *, empty=True, tolerance=1e-5):
    """Check the result's operators, given as words, and its values. With `ops` None, nothing may change."""
    model, feeds = build(inputs, body, opset, empty=empty)
    expected = [node.op_type for node in model.graph.node] if ops is None else ops.split()
    return check(passes, model, ops=expected, feeds=feeds, tolerance=tolerance)
