"""ONNX Runtime's own operators as standard ones, with ONNX Runtime running both."""

import numpy as np
import pytest
from onnx import helper

from models.genai import genai
from models.llama import SMALL
from onnx_opt import Session, optimize
from tests.judge import apply_pass, assert_same, one_node, operators, run_onnxruntime
from tests.runtime.cuda.plans import launch_names

LAYERS, ATTENTION = "lower-microsoft-layers", "lower-microsoft-attention"


def normal(*shape):
    return np.random.default_rng([*shape, 1]).standard_normal(shape, np.float32)


def microsoft(op, inputs, ranks, *, fed=("x",), opset=25, **attributes):
    """A model and its feed. `ranks` has the rank of each output, or None to omit it."""
    model, feed = one_node(op, inputs, normal(1), fed=fed, opset=opset, domain="com.microsoft", **attributes)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    model.graph.node[0].output[:] = [f"y{at}" if rank else "" for at, rank in enumerate(ranks)]
    del model.graph.output[:]
    model.graph.output.extend(
        helper.make_tensor_value_info(f"y{at}", 1, [None] * rank) for at, rank in enumerate(ranks) if rank
    )
    return model, feed


def assert_lowered(name, model, feed):
    lowered, reasons = apply_pass(name, model)
    assert not reasons
    assert not any(node.domain for node in lowered.graph.node)
    expected = run_onnxruntime(model, feed)
    assert_same(run_onnxruntime(lowered, feed), expected)
    assert_same(Session(lowered).run(None, feed), expected)
    return operators(lowered)


def assert_left(name, model, reason):
    lowered, reasons = apply_pass(name, model)
    assert operators(lowered) == operators(model)
    assert reason in reasons[0]


def product(bits=4, inner=64, zeros=None, **attributes):
    rng = np.random.default_rng(0)
    blocks = -(-inner // 16)
    inputs = {
        "x": normal(2, 3, inner),
        "w": rng.integers(0, 256, (5, blocks, 2 * bits), np.uint8),
        "s": normal(5, blocks),
    }
    if zeros:
        packed = rng.integers(0, 256, (5, -(-blocks * bits // 8)), np.uint8)
        inputs |= {"z": packed if zeros == "packed" else normal(5, blocks), "g": None, "b": normal(5)}
    return microsoft("MatMulNBits", inputs, [3], K=inner, N=5, bits=bits, block_size=16, **attributes)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize(("inner", "zeros"), [(64, None), (48, "packed"), (40, None), (40, "packed")])
def test_low_bit_products(bits, inner, zeros):
    assert assert_lowered(LAYERS, *product(bits, inner, zeros))[:2] == ["DequantizeLinear", "MatMul"]


def test_products_that_would_change_are_left():
    assert_left(LAYERS, product(zeros="float")[0], "not constant integers")
    assert_left(LAYERS, product(accuracy_level=4)[0], "rounds the input")
    assert_left(LAYERS, product(opset=20)[0], "needs opset 21")


@pytest.mark.parametrize("op", ["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"])
@pytest.mark.parametrize("has_bias", [False, True])
def test_normalizations_of_a_sum(op, has_bias):
    inputs = {"x": normal(2, 3, 8), "skip": normal(3, 8), "scale": normal(8)}
    inputs |= {"shift": normal(8) + 1} if op == "SkipLayerNormalization" else {}
    inputs |= {"bias": normal(8) ** 2} if has_bias else {}
    assert_lowered(LAYERS, *microsoft(op, inputs, [3, None, None, 3], epsilon=0.1))
    assert_left(LAYERS, microsoft(op, inputs, [3, None, 3])[0], "deviation is in use")


@pytest.mark.parametrize(
    ("shape", "pairs", "attributes"),
    [
        ((2, 3, 32), 4, {}),
        ((2, 4, 3, 8), 4, {"interleaved": 1}),
        ((2, 3, 32), 2, {"num_heads": 4, "rotary_embedding_dim": 4}),
    ],
)
def test_rotary_embeddings(shape, pairs, attributes):
    inputs = {
        "x": normal(*shape),
        "at": np.array([[0, 1, 2], [6, 4, 5]]),
        "cos": normal(7, pairs),
        "sin": normal(7, pairs) / 2,
    }
    assert assert_lowered(ATTENTION, *microsoft("RotaryEmbedding", inputs, [len(shape)], **attributes)) == [
        "RotaryEmbedding"
    ]
    assert_left(
        ATTENTION, microsoft("RotaryEmbedding", inputs | {"at": np.array([2])}, [len(shape)])[0], "one position"
    )


def test_multi_head_attention():
    own = {"x": normal(2, 3, 16), "k": normal(2, 3, 16) ** 2, "v": normal(2, 3, 16) + 1}
    cached = own | {"b": None, "m": None, "a": normal(1, 2, 3, 7), "pk": normal(2, 2, 4, 8), "pv": -normal(2, 2, 4, 8)}
    cross = own | {"k": normal(2, 2, 5, 8), "v": -normal(2, 2, 5, 8)}
    assert_lowered(ATTENTION, *microsoft("MultiHeadAttention", cached, [3, 4, 4], num_heads=2, unidirectional=1))
    assert_lowered(ATTENTION, *microsoft("MultiHeadAttention", cross, [3], num_heads=2, scale=0.3))
    padded = own | {"b": None, "m": np.int32([[1, 1, 0]] * 2)}
    assert_left(ATTENTION, microsoft("MultiHeadAttention", padded, [3], num_heads=2)[0], "padding mask")


def grouped(length, stored, lengths, *, packed=True, more=(), **attributes):
    batch = len(lengths)
    x = normal(batch, length, 128)
    inputs = {"x": x, "k": None, "v": None} if packed else dict(zip("xkv", np.split(x, [64, 96], axis=2), strict=True))
    inputs |= {"pk": normal(batch, 2, stored, 16), "pv": -normal(batch, 2, stored, 16)}
    inputs |= {
        "last": np.int32(lengths) - 1,
        "total": np.int32(max(lengths)),
        "cos": normal(9, 8),
        "sin": normal(9, 8) / 2,
    }
    inputs |= dict(more)
    fed = ("x", "pk", "pv", "last", "total")
    return microsoft(
        "GroupQueryAttention", inputs, [3, 4, 4], fed=fed, num_heads=4, kv_num_heads=2, do_rotary=1, **attributes
    )


@pytest.mark.parametrize(("length", "stored", "lengths"), [(4, 0, [4, 4]), (1, 5, [6, 3]), (1, 8, [6, 3]), (3, 4, [7])])
@pytest.mark.parametrize(
    "options", [{}, {"packed": False, "local_window_size": 3, "softcap": 2.0, "rotary_interleaved": 1}]
)
def test_grouped_query_attention(length, stored, lengths, options):
    assert "TensorScatter" in assert_lowered(ATTENTION, *grouped(length, stored, lengths, **options))


def test_grouped_query_attention_on_a_padded_prompt():
    assert_lowered(ATTENTION, *grouped(4, 0, [4, 2]))


def test_grouped_query_attention_that_has_no_standard_form_is_left():
    assert_left(ATTENTION, grouped(1, 2, [3], more={"at": None, "bias": None, "sinks": normal(4)})[0], "sinks")
    assert_left(ATTENTION, grouped(1, 2, [3], local_window_size=2, opset=24)[0], "needs opset 25")


def genai_feed():
    feed = {"input_ids": np.array([[3], [9]]), "attention_mask": np.array([[1, 1, 1, 1], [1, 1, 0, 0]])}
    return feed | {f"past_key_values.{slot}": normal(2, 2, 3, 16) for slot in SMALL.cache_slots}


def test_a_genai_export_keeps_its_outputs(device):
    expected = run_onnxruntime(genai(), genai_feed())
    assert_same(Session(genai(), device=device).run(None, genai_feed()), expected, 1e-4)


def test_a_genai_export_is_one_stage_of_standard_operators(monkeypatch):
    from tests.runtime.cuda.emulator import Planner

    model = genai()
    model.opset_import[0].version = 24
    lowered = optimize(model, target="cuda").to_proto()
    assert {node.op_type for node in lowered.graph.node if node.domain} == {"GatherBlockQuantized"}
    assert_same(run_onnxruntime(lowered, genai_feed()), run_onnxruntime(genai(), genai_feed()), 1e-4)
    monkeypatch.setattr("onnx_opt.runtime.cuda.execution.engine.open_device", lambda index: Planner())
    session = Session(genai(), device="cuda", precision="fp16")
    session.run(None, genai_feed())
    assert launch_names(session).count("attention") == SMALL.layers
