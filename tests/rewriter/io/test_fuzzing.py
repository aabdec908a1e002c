"""Damaged files either work or raise OnnxOptError. FUZZ_ROUNDS sets how many are tried."""

import os
import random
import warnings

import numpy as np
import onnx
import pytest
from google.protobuf.message import DecodeError

from onnx_opt import OnnxOptError, load, optimize, save
from onnx_opt.feeds.files import read_feed
from onnx_opt.rewriter.io import wire
from onnx_opt.rewriter.io.messages import parts_of
from tests.small_models import parse

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "300"))
MODEL = """g (float[N,2] x, bool c, seq(float[2]) s) => (float[N,2] y) <float[2] w = {1,2}, int4[3] q = {1,2},
        string[1] words = {"a"}, int64[2] shape = {-1,2}> {
    k = Constant<value = float[1] {3}>()  t = c.F<a=0.5>(x)  r = Reshape(t, shape)  u = Transpose<perm=[0,1]>(r)
    y = If(c) <then_branch = a () => (float[N,2] o) <float[2] v = {7,8}> { m = Add(u, v)  o = Mul(m, k) },
               else_branch = b () => (float[N,2] o) { o = c.Plugin(u, w, raw, q, words, outer, sparse) }> }
    <domain: "c", opset_import: ["": 21]> F<a>(i) => (o) { o = LeakyRelu<alpha: float = @a>(i) }"""
NUMBERS = (0, 1, 2, 7, 8, 21, 22, -1, 255, 2**31 - 1)
TEXTS = ("", "x", "y", "w", "c", "F", "Add", "Constant", "If", "value", "location", "length", "data.bin", "4", "N")


@pytest.fixture
def seed_model(tmp_path):
    model, from_array = parse(MODEL), onnx.numpy_helper.from_array
    model.doc_string = model.graph.node[1].doc_string = "notes"
    model.graph.initializer.append(from_array(np.float32([1, 2]), "raw"))
    outer = model.graph.initializer.add(name="outer", data_type=1, dims=[2], data_location=1)
    outer.external_data.add(key="location", value="data.bin")
    (tmp_path / "data.bin").write_bytes(bytes(8))
    model.graph.sparse_initializer.add(values=from_array(np.float32([1]), "sparse"), indices=from_array(np.int64([1])))
    model.graph.sparse_initializer[0].dims.append(2)
    return model


def damaged_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice((1, 1, 2, 4))):
        start, other = rng.randrange(len(data)), rng.randrange(len(data))
        edits = (
            (1, rng.randbytes(1)),
            (1, bytes([data[start] ^ 1 << rng.randrange(8)])),
            (3, b""),
            (0, data[other:][:9]),
        )
        removed, inserted = rng.choices(edits, (4, 4, 1, 1))[0]
        data[start : start + removed] = inserted
    return bytes(data)


def damaged_fields(model, rng):
    """Still valid protobuf, so that it gets past the parser."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    for _ in range(rng.choice((1, 1, 2, 3))):
        part = rng.choice([part for part in parts_of(model) if part.ListFields()])
        field, value = rng.choice(part.ListFields())
        new = rng.choice(TEXTS if field.type == field.TYPE_STRING else NUMBERS)
        if field.message_type or field.type == field.TYPE_BYTES or rng.random() < 0.2:
            if hasattr(value, "append") and rng.random() < 0.7:
                value.append(value[0]) if rng.random() < 0.5 else value.pop(rng.randrange(len(value)))
            else:
                part.ClearField(field.name)
        elif hasattr(value, "append"):
            value[rng.randrange(len(value))] = new
        elif not field.enum_type or new in field.enum_type.values_by_number:
            setattr(part, field.name, new)
    return model.SerializeToString()


def works(path, data):
    path.write_bytes(data)
    try:
        with warnings.catch_warnings(action="ignore"):
            model = load(path)
            model.to_proto().SerializeToString()
            optimize(model).to_proto().SerializeToString()
    except OnnxOptError:
        return False
    return True


@pytest.mark.parametrize("name", ["m.onnx", "m.onnxtxt", "m.textproto", "m.json"])
def test_damaged_bytes(seed_model, name, tmp_path):
    path = tmp_path / name
    if name == "m.onnx":
        path.write_bytes(seed_model.SerializeToString())
    else:
        save(parse(), path)
    data = path.read_bytes()
    assert works(path, data)
    assert {works(path, damaged_bytes(data, random.Random(seed))) for seed in range(ROUNDS)} == {True, False}


def test_damaged_fields(seed_model, tmp_path):
    outcomes = {works(tmp_path / "m.onnx", damaged_fields(seed_model, random.Random(seed))) for seed in range(ROUNDS)}
    assert outcomes == {True, False}


def test_our_reader_agrees_with_protobuf(seed_model, tmp_path):
    path, agreed = tmp_path / "m.onnx", 0
    for seed in range(ROUNDS):
        path.write_bytes(data := damaged_bytes(seed_model.SerializeToString(), random.Random(seed)))
        try:
            with path.open("rb") as file:
                proto, payloads = wire.read_split(file)
        except DecodeError:
            continue
        for tensor, payload in zip(proto.graph.initializer, payloads, strict=True):
            if payload is not None:
                tensor.raw_data = payload.tobytes()
        assert proto == onnx.ModelProto.FromString(data)
        agreed += 1
    assert agreed > ROUNDS // 10


@pytest.mark.parametrize("name", ["x.npy", "x.npz", "packed.npz", "input_0.pb"])
def test_damaged_feeds(name, tmp_path):
    path, model, array = tmp_path / name, load(parse()), np.ones((3, 2), np.float32)
    writers = {"x.npy": np.save, "x.npz": np.savez, "packed.npz": np.savez_compressed}
    writers.get(name, lambda path, x: onnx.save_tensor(onnx.numpy_helper.from_array(x), path))(path, array)
    data, refusals = path.read_bytes(), 0
    for seed in range(ROUNDS):
        path.write_bytes(damaged_bytes(data, random.Random(seed)))
        try:
            with warnings.catch_warnings(action="ignore"):
                read_feed(tmp_path if name.endswith(".pb") else path, model)
        except OnnxOptError:
            refusals += 1
    assert 0 < refusals < ROUNDS
