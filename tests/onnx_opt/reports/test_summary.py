import pytest

from onnx_opt import load
from onnx_opt.reports.summary import summarize
from tests.small_models import parse


def summary_of(text):
    return summarize(load(parse(text, opset=23)))


@pytest.mark.parametrize(
    ("inputs", "call", "flops"),
    [
        ("float[N,3,4] a, float[4,5] b", "MatMul(a, b)", "120*N"),
        ("float[4,3] a, float[4,5] b", "Gemm<transA=1>(a, b)", 2 * 3 * 4 * 5),
        ("float[1,4,8,8] a, float[6,2,3,3] b", "Conv<group=2>(a, b)", 2 * (6 * 6 * 6) * (2 * 3 * 3)),
        ("float[1,4,8,8] a, float[4,2,3,3] b", "ConvTranspose(a, b)", 2 * (4 * 8 * 8) * (2 * 3 * 3)),
        ("float[1,2,5,8] a, float[1,2,7,8] b", "Attention(a, b, b)", 2 * 2 * (2 * 5 * 7 * 8)),
        ("float[9,2,3] a, float[1,4,3] w, float[1,4,4] r", "RNN<hidden_size=4>(a, w, r)", 2 * 9 * 2 * (12 + 16)),
        ("float[7,2,3] a, float[7,3,5] b", 'Einsum<equation="...ij,...jk->...ik">(a, b)', 2 * 7 * 2 * 3 * 5),
        ("float[7] a", "Relu(a)", 0),
    ],
)
def test_flops(inputs, call, flops):
    assert summary_of(f"g ({inputs}) => (float[] y) {{ y = {call} }}").flops == flops


def test_shapes_are_formulas_and_weights_count_once():
    summary = summary_of("""g (float[N,2] x) => (float[?,?] y) <float[2] w = {1,2}, int4[3] q = {1,2}> {
        k = Constant<value = float[1] {3}>()  a = Add(x, w)  b = Sum(a, w, k)  y = Concat<axis=0>(a, b) }""")
    assert str(summary.outputs[0]) == "float32[2*N, 2]"
    assert (summary.nodes, summary.parameters, summary.weight_bytes) == (3, 3, 12)


def test_what_would_not_run_and_what_is_not_counted():
    summary = summary_of("""g (float[2,2] x, string[2] s) => (float[2,2] y, string[2] z)
        { a = c.Known(x)  b = c.Plugin(a)  y = MatMul(b, x)  z = StringConcat(s, s) }
        <domain: "c", opset_import: ["": 23]> Known(i) => (o) { o = Neg(i) }""")
    assert summary.unsupported == {"cpu": ["c.Plugin (opset 1)"], "cuda": ["c.Plugin (opset 1)"]}
    assert (summary.on_host, summary.uncounted_nodes) == (["StringConcat"], 1)
