"""Small models, each built around one way in which optimizers go wrong.

NAME.onnxtxt is ONNX's text form under `# key: value` comments:

    trap       what goes wrong
    feed       JSON, twice or more: each input is a literal, or {"shape": ..., "range": ...} for seeded random data
    constants  like a feed, but these inputs become weights
    oracle     who gives the right answer: onnxruntime, reference (onnx.reference) or both; `why` explains
    keep       operators that must survive
    storage    `external` saves the weights beside the model

In names, `_static` means that the operator can be precomputed, and `_dynamic` that it cannot.
"""

import functools
import json
import re
import zlib
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx.reference import ReferenceEvaluator

from onnx_opt import Session, optimize, save
from tests.judge import assert_same, onnxruntime_session

FOLDER = Path(__file__).parent
SIZE_SLACK = 256 * 1024

each_case = pytest.mark.parametrize("name", sorted(path.stem for path in FOLDER.glob("*.onnxtxt")))


@dataclass
class Case:
    model: onnx.ModelProto
    header: dict
    feeds: list

    @functools.cached_property
    def expected(self):
        oracle = ReferenceEvaluator if self.header["oracle"] == ["reference"] else onnxruntime_session
        runner = oracle(self.model)
        return [runner.run(None, feed) for feed in self.feeds]

    def write(self, folder):
        model = onnx.ModelProto.FromString(self.model.SerializeToString())
        onnx.save(model, folder / "model.onnx", save_as_external_data=self.header["storage"] == ["external"])
        return folder / "model.onnx"

    def assert_right(self, runner):
        for feed, expected in zip(self.feeds, self.expected, strict=True):
            assert_same(runner.run(None, feed), expected)


@functools.cache
def case_of(name):
    text, header = (FOLDER / f"{name}.onnxtxt").read_text(encoding="utf-8"), defaultdict(list)
    for key, value in re.findall(r"^# (\w+): (.*)$", text, flags=re.MULTILINE):
        header[key].append(value)
    model, rng = onnx.parser.parse_model(text), np.random.default_rng(zlib.crc32(name.encode()))
    inputs = {info.name: info for info in model.graph.input}

    def arrays(line):
        return {key: make_array(inputs[key].type.tensor_type, spec, rng) for key, spec in json.loads(line).items()}

    for line in header["constants"]:
        for key, array in arrays(line).items():
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, key))
            model.graph.input.remove(inputs[key])
    return Case(model, header, [arrays(line) for line in header["feed"]])


def make_array(declared, spec, rng):
    dtype = onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type)
    if not isinstance(spec, dict):
        return np.array(spec, dtype)
    shape = spec.get("shape", [dim.dim_value for dim in declared.shape.dim])
    if dtype.kind in "iu":
        low, high = spec.get("range", (np.iinfo(dtype).min, np.iinfo(dtype).max))
        return np.asarray(rng.integers(low, high, shape, dtype, endpoint=True))
    return np.asarray(rng.uniform(*spec.get("range", (-1, 1)), shape)).astype(dtype)


def walk(*bodies):
    for body in bodies:
        for node in body.node:
            yield node
            for attribute in node.attribute:
                yield from walk(attribute.g, *attribute.graphs)


def interface(model):
    sides = model.graph.input, model.graph.output
    return [[(info.name, info.type.tensor_type.elem_type) for info in side] for side in sides]


@each_case
@pytest.mark.parametrize("target", ["portable", "cuda"])
@pytest.mark.filterwarnings("ignore:.*callers may override")
def test_optimizing_avoids_the_trap(name, target, tmp_path):
    case, path = case_of(name), tmp_path / "optimized.onnx"
    save(optimize(case.write(tmp_path), target=target), path)
    onnx.checker.check_model(path, full_check=True)
    before, after = case.model, onnx.load(path)
    assert interface(after) == interface(before)
    assert all(entry in after.metadata_props for entry in before.metadata_props)
    assert after.ByteSize() <= 2 * before.ByteSize() + SIZE_SLACK

    nodes = list(walk(after.graph, *after.functions))
    ops = {node.op_type for node in nodes}
    assert {op for line in case.header["keep"] for op in line.split(",")} <= ops
    assert not (name.startswith("range_static") and "Range" in ops)
    if target == "cuda":
        assert not (name.startswith("resize_static") and "Resize" in ops)
        assert not any(any(node.input[2:]) for node in nodes if node.op_type in ("ConvInteger", "MatMulInteger"))
    # Where ONNX Runtime fails the original, it cannot judge the result either.
    case.assert_right(
        ReferenceEvaluator(after) if case.header["oracle"] == ["reference"] else onnxruntime_session(path)
    )


@each_case
def test_a_session_avoids_the_trap(name, device, tmp_path):
    case = case_of(name)
    case.assert_right(Session(case.write(tmp_path), device=device))
