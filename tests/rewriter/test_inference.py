import onnx
import pytest

from onnx_opt import load
from onnx_opt.rewriter.inference import forget, infer_graph, refine
from onnx_opt.rewriter.ir import dims
from onnx_opt.rewriter.ir.info import Info

B, N = dims.named("B"), dims.named("N")
CONSTANTS = """int64 one = {1}, int64[1] front = {0}, int64[1] two = {2}, int64[1] rest = {-1},
    int64[1] huge = {6364136223846793005}"""


def inferred(body, declared=""):
    header = '<ir_version: 10, opset_import: ["": 18, "my": 1]>'
    text = f"{header} g (float[B,N,6] x, int64[1] k) => (float[] y) <{CONSTANTS}{declared}> {{ s = Shape(x) {body} }}"
    graph = load(onnx.parser.parse_model(text)).graph
    infer_graph(graph)
    return graph


@pytest.mark.parametrize(
    ("body", "elements"),
    [
        ("n = Gather(s, one)  y = Unsqueeze(n, front)", [N]),
        ("t = Slice(s, front, two)  y = Concat<axis=0>(rest, t)", [-1, B, N]),
        ("t = Mul(s, two)  y = Div(t, two)", [B, N, 6]),
        ("y = ReduceProd(s)", [6 * B * N]),
        ("y = Cast<to=6>(s)", [B, N, 6]),
        ("t = Concat<axis=0>(s, rest)  c = Equal(t, rest)  y = Where(c, two, t)", [B, N, 6, 2]),
        ("t = Neg(s)  y = Mod(t, two)", [-B % 2, -N % 2, 0]),
        ("y = Max(s, two)", [dims.maximum(B, 2), dims.maximum(N, 2), 6]),
    ],
)
def test_sizes_flow_through_integer_tensors(body, elements):
    assert inferred(body).outputs[0].info.elements == elements


@pytest.mark.parametrize(
    "body",
    ["y = Mul(s, huge)", "t = Sub(s, two)  y = Div(t, two)", "y = Add(s, k)", "t = Neg(s)  y = Mod<fmod=1>(t, two)"],
)
def test_arithmetic_that_may_wrap_or_truncate_gives_an_unknown(body):
    assert inferred(body).outputs[0].info.elements[0].atom.kind == "unknown"


def test_an_undecided_comparison_has_no_value():
    assert inferred("y = Equal(s, two)").outputs[0].info.value is None


def test_tensors_made_from_one_unknown_size_share_it():
    graph = inferred("n = Abs(k)  a = ConstantOfShape(n)  y = ConstantOfShape(n)")
    assert graph.nodes[-2].outputs[0].shape == graph.outputs[0].shape


def test_declared_shapes_inside_the_graph_are_not_trusted():
    assert inferred("t = Relu(x)  y = Neg(t)", ", float[1,1,6] t").outputs[0].shape == (B, N, 6)


@pytest.mark.parametrize("body", ["y = my.Custom(x)", "y = Squeeze(x, two)", "y = Squeeze(x)"])
def test_nothing_is_guessed(body):
    assert inferred(body).outputs[0].shape is None


def test_a_better_fact_reaches_the_users_and_a_worse_one_is_ignored():
    graph = inferred("t = NonZero(x)  y = Neg(t)")
    t = graph.nodes[-1].inputs[0]
    refine(t, Info(None, (3, B)))
    refine(t, Info(None, (3, dims.unknown())))
    infer_graph(graph)
    assert graph.outputs[0].shape == (3, B)


def test_forgetting_lets_new_input_shapes_through():
    graph = inferred("y = Relu(x)")
    graph.inputs[0].learn(Info(graph.inputs[0].dtype, (N, 2)))
    forget(graph)
    infer_graph(graph)
    assert graph.outputs[0].shape == (N, 2)
