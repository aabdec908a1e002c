"""Small models that tests of files and commands share."""

import cProfile

import numpy as np
import onnx
import onnx.parser

PLAIN = """g (float[N,2] x) => (float[N,2] y) <float[2] w = {1,2}>
    { [add] sum = Add(x, w)  [copy] same = Identity(sum)  [relu] y = Relu(same) }"""


def parse(text=PLAIN, *, opset=21, ir_version=10):
    return onnx.parser.parse_model(f'<ir_version: {ir_version}, opset_import: ["": {opset}, "c": 1]>\n{text}')


def weighted(fill=1.0, side=32):
    """y = x @ w, with a weight large enough to be stored outside the model."""
    model = parse(f"g (float[N,{side}] x) => (float[N,{side}] y) {{ t = MatMul(x, w)  y = Identity(t) }}")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.full((side, side), fill, np.float32), "w"))
    return model


def save_external(model, path, location="weights.bin", **options):
    onnx.save(model, path, save_as_external_data=True, location=location, **options)
    return path


def stored_fill(path):
    """The value of `weighted`'s weight, as onnx itself reads it."""
    (value,) = np.unique(onnx.numpy_helper.to_array(onnx.load(path).graph.initializer[0]))
    return value


def operators(model):
    graph = model.graph if isinstance(model, onnx.ModelProto) else onnx.load(model).graph
    return [node.op_type for node in graph.node]


def calls_made_by(function, *arguments, **options):
    """How many functions a call enters: a measure of work that a busy machine does not change."""
    profile = cProfile.Profile()
    profile.runcall(function, *arguments, **options)
    return sum(entry.callcount for entry in profile.getstats())
