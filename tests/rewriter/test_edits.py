import numpy as np
import onnx
import pytest

from onnx_opt import OnnxOptError, load
from onnx_opt.rewriter import Options, Rewriter
from onnx_opt.rewriter.io.spill import Spill
from onnx_opt.rewriter.ir import dims
from tests.judge import assert_same, run_onnxruntime


def parse(body, outputs="float[N] y"):
    text = f'<ir_version: 10, opset_import: ["": 18]> g (float[N] x, bool c) => ({outputs}) {{ {body} }}'
    return onnx.parser.parse_model(text)


def edited(proto, op, edit, **options):
    """The model after `edit(rw, node)` at each node of this operator."""
    rw = Rewriter(load(proto), Options(**options))
    for node in rw.nodes():
        if node.op == op:
            edit(rw, node)
    onnx.checker.check_model(rw.model.to_proto(), full_check=True)
    return rw.model


def operators(model):
    return [node.op for node in model.graph.walk()]


def bypass(rw, node):
    rw.replace(node.outputs[0], node.inputs[0])


def test_what_falls_unused_is_removed_and_the_name_is_inherited():
    def edit(rw, node):
        rw.op("Cos", node.inputs[0])
        rw.replace(node.outputs[0], rw.op("Abs", rw.model.graph.inputs[0]))

    model = edited(parse("a = Sin(x)  b = Neg(a)  y = Exp(b)"), "Neg", edit)
    assert [(node.op, node.outputs[0].name) for node in model.graph.nodes] == [("Abs", "b"), ("Exp", "y")]


def test_a_replacement_may_read_the_tensor_that_it_replaces():
    model = edited(
        parse("a = Sin(x)  y = Exp(a)"),
        "Sin",
        lambda rw, node: rw.replace(node.outputs[0], rw.op("Abs", *node.outputs)),
    )
    assert operators(model) == ["Sin", "Abs", "Exp"]


def test_a_replacement_of_another_type_is_refused():
    with pytest.raises(OnnxOptError, match="float32 tensor 'y' by a int64"):
        edited(parse("y = Sin(x)"), "Sin", lambda rw, node: rw.replace(node.outputs[0], [1]))


def test_floats_need_an_element_type():
    with pytest.raises(OnnxOptError, match="no element type"):
        edited(parse("y = Sin(x)"), "Sin", lambda rw, node: rw.constant([0.5]))


def test_a_rule_that_always_makes_its_own_match_ends():
    def edit(rw, node):
        rw.replace(node.outputs[0], rw.rebuild(node, *node.inputs))

    assert operators(edited(parse("a = Sin(x)  y = Exp(a)"), "Sin", edit)) == ["Sin", "Exp"]


def test_what_a_branch_shows_does_not_leak_out():
    body = """t = Sin(x)  y = If(c) <else_branch = b () => (float[N] q) { q = Cos(t) },
        then_branch = a () => (float[1] p) <int64[1] k = {1}> { one = Reshape(t, k)  p = Cos(one) }>"""
    assert edited(parse(body), "Reshape", bypass).graph.nodes[0].outputs[0].shape == (dims.named("N"),)


def test_a_kept_node_is_not_replaced():
    proto = parse("[mine] a = Identity(x)  b = Identity(a)  y = Exp(b)")
    assert operators(edited(proto, "Identity", bypass, keep=frozenset(["mine"]))) == ["Identity", "Exp"]


@pytest.mark.parametrize(("last", "saved"), [("y = Exp(d)", 2), ("y = Add(d, a)", 1), ("y = Add(d, b)", 0)])
def test_only_nodes_that_nothing_else_needs_count_as_saved(last, saved):
    found = []

    def edit(rw, node):
        found.append(rw.nodes_saved(rw.op("Abs", rw.model.graph.inputs[0])))

    edited(parse(f"a = Sin(x)  b = Cos(a)  d = Neg(b)  {last}"), "Neg", edit)
    assert found == [saved]


@pytest.mark.parametrize("seed", range(40))
def test_removing_identities_keeps_outputs_and_captures(seed):
    rng, names, lines = np.random.default_rng(seed), ["x"], []
    for index in range(10):
        a, b = rng.choice(names, 2)
        then, other = (
            f"g () => (float[N] {v}{index}) {{ {v}{index} = Identity({t}) }}" for v, t in (("p", a), ("q", b))
        )
        forms = [
            f"Identity({a})",
            f"Identity({a})",
            f"Sub({a}, {b})",
            f"If(c) <then_branch={then}, else_branch={other}>",
        ]
        names.append(f"t{index}")
        lines.append(f"t{index} = {rng.choice(forms)}")
    returned = rng.choice(names[1:], 4, replace=False).tolist()
    proto = parse(" ".join(lines), ", ".join(f"float[N] {name}" for name in returned))
    model = edited(proto, "Identity", bypass)
    assert [tensor.name for tensor in model.graph.outputs] == returned
    assert all(node.outputs[0].is_output for node in model.graph.walk() if node.op == "Identity")
    for condition in (True, False):
        feed = {"x": np.float32([1, 2]), "c": np.array(condition)}
        assert_same(run_onnxruntime(model, feed), run_onnxruntime(proto, feed))


def test_computed_weights_past_the_budget_move_to_a_file():
    spill, rng = Spill(budget=3 << 20), np.random.default_rng(0)
    arrays = [rng.random((513, 513)).T for _ in range(3)]
    held = [spill.hold(array) for array in arrays]
    del spill
    assert [np.shares_memory(*pair) for pair in zip(arrays, held, strict=True)] == [True, False, False]
    np.testing.assert_array_equal(held, arrays)
