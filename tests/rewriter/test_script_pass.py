"""Functions written for stock GraphSurgeon run as passes."""

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import pytest

from onnx_opt import OnnxOptError, Session, load, optimize
from tests.small_models import operators, parse

FEED = {"x": np.float32([[1, -5]])}


def edited(function, model=None, *, then=()):
    proto = optimize(model or parse(), passes=[function, *then]).to_proto()
    onnx.checker.check_model(proto, full_check=True)
    return proto


def result(proto, feed=FEED):
    return Session(proto).run(None, feed)[0].tolist()


def node_of(graph, op):
    return next(node for node in graph.nodes if node.op == op)


def declared_shape(value):
    return [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim]


def test_changing_an_operator_and_its_attributes():
    def leaky(graph):
        node = node_of(graph, "Relu")
        node.op, node.attrs["alpha"] = "LeakyRelu", np.float32(0.5)

    assert result(edited(leaky)) == [[2, -1.5]]


def test_removing_a_node():
    def bypass(graph):
        node = node_of(graph, "Identity")
        node.i().outputs = node.outputs
        node.outputs.clear()
        return graph.cleanup().toposort()

    assert operators(edited(bypass)) == ["Add", "Relu"]


def test_layers_and_registered_functions():
    @gs.Graph.register()
    def scaled_for_this_test(self, x, factor):
        return self.layer(op="Mul", inputs=[x, np.float32([factor])], outputs=["scaled"])[0]

    def append(graph):
        scaled = graph.scaled_for_this_test(graph.outputs[0], 3)
        turned = graph.layer(op="Transpose", inputs=[scaled], outputs=["t"], attrs={"perm": np.array([1, 0])})
        graph.outputs = graph.layer(op="Cast", inputs=turned, outputs=["z"], attrs={"to": np.int32})

    proto = edited(append, then=["default"])
    assert result(proto) == [[6], [0]]
    assert declared_shape(proto.graph.output[0]) == [2, "N"]


def test_stock_nodes_out_of_order():
    def prepend(graph):
        shifted = gs.Variable("shifted", np.float32)
        graph.nodes.append(
            gs.Node("Add", inputs=[graph.inputs[0], gs.Constant("k", np.float32([9]))], outputs=[shifted])
        )
        graph.nodes[0].inputs[0] = shifted
        graph.cleanup().toposort()

    assert result(edited(prepend)) == [[11, 6]]


def test_editing_weights_in_place_leaves_the_original():
    def double(graph):
        weight = graph.tensors()["w"]
        weight.values *= 2
        weight.values[1] = 10

    original = load(parse())
    assert result(edited(double, original)) == [[3, 5]]
    assert result(original) == [[2, 0]]


def test_isolating_a_subgraph():
    def isolate(graph):
        tensors = graph.tensors()
        graph.inputs = [tensors["sum"].to_variable(dtype=np.float32, shape=("batch", 2))]
        graph.outputs = [tensors["same"]]
        graph.cleanup()

    proto = edited(isolate)
    assert operators(proto) == ["Identity"]
    assert declared_shape(proto.graph.input[0]) == ["batch", 2]


def test_shapes_are_lists_that_can_be_edited():
    def fix_batch(graph):
        assert graph.tensors()["sum"].shape == ["N", 2]
        for tensor in graph.inputs + graph.outputs:
            tensor.shape[0] = 4
        graph.inputs[0].name = "pixels"

    graph = edited(fix_batch).graph
    assert (graph.input[0].name, declared_shape(graph.input[0]), declared_shape(graph.output[0])) == (
        "pixels",
        [4, 2],
        [4, 2],
    )


def test_an_input_becomes_a_constant():
    def freeze(graph):
        graph.inputs.pop().to_constant(FEED["x"])

    assert result(edited(freeze, then=["default"]), {}) == [[2, 0]]


FOLDABLE = """g (float[N,2] x) => (float[N,2] y)
    { k = Constant<value = float[2] {1,2}>()  minus = Neg(k)  y = Add(x, minus) }"""


def test_constant_nodes_are_there_to_be_found():
    def replace_constant(graph):
        node_of(graph, "Neg").i().attrs["value"].values = np.float32([3, 4])

    assert result(edited(replace_constant, parse(FOLDABLE))) == [[-2, -9]]


def test_its_own_constant_folding():
    def fold(graph):
        graph.outputs = graph.layer(op="Relu", inputs=graph.outputs, outputs=["z"])
        graph.fold_constants(error_ok=False).cleanup()

    assert operators(edited(fold, parse(FOLDABLE))) == ["Add", "Relu"]


@pytest.mark.parametrize("back", [gs.import_onnx, lambda proto: proto])
def test_exporting_and_importing(back):
    def through_onnx(graph):
        proto = onnx.shape_inference.infer_shapes(gs.export_onnx(graph))
        proto.graph.node[-1].op_type = "Abs"
        return back(proto)

    assert result(edited(through_onnx)) == [[2, 3]]


def test_a_plugin_keeps_its_domain_and_declared_shape():
    def plug(graph):
        node = node_of(graph, "Identity")
        node.op, node.domain = "Plugin", "trt.plugins"

    proto = edited(plug, then=["default"])
    assert "trt.plugins" in [entry.domain for entry in proto.opset_import]
    assert [(value.name, declared_shape(value)) for value in proto.graph.value_info] == [("same", ["N", 2])]


def test_subgraphs_and_a_weight_with_many_users():
    chain = " ".join(f"t{index + 1} = Add(t{index}, w)" for index in range(50))
    model = parse(f"""g (float[1,2] t0, bool c) => (float[1,2] y) <float[2] w = {{1,2}}> {{ {chain}
        y = If(c) <then_branch = a () => (float[1,2] o) {{ o = Sub(t2, w) }},
                   else_branch = b () => (float[1,2] o) {{ o = Mul(t50, w) }}> }}""")

    def shorten(graph):
        tensors = graph.tensors()
        graph.layer(op="Neg", inputs=[tensors["w"]], outputs=["unused"])
        node_of(graph, "If").attrs["else_branch"].nodes[0].inputs[0] = tensors["t1"]
        graph.cleanup().toposort()

    proto = edited(shorten, model)
    assert operators(proto) == ["Add", "Add", "If"]
    assert result(proto, {"t0": FEED["x"], "c": np.array(False)}) == [[2, -6]]


def test_old_models_do_not_list_their_weights_as_inputs():
    model = parse("g (float[2] w = {1,2}, float[N,2] x) => (float[N,2] y) { y = Add(x, w) }", opset=8, ir_version=3)
    seen = []
    assert result(edited(lambda graph: seen.extend(t.name for t in graph.inputs), model)) == [[2, -3]]
    assert seen == ["x"]


def test_a_failure_names_the_pass_and_its_line():
    def careless(graph):
        return graph.tensors()["absent"]

    with pytest.raises(OnnxOptError, match=r"'careless' failed at .*test_script_pass.py:\d+ \(KeyError"):
        edited(careless)
