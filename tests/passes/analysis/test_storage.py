import numpy as np
import pytest

from models import BUILDERS
from onnx_opt import load
from onnx_opt.passes.analysis.costs import Cost
from onnx_opt.passes.analysis.observation import observe, observe_generated
from onnx_opt.passes.analysis.storage import float32_tensors
from onnx_opt.passes.prepare.preparation import prepare
from onnx_opt.rewriter import Constant
from tests.small_models import parse


def prepared(model):
    model = load(model)
    prepare(model, "cuda")
    return model.graph


def test_the_weights_alone_show_the_residual_stream(monkeypatch):
    monkeypatch.setattr("onnx_opt.passes.analysis.ranges._SESSION_BUDGET", Cost(0, 0))
    model, feeds = BUILDERS["t5"]()
    graph = prepared(model)
    wide = float32_tensors(graph, "fp16")
    overflowing = {x for x, (low, high) in observe(graph, feeds).items() if max(-low, high) > 65504}
    assert overflowing and overflowing <= wide
    products = [node for node in graph.nodes if node.op == "MatMul" and isinstance(node.inputs[1], Constant)]
    assert not any(x in wide for node in products for x in node.inputs)
    assert sum(node.outputs[0] in wide for node in products) == 1


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_angles_stay_and_activations_do_not(precision):
    graph = prepared(BUILDERS["llama"]().model)
    wide = float32_tensors(graph, precision)
    assert all(node.inputs[0] in wide for node in graph.nodes if node.op in ("Sin", "Cos"))
    assert not any(node.outputs[0] in wide for node in graph.nodes if node.op == "MatMul")


def test_other_precisions_need_no_analysis():
    assert not float32_tensors(prepared(BUILDERS["t5"]().model), "tf32")


def test_a_generated_sample_ends_in_a_loop_that_does_not(monkeypatch):
    monkeypatch.setattr("onnx_opt.passes.analysis.observation._MOST_RESULTS_IN_LOOPS", 100)
    graph = load(
        parse(
            """g (float[2] x) => (float[2] y) <bool yes = {1}> {
            y = Loop("", yes, x) <body = l (int64 i, bool go, float[2] s) => (bool on, float[2] r) {
                on = Identity(go) r = Add(s, s) }>
        }"""
        )
    ).graph
    carried = graph.nodes[0].attrs["body"].inputs[2]
    assert np.abs(observe_generated(graph, Cost(1e6, 1e6))[carried]).max() > 65504


@pytest.mark.parametrize(
    ("nodes", "is_wide"),
    [
        ("h = DequantizeLinear(w, s)", False),
        ("h = DequantizeLinear(w, large)", True),
        ("h = DequantizeLinear(codes, s)", True),
        ("h = Relu(given)", True),
    ],
)
def test_a_cast_asks_for_precision_unless_it_widens_a_float16_weight(nodes, is_wide):
    model = parse(
        f"""g (float[N,2] x, int8[2,2] codes, float16[2,2] given) => (float[N,2] y)
        <int8[2,2] w = {{1, -2, 3, 4}}, float16 s = {{15360}}, bfloat16 large = {{18560}}> {{
            {nodes} c = Cast<to=1>(h) y = MatMul(x, c)
        }}"""
    )
    assert ("c" in {tensor.name for tensor in float32_tensors(load(model).graph, "fp16")}) == is_wide
