import numpy as np
import onnx
import onnx.parser
import pytest

from onnx_opt import OnnxOptError, load, optimize
from onnx_opt.passes.opset import ConvertOpset
from onnx_opt.passes.opset.conversion import NEWEST_OPSET
from onnx_opt.passes.opset.upgrades import UPGRADES
from onnx_opt.testing import check
from tests.judge import operators


def model(opset, body, weights="", result="float[?,?,?,?] y"):
    header = f'<ir_version: 7, opset_import: ["": {opset}]>'
    return f"{header} g (float[N,4,5,6] x) => ({result}) {f'<{weights}>' if weights else ''} {{ {body} }}"


SCALES = "float[4] s = {1,1,%s,%s}"
CONVERTIBLE = [
    (9, "y = Slice<starts=[1], ends=[3], axes=[2]>(x)", ""),
    (9, "y, i = TopK<k=2>(x)", ""),
    (9, "y = Clip<max=0.3>(x)", ""),
    (9, "y = Pad<pads=[0,0,1,0,0,0,0,2], value=1.5>(x)", ""),
    (9, "y, mask = Dropout<ratio=0.2>(x)", ""),
    (8, "y = BatchNormalization<spatial=1>(x, w, w, w, w)", "float[4] w = {1,2,3,4}"),
    (7, 'y = Upsample<scales=[1.0,1.0,1.5,2.5], mode="nearest">(x)', ""),
    (9, 'y = Upsample<mode="linear">(x, s)', SCALES % (2, 1.5)),
    (10, "y = Resize(x, s)", SCALES % (1.7, 2.5)),
    (10, "y = Resize(x, s)", SCALES % (0.6, 0.7)),
    (11, "y = Resize(x, e, e, n)", "float[0] e = {}, int64[4] n = {2,4,7,3}"),
    (9, "y = Scatter<axis=3>(x, i, u)", "int64[1,1,1,2] i = {3,0}, float[1,1,1,2] u = {5,6}"),
    (11, "y = Softmax(x)", ""),
    (11, "y = LogSoftmax<axis=-2>(x)", ""),
    (11, "y = Hardmax<axis=2>(x)", ""),
    (11, "y = Softmax<axis=3>(x)", ""),
    (11, "y, z = Split<axis=1>(x)", ""),
    (11, "y, z = Split<axis=1, split=[1,3]>(x)", ""),
    (11, "t = ReduceSum<axes=[1]>(x) u = Squeeze<axes=[1]>(t) y = Unsqueeze<axes=[3]>(u)", ""),
    (13, "t = ReduceMean<axes=[1,-1]>(x) y = ReduceMax(t)", ""),
    (13, "y = Softmax<axis=1>(x)", ""),
    (18, "y, z, w = Split<axis=2, num_outputs=3>(x)", ""),
    (18, "s = Shape<start=2>(x) t = CastLike(s, x) u = ReduceSum(t) y = Add(x, u)", ""),
    (18, "y = Reshape<allowzero=1>(x, s)", "int64[4] s = {-1,2,10,6}"),
    (22, "y = MaxPool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1>(x)", ""),
    (20, "y = Gelu(x)", ""),
    (17, "y = LayerNormalization(x, w)", "float[6] w = {1,2,3,4,5,6}"),
    (14, "y = HardSwish(x)", ""),
]


@pytest.mark.parametrize("target", [11, 13, 23])
@pytest.mark.parametrize(("opset", "body", "weights"), CONVERTIBLE)
def test_values_stay_the_same(opset, body, weights, target):
    feed = {"x": np.random.default_rng(0).normal(size=(2, 4, 5, 6)).astype(np.float32)}
    assert check(ConvertOpset(target), model(opset, body, weights), feeds=[feed]).opset == target


@pytest.mark.parametrize(
    ("opset", "target", "body", "weights"),
    [
        (13, 16, "y = RoiAlign<output_height=2>(x, r, i)", "float[1,4] r = {0,1,3,4}, int64[1] i = {0}"),
        (16, 20, 'y = GridSample<mode="bicubic">(x, g)', "float[2,1,1,2] g = {0.1,0.2,-0.5,0.7}"),
    ],
)
def test_modes_that_were_renamed_convert_both_ways(opset, target, body, weights):
    check(ConvertOpset(opset), check(ConvertOpset(target), model(opset, body, weights)))


def test_the_default_axis_of_dft_is_kept():
    check(
        ConvertOpset(20),
        model(17, "t = Slice(x, a, b, c) y = DFT(t)", "int64[1] a = {0}, int64[1] b = {2}, int64[1] c = {3}"),
    )


def test_group_weights_become_channel_weights():
    before = onnx.parser.parse_model(model(18, "y = GroupNormalization<num_groups=2>(x, w, w)", "float[2] w = {1,2}"))
    (node,) = optimize(before, opset=21).graph.nodes
    assert node.inputs[1].values.tolist() == [1, 1, 2, 2]


def test_hamming_windows_keep_their_coefficients():
    before = onnx.parser.parse_model(model(17, "y = HammingWindow(n)", "int64 n = {4}", "float[4] y"))
    (node,) = optimize(before, passes=[ConvertOpset(29)]).graph.nodes
    assert node.attrs["alpha"] == pytest.approx(25 / 46)


@pytest.mark.parametrize(
    ("opset", "target", "body", "weights", "reason"),
    [
        (10, 13, "y = Resize(x, s)", SCALES % (2, 0.5), "enlarges one axis"),
        (
            11,
            13,
            'y = Resize<coordinate_transformation_mode="tf_half_pixel_for_nn">(x, s, s)',
            SCALES % (2, 2),
            "tf_half",
        ),
        (9, 13, "t, y = Dropout(x)", "", "mask output"),
        (8, 13, "y = BatchNormalization<spatial=0>(x, x, x, x, x)", "", "spatial"),
        (9, 13, "y = OneHot(x, d, v)", "int64 d = {3}, float[2] v = {0,1}", "negative indices"),
        (18, 13, "y = Resize<antialias=1>(x, , s)", SCALES % (2, 2), "antialias"),
        (19, 18, 'y = Pad<mode="wrap">(x, p)', "int64[8] p = {0,0,0,1,0,0,0,1}", "wrap"),
        (18, 13, "y = Reshape<allowzero=1>(x, s)", "int64[4] s = {0,1,1,1}", "literal zero"),
        (18, 13, "y = Trilu(x)", "", "does not exist before opset 14"),
        (18, 13, "t = Cast<to=3>(x) u = Add(t, t) y = Cast<to=1>(u)", "", "cannot be int8"),
        (23, 24, "y = Attention(x, x, x, m)", "float[5,1] m = {1,2,3,4,5}", "shorter than the keys"),
        (22, 21, "y = MaxPool<kernel_shape=[1,1], strides=[2,2], ceil_mode=1>(x)", "", "start in the padding"),
        (18, 13, "s = SequenceConstruct(x) t = Identity(s) y = ConcatFromSequence<axis=0>(t)", "", "sequence"),
        (18, 10, "y = Relu(x)", "", "choose one from 11"),
        (18, 99, "y = Relu(x)", "", "choose one from 11"),
        (6, 13, "y = Relu(x)", "", "cannot convert from opset 6"),
    ],
)
def test_a_change_of_meaning_is_refused(opset, target, body, weights, reason):
    with pytest.raises(OnnxOptError, match=reason):
        optimize(onnx.parser.parse_model(model(opset, body, weights)), passes=[ConvertOpset(target)])


def test_conversion_stops_with_a_warning_where_onnxruntime_would_refuse_the_model():
    with pytest.warns(UserWarning, match="opset 21 instead of 23: .* RandomNormalLike"):
        assert check(ConvertOpset(23), model(15, "y = RandomNormalLike<seed=1.0>(x)")).opset == 21


def test_subgraphs_are_converted():
    check(
        ConvertOpset(23),
        """<ir_version: 6, opset_import: ["": 11]> g (float[2,3,4] x, bool c) => (float[?,?,?] y) {
            y = If(c) <then_branch = a () => (float[?,?,?] t) { t = Softmax(x) },
                       else_branch = b () => (float[?,?,?] e) { e = ReduceMean<axes=[1]>(x) }> }""",
        feeds=[{"x": np.arange(24, dtype=np.float32).reshape(2, 3, 4), "c": np.array(c)} for c in (True, False)],
    )


def test_functions_are_inlined_only_if_they_change():
    result = check(
        ConvertOpset(23),
        """<ir_version: 8, opset_import: ["": 13, "local": 1]>
        g (float[2,3] x) => (float[?,?] y) { t = local.Same(x) y = local.Outer(t) }
        <domain: "local", opset_import: ["": 13]> Same (a) => (b) { b = Relu(a) }
        <domain: "local", opset_import: ["local": 1]> Outer (a) => (b) { b = local.Mean<over=[1]>(a) }
        <domain: "local", opset_import: ["": 13]> Mean <over> (a) => (b) { b = ReduceMean<axes: ints = @over>(a) }""",
    ).to_proto()
    assert operators(result) == ["Same", "ReduceMean"]
    assert [function.name for function in result.functions] == ["Same"]


def test_weights_are_shared_and_the_ir_version_rises():
    before = load(onnx.parser.parse_model(model(11, "y = Add(x, w)", "float[6] w = {1,2,3,4,5,6}")))
    after = optimize(before, passes=[ConvertOpset(23)])
    assert after.ir_version == 11
    assert np.shares_memory(*(each.graph.nodes[0].inputs[1].values for each in (before, after)))


def test_every_attribute_that_onnx_removed_or_redefined_has_an_adapter():
    for new in onnx.defs.get_all_schemas_with_history():
        if not new.domain and 7 < new.since_version <= NEWEST_OPSET and onnx.defs.has(new.name, new.since_version - 1):
            old = onnx.defs.get_schema(new.name, new.since_version - 1)
            kept = all(
                name in new.attributes and new.attributes[name].default_value == attribute.default_value
                for name, attribute in old.attributes.items()
            )
            assert kept or (new.name, new.since_version) in UPGRADES
