import onnx
import pytest

from onnx_opt.cli.arguments import names
from tests.small_models import parse


def named(name):
    model = parse("g (float[N,4] x) => (float[N,4] y) { t = Relu(x)  y = Neg(t) }")
    model.graph.input[0].name = model.graph.node[0].input[0] = name
    model.graph.node[0].output[0] = model.graph.node[1].input[0] = name + name
    onnx.save(model, "named.onnx")


def quoted(name):
    return '"' + name.replace('"', '""') + '"'


PLAIN = ["onnx::Gemm_0", "serving_default_input:0", "split[0,1]", "f(a, b)", "a b", "é=1", "back\\slash"]


@pytest.mark.parametrize(
    ("name", "spell"),
    [*((name, str) for name in PLAIN), *((name, quoted) for name in [*PLAIN, "a,b", ' "x" ', "a:1,b", "[,"])],
)
def test_any_tensor_can_be_named(cli, name, spell):
    named(name)
    cli("optimize named.onnx -o out.onnx --input-shape", f"{spell(name)}:1,4", "--cut-outputs", spell(name + name))
    graph = onnx.load("out.onnx").graph
    assert graph.output[0].name == name + name
    assert graph.input[0].type.tensor_type.shape.dim[0].dim_value == 1


def test_lists_mix_plain_and_quoted_names():
    assert names(['a, "b,c" ,d[0,1],', "e"]) == ["a", "b,c", "d[0,1]", "e"]


@pytest.mark.parametrize("shapes", ["a:1,3 b:1,3", "a:1x3,b:1x3", "a:[1,3],b:[2]"])
def test_several_shapes_in_one_argument_are_refused(cli, shapes):
    assert "is not one NAME" in cli("optimize model.onnx -o out.onnx --input-shape", shapes, code=2).err


def test_a_higher_opset_tells_what_may_leave_the_gpu(cli):
    onnx.save(parse("g (float[1,1,4] x) => (float[1,1,3] y) { y = MaxPool<kernel_shape = [2]>(x) }"), "pool.onnx")
    assert "CUDA provider run MaxPool on the CPU" in cli("optimize pool.onnx -o out.onnx --opset 23").err
    assert not cli("optimize model.onnx -o out.onnx --opset 23").err


def test_what_was_not_covered_is_printed(cli):
    onnx.save(parse("g (float[9] x) => (int64[1,K] y) { z = Sub(x, x)  y = NonZero(z) }"), "empty.onnx")
    assert "Not covered: output 'y' was always empty." in cli("verify empty.onnx empty.onnx").out
    assert cli("verify empty.onnx empty.onnx --json").json["uncovered"] == ["output 'y' was always empty"]


@pytest.mark.parametrize(
    "node",
    [
        "Conv<pads = [30000, 30000, 30000, 30000], strides = [30000, 30000]>(c, c)",
        "ConvTranspose<strides = [90000, 90000], pads = [0, 0, 89999, 89999]>(c, c)",
        "MaxPool<kernel_shape = [90000, 90000], pads = [45000, 45000, 45000, 45000]>(c)",
    ],
)
def test_a_small_constant_that_takes_huge_work_is_not_computed(cli, node):
    text = f"g (float[1] x) => (float[?,?,?,?] y) <float[1,1,2,2] c = {{1,2,3,4}}> {{ k = {node} y = Add(x, k) }}"
    onnx.save(parse(text), "huge.onnx")
    op = node.partition("<")[0]
    assert op in cli("inspect huge.onnx").out
    assert op in cli("optimize huge.onnx -o out.onnx --json").json["after"]["operators"]
