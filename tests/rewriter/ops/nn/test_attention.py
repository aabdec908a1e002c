"""Attention and recurrent layers."""

import numpy as np
import pytest

from onnx_opt.rewriter.ops.nn import attention
from tests.rewriter.ops.single_node import agree, compute, sample

Q, K, V = sample(2, 4, 3, 8), sample(2, 2, 5, 8), sample(2, 2, 5, 6)


@pytest.fixture(params=["whole", "in pieces"])
def _either_path(request, monkeypatch):
    if request.param == "in pieces":
        monkeypatch.setattr(attention, "_SCORES", 1)


@pytest.mark.usefixtures("_either_path")
@pytest.mark.parametrize("mask", [None, sample(3, 5), sample(2, 1, 3, 5), sample(2, 4, 3, 5, dtype="bool")])
@pytest.mark.parametrize("attributes", [{}, {"is_causal": 1}, {"scale": 0.2, "softcap": 1.5}])
def test_grouped_attention(mask, attributes):
    agree("Attention", Q, K, V, mask, version=23, **attributes)


@pytest.mark.usefixtures("_either_path")
def test_many_queries():
    agree("Attention", sample(1, 2, 150, 4), sample(1, 1, 150, 4), sample(1, 1, 150, 3), version=23, is_causal=1)


@pytest.mark.parametrize("mode", range(4))
def test_a_cache_and_merged_heads(mode):
    q, k, v = sample(2, 3, 32), sample(2, 3, 16), sample(2, 3, 12)
    attributes = {"q_num_heads": 4, "kv_num_heads": 2, "qk_matmul_output_mode": mode}
    agree("Attention", q, k, v, sample(3, 8), K, V, version=23, outputs=4, **attributes)
    agree("Attention", q, k, v, None, K, V, version=23, outputs=3, is_causal=1, **attributes)


@pytest.mark.usefixtures("_either_path")
def test_lengths_and_windows_equal_their_masks():
    lengths = np.array([5, 2])
    ahead = np.arange(5) - (np.arange(3)[:, None] + (lengths - 3).reshape(2, 1, 1, 1))
    want = compute("Attention", Q, K, V, (ahead <= 0) & (ahead >= -1), version=25)
    assert not want[0][1, :, 0].any(), "a query that sees no key gives zeros"
    agree("Attention", Q, K, V, None, None, None, lengths, version=25, is_causal=1, left_window_size=1, want=want)


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("size", [4, 8])
def test_rotary_embedding(interleaved, size):
    cos, sin, positions = sample(9, size // 2), sample(9, size // 2, seed=1), np.array([[0, 4, 8], [1, 2, 3]])
    attributes = {"version": 23, "interleaved": interleaved, "rotary_embedding_dim": size, "num_heads": 4}
    agree("RotaryEmbedding", Q, cos, sin, positions, **attributes)
    agree("RotaryEmbedding", sample(2, 3, 32), cos[positions], sin[positions], **attributes)
    agree("com.microsoft.RotaryEmbedding", Q, positions, cos, sin, **attributes)
    agree("com.microsoft.RotaryEmbedding", sample(2, 3, 32), np.array([2]), cos, sin, **attributes)


def recurrent_inputs(op, directions):
    """For 5 steps, 3 sequences, 2 inputs and 4 hidden units."""
    gates = {"RNN": 4, "GRU": 12, "LSTM": 16}[op]
    inputs = [sample(5, 3, 2), sample(directions, gates, 2), sample(directions, gates, 4) / 2]
    inputs += [sample(directions, 2 * gates), np.int32([5, 1, 3]), sample(directions, 3, 4)]
    return [*inputs, sample(directions, 3, 4, seed=1), sample(directions, 12)] if op == "LSTM" else inputs


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        *((op, {"clip": clip}) for op in ("RNN", "GRU", "LSTM") for clip in (None, 0.8)),
        ("GRU", {"linear_before_reset": 1}),
        ("LSTM", {"input_forget": 1}),
    ],
)
def test_recurrent_layers(op, attributes, direction):
    inputs = recurrent_inputs(op, 1 + (direction == "bidirectional"))
    for given in (inputs[:3], inputs):
        agree(op, *given, outputs=2 + (op == "LSTM"), hidden_size=4, direction=direction, **attributes)


def test_named_activations_take_their_parameters_in_order():
    attributes = {"activation_alpha": [0.3, 0.9], "activation_beta": [0.4, 0.7], "hidden_size": 4}
    agree("LSTM", *recurrent_inputs("LSTM", 1), activations=["HardSigmoid", "Softsign", "ScaledTanh"], **attributes)


def test_batch_first_layout():
    x, *others, hidden = recurrent_inputs("GRU", 2)
    y, last = compute("GRU", x, *others, hidden, outputs=2, direction="bidirectional")
    want = [y.transpose(2, 0, 1, 3), last.swapaxes(0, 1)]
    agree(
        "GRU",
        x.swapaxes(0, 1),
        *others,
        hidden.swapaxes(0, 1),
        outputs=2,
        direction="bidirectional",
        layout=1,
        want=want,
    )
