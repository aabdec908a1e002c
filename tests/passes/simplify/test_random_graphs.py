"""Optimized random graphs give what the originals give in ONNX Runtime.

For a long run: `python -m tests.passes.simplify.test_random_graphs FIRST_SEED COUNT`.
"""

import contextlib
import sys
import warnings
from collections import Counter

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import onnx_opt
from onnx_opt.rewriter.ir import dims
from tests.judge import onnxruntime_session
from tests.passes.simplify.graph_builder import RUNS, Builder
from tests.passes.simplify.graph_moves import grow


def random_model(seed):
    """A model and its feeds: two with ordinary sizes, one with sizes of 1, and one with a size of 0."""
    b = Builder(np.random.default_rng(seed), [9, 11, 13, 15, 18, 18, 21, 23][seed % 8])
    sizes = {name: [*b.rng.integers(2, 6, 2).tolist(), b.choice([1, 1, 2]), 2] for name in "NMK"}
    sizes[b.choice("NMK")][-1] = 0
    inputs = []
    for _ in range(b.rng.integers(1, 4)):
        declared = [b.choice(["N", "N", "M", "K", 1, 2, 4, 4, 6]) for _ in range(b.choice([1, 2, 2, 3, 3, 3, 4]))]
        x = b.value(b.name(), zip(*(sizes.get(size, [size] * RUNS) for size in declared), strict=True))
        inputs.append(
            helper.make_tensor_value_info(x.name, TensorProto.FLOAT, [b.choice([d] * 9 + [None]) for d in declared])
        )
    feeds = [{x.name: b.numbers(*x.shapes[run]) for x in b.values} for run in range(RUNS)]
    b.like(x, b.op("Neg", x))
    grow(b, b.rng.integers(3, 25))
    read = {name for node in b.nodes for name in node.input}
    results = [x for x in b.values[len(inputs) :] if x is b.values[-1] or b.chance(0.07 if x.name in read else 0.7)]
    feeds = [feed for run, feed in enumerate(feeds) if run not in b.undefined_runs]
    opsets = [helper.make_opsetid("", b.opset)]
    return helper.make_model(b.graph(inputs, results), opset_imports=opsets, ir_version=10), feeds


def compare(seed):
    """Return how many feeds were compared. The original refuses some with empty tensors, and those are skipped."""
    original, feeds = random_model(seed)
    runs = []
    with contextlib.suppress(Exception):  # ONNX Runtime's errors share no narrower base class
        onnx.checker.check_model(original, full_check=True)
        before = onnxruntime_session(original)
        for feed in feeds:
            with contextlib.suppress(Exception):
                runs.append((feed, before.run(None, feed)))
    if not runs:
        return 0
    named = [node for node in original.graph.node if node.name]
    kept = {node.name: node.op_type for node in named[seed % 7 :: 7]} if seed % 5 == 0 else {}
    with warnings.catch_warnings(action="error"):
        optimized = onnx_opt.optimize(original, keep=list(kept))
    proto = optimized.to_proto()
    assert kept.items() <= {(node.name, node.op_type) for node in proto.graph.node}
    onnx.checker.check_model(proto, full_check=True)
    after = onnxruntime_session(proto)
    refuses_empty = any(node.op == "Attention" for node in optimized.graph.walk())  # ONNX Runtime's kernel does
    for feed, expected in runs:
        if refuses_empty and any(x.size == 0 for x in (*feed.values(), *expected)):
            continue
        assert_close(after.run(None, feed), expected)
        for tensor, want in zip(optimized.graph.outputs, expected, strict=True):
            assert_inferred(optimized, feed, tensor, want.shape)
    if seed % 3 == 0:  # a Session runs the same passes with other options
        with warnings.catch_warnings(action="error"):
            session = onnx_opt.Session(original)
        for feed, expected in runs:
            assert_close(session.run(None, feed), expected)
    return len(runs)


def assert_close(results, expected):
    for got, want in zip(results, expected, strict=True):
        tolerance = 1e-4 * max(1, np.abs(want[np.isfinite(want)]).max(initial=0)) if want.dtype.kind == "f" else 0
        np.testing.assert_allclose(got, want, 0, tolerance, strict=True)


def assert_inferred(model, feed, tensor, shape):
    known = {
        size.atom: actual
        for x in model.graph.inputs
        for size, actual in zip(x.shape, feed[x.name].shape, strict=True)
        if isinstance(size, dims.Sym)
    }
    for size, actual in zip(tensor.shape or shape, shape, strict=True):
        with contextlib.suppress(KeyError):  # a size that only the run tells
            assert dims.evaluate(size, known) == actual, f"{tensor.name} is {shape}, not {tensor.shape}"


@pytest.mark.parametrize("first", range(0, 300, 50))
def test_random_graphs_keep_their_results(first):
    compared = 0
    for seed in range(first, first + 50):
        try:
            compared += compare(seed)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    assert compared > 50 * 3


def main(first, count):
    totals = Counter()
    for seed in range(first, first + count):
        try:
            compared = compare(seed)
            totals.update(graphs=compared > 0, feeds=compared)
        except Exception as error:
            totals["failures"] += 1
            print(f"seed {seed}: {type(error).__name__}: {' '.join(str(error).split())[:300]}", flush=True)
    print(f"{totals['graphs']} graphs compared on {totals['feeds']} feeds, {totals['failures']} failures")
    return totals["failures"] > 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
