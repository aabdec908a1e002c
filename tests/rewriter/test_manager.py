import onnx
import pytest

from onnx_opt import OnnxOptError, load
from onnx_opt.rewriter import Op, Options, PassManager, Repeat, RuleSet, rule


def model(body, opset=18):
    text = f'<ir_version: 10, opset_import: ["": {opset}]> g (float[2] x) => (float[2] y) {{ {body} }}'
    return load(onnx.parser.parse_model(text))


def run(passes, body, opset=18, **settings):
    result, reasons = model(body, opset), []
    manager = PassManager(passes, on_decline=lambda _pass, _node, reason: reasons.append(reason), **settings)
    statistics = {row.name: row for row in manager.run(result)}
    return [node.op for node in result.graph.nodes], statistics, reasons


def swap(old, new, **options):
    made = rule(Op(old, "x"), **options)(lambda rw, x: rw.op(new, x))
    made.name = f"{old}-{new}"
    return made


@rule(Op("Neg", Op("Neg", "x")))
def cancel_negations(rw, x):
    """Two negations cancel.

    More detail.
    """
    return x


def test_a_rule_is_named_and_described_by_its_function():
    assert (cancel_negations.name, cancel_negations.description) == ("cancel-negations", "Two negations cancel.")


def test_passes_run_once_unless_repeated():
    passes = [swap("Cos", "Exp"), swap("Sin", "Cos")]
    assert run(passes, "y = Sin(x)")[0] == ["Cos"]
    assert run([Repeat(passes)], "y = Sin(x)")[0] == ["Exp"]


def test_passes_that_undo_each_other_stop_with_a_warning():
    with pytest.warns(UserWarning, match="after 3 rounds"):
        statistics = run([Repeat([swap("Sin", "Cos"), swap("Cos", "Sin")], rounds=3)], "y = Sin(x)")[1]
    assert statistics["Sin-Cos"].runs == 3


def test_a_repeated_pass_is_not_run_again_on_an_unchanged_model():
    idle = swap("Tan", "Cos")
    assert run([Repeat([idle]), Repeat([idle])], "y = Sin(x)")[1]["Tan-Cos"].runs == 1
    assert run([Repeat([idle]), swap("Sin", "Tan"), Repeat([idle])], "y = Sin(x)")[0] == ["Cos"]


def test_hooks_and_statistics():
    events = []
    statistics = run(
        [swap("Tan", "Cos"), cancel_negations],
        "a = Neg(x)  b = Neg(a)  y = Sin(b)",
        before=lambda each, _: events.append(f"before {each.name}"),
        after=lambda each, _: events.append(f"after {each.name}"),
    )[1]
    assert events == ["before Tan-Cos", "before cancel-negations", "after cancel-negations"]
    assert [row.nodes_removed for row in statistics.values()] == [0, 2]


def test_a_rule_set_tries_its_rules_in_order_and_a_decline_leaves_nothing_behind():
    @rule(Op("Sin", "x"))
    def hesitant(rw, x):
        rw.op("Abs", x)
        return rw.decline("not today")

    ops, _, reasons = run([RuleSet("all", "", [hesitant, swap("Sin", "Cos"), swap("Sin", "Exp")])], "y = Sin(x)")
    assert (ops, reasons) == (["Cos"], ["not today"])


@pytest.mark.parametrize(("options", "ops"), [(Options(), ["Sin"]), (Options(for_runtime=True), ["Cos"])])
def test_only_a_sessions_copy_may_use_a_newer_opset(options, ops):
    assert run([swap("Sin", "Cos", since=20)], "y = Sin(x)", options=options)[0] == ops


def test_rules_leave_the_oldest_opsets_alone():
    assert run([swap("Neg", "Abs")], "y = Neg(x)", opset=6)[0] == ["Neg"]


def test_a_kept_node_blocks_a_match_that_only_passes_through_it():
    body, options = "[mine] a = Neg(x)  y = Neg(a)", Options(keep=frozenset(["mine"]))
    assert run([cancel_negations], body, options=options)[::2] == (["Neg", "Neg"], ["a matched node is to be kept"])


def test_a_node_stays_while_an_output_that_the_rule_omits_is_in_use():
    drop = rule(Op("Dropout", "x"))(lambda rw, x: x)
    ops, _, reasons = run([drop], "a, mask = Dropout(x)  y = Where(mask, a, x)")
    assert (ops, reasons) == (["Dropout", "Where"], ["another output of the node is in use"])


def test_a_pass_that_raises_is_named():
    @rule(Op("Sin", "x"))
    def faulty(rw, x):
        return x.missing

    with pytest.raises(OnnxOptError, match="faulty"):
        run([faulty], "y = Sin(x)")
