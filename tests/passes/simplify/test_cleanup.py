"""Folding, merging, inlining, and what must survive them."""

import onnx
import pytest

from onnx_opt import optimize
from onnx_opt.passes import available
from onnx_opt.testing import check
from tests.passes.simplify.shorthand import becomes, build


def operators(model):
    return [node.op for node in model.graph.walk()]


@pytest.mark.parametrize(
    ("body", "ops"),
    [
        ("a = Add(x, 2f)  b = Add(2f, x)  y = Mul(a, b)", "Add Mul"),
        ("a = Sub(x, 2f)  b = Sub(2f, x)  y = Mul(a, b)", None),
        ("a = Elu<alpha=1.0>(x)  b = Elu<alpha=2.0>(x)  y = Mul(a, b)", None),
        ("a, b = Split<num_outputs=2>(x)  c, d, e = Split<num_outputs=3>(x)  y = Concat<axis=0>(a, c)", None),
    ],
)
def test_only_equal_nodes_merge(body, ops):
    becomes("merge-common-subexpressions", "float[6] x", body, ops)


@pytest.mark.parametrize("draw", ["RandomUniformLike(W[4])", "Dropout(W[4], 0.5f, true)", "Bernoulli(0.5f)"])
def test_random_nodes_are_neither_merged_nor_folded(draw):
    model, _ = build("", f"a = {draw}  b = {draw}  y = Sub(a, b)")
    assert operators(optimize(model)) == [draw.partition("(")[0]] * 2 + ["Sub"]


def test_quantize_and_dequantize_pairs_survive():
    body = """q = QuantizeLinear(x, 0.1f)  d = DequantizeLinear(q, 0.1f)  p = QuantizeLinear(W[4,4], 0.1f)
        v = DequantizeLinear(p, 0.1f)  w = Transpose(v)
        m = MatMul(d, w)  s = Mul(m, 2f)  y = Add(s, W[4])"""
    becomes(None, "float[N,4] x", body, None)


@pytest.mark.parametrize(("limit", "ops"), [(1 << 20, ["Add"]), (1000, ["Tile", "Add"])])
def test_folding_stops_at_the_limit(limit, ops):
    model, _ = build("float[1] x", "t = Tile(W[2], {1000})  y = Add(x, t)")
    assert operators(optimize(model, fold_limit=limit)) == ops


def test_nonzero_of_a_constant_folds():
    becomes(None, "int64[N,1,1] x", "t = NonZero({1,0,1})  y = Add(x, t)", "Add")


@pytest.mark.parametrize(
    ("body", "ops"),
    [
        ("s = SplitToSequence<axis=1>(x, #2)  y1 = SequenceAt(s, #0)  y2 = SequenceAt(s, #-1)", "Split"),
        ("s = SplitToSequence<axis=-1, keepdims=0>(x)  y = SequenceAt(s, #3)", "Split Squeeze"),
        ("s = SplitToSequence<axis=1>(x, {1,4})  n = SequenceLength(s)  y = Add(n, i)", "Add"),
        ("s = SplitToSequence(x)  y = SequenceAt(s, #0)", None),
        ("s = SequenceConstruct(x, x)  y = SequenceAt(s, i)", None),
        ("e = SequenceEmpty()  s = SequenceInsert(e, x)  t = SequenceInsert(s, x, #0)  y = SequenceAt(t, #0)", None),
        (
            "s = SequenceConstruct(x)  t = SequenceInsert(s, x)  y = ConcatFromSequence<axis=-1, new_axis=1>(t)",
            "Unsqueeze Concat",
        ),
    ],
)
def test_known_sequences_go(body, ops):
    becomes(None, "float[N,5] x, int64 i", body, ops, empty=False)


BRANCHES = """then_branch = a () => (float[N,2] p) { p = Sin(x) },
    else_branch = b () => (float[N,2] q) { q = Cos(x) }"""


@pytest.mark.parametrize(("axis", "ops"), [(1, "Sin"), (0, "Shape Gather Equal If")])
def test_a_branch_is_inlined_when_the_shape_decides_it(axis, ops):
    becomes(None, "float[N,2] x", f"s = Shape(x)  n = Gather(s, #{axis})  c = Equal(n, #2)  y = If<{BRANCHES}>(c)", ops)


def functions(*bodies, opset=18):
    header = f'<domain: "local", opset_import: ["": {opset}, "local": 1]>'
    return (
        '<ir_version: 10, opset_import: ["": 18, "local": 1]> g (float[2,2] x) => (float[2,2] y) { y = local.F0(x) }'
        + "".join(f"{header} F{index} (a) => (b) {{ {body} }}" for index, body in enumerate(bodies))
    )


def test_nested_functions_are_inlined_and_dropped():
    bodies = [f"t = local.F{depth + 1}(a)  b = Sin(t)" for depth in range(20)]
    assert not check(None, functions(*bodies, "b = Cos(a)"), ops=["Cos", *["Sin"] * 20]).functions


def test_a_function_that_means_something_else_in_the_models_opset_stays():
    assert operators(optimize(onnx.parser.parse_model(functions("b = Softmax(a)", opset=11)))) == ["F0"]


@pytest.mark.parametrize("name", ["s", "copy", "conv", "norm", "unused"])
def test_a_kept_node_survives_with_its_name(name):
    body = """s = Shape(x)  same = Reshape(x, s)  copy = Identity(same)  conv = Conv(copy, W[2,2,1])
        norm = BatchNormalization(conv, W[2], W[2], W[2], W[2])  unused = Sin(x)  y = Relu(norm)"""
    model, _ = build("float[N,2,3] x", body)
    (wanted,) = (node.op_type for node in model.graph.node if node.name == name)
    assert [node.op for node in optimize(model, keep=[name]).graph.nodes if node.name == name] == [wanted]


def test_the_manual_lists_every_pass(pytestconfig):
    manual = (pytestconfig.rootpath / "docs" / "passes.md").read_text()
    assert [name for name in available() if f"`{name}`" not in manual] == []
