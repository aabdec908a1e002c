"""Time the operators that are hardest for NumPy beside ONNX Runtime, each on one thread and in turns.

OPENBLAS_NUM_THREADS=1 python -m benchmarks.cpu_operators
"""

import argparse
from collections.abc import Iterator

import numpy as np
import onnx
import onnx.parser
from onnx import helper

from benchmarks.cpu_speed import TARGET, peer, seconds
from onnx_opt import Session

Arrays = dict[str, np.ndarray]
Case = tuple[onnx.ModelProto, Arrays]
rng = np.random.default_rng(0)


def floats(*shape: int) -> np.ndarray:
    return rng.standard_normal(shape, np.float32)


def model(nodes: str, feed: Arrays, weights: Arrays | None = None, output: str = "float") -> Case:
    opsets = '<ir_version: 10, opset_import: ["": 20, "com.microsoft": 1]>'
    proto = onnx.parser.parse_model(f"{opsets} g () => ({output}[] y) {{ {nodes} }}")
    for name, array in feed.items():
        element_type = helper.np_dtype_to_tensor_dtype(array.dtype)
        proto.graph.input.append(helper.make_tensor_value_info(name, element_type, array.shape))
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in (weights or {}).items())
    return proto, feed


def suppression(count: int, classes: int, passing: float, most: int) -> Case:
    corners = rng.uniform(0, 640, (1, count, 2))
    boxes = np.concatenate([corners, corners + rng.uniform(10, 150, corners.shape)], -1).astype(np.float32)
    feed = {"boxes": boxes, "scores": rng.random((1, classes, count), np.float32)}
    limits = {"most": np.int64([most]), "overlap": np.float32([0.5]), "least": np.float32([1 - passing])}
    return model("y = NonMaxSuppression(boxes, scores, most, overlap, least)", feed, limits, "int64")


def sampling(shape: tuple[int, ...], points: tuple[int, int]) -> Case:
    grid = rng.uniform(-1.1, 1.1, (shape[0], *points, 2)).astype(np.float32)
    return model("y = GridSample(x, grid)", {"x": floats(*shape), "grid": grid})


def scatter(shape: tuple[int, ...], count: int, depth: int, reduction: str) -> Case:
    indices = rng.integers(0, shape[:depth], (count, depth))
    feed = {"x": floats(*shape), "indices": indices, "updates": floats(count, *shape[depth:])}
    return model(f'y = ScatterND<reduction="{reduction}">(x, indices, updates)', feed)


def loop(trips: int) -> Case:
    nodes = """last, y = Loop(trips, "", h) <body = f (int64 i, bool go, float[] a) => (bool on, float[] b, float[] c)
        { on = Identity(go)  p = MatMul(a, w)  row = Gather(x, i)  s = Add(p, row)  b = Tanh(s)  c = Identity(b) }>"""
    return model(
        nodes, {"h": floats(1, 64), "x": floats(trips, 64)}, {"trips": np.array(trips), "w": floats(64, 64) / 20}
    )


def four_bits(rows: int, side: int) -> Case:
    weights = {"b": rng.integers(0, 256, (side, side // 32, 16), np.uint8), "scales": floats(side * side // 32)}
    node = f"y = com.microsoft.MatMulNBits<K={side}, N={side}, bits=4, block_size=32>(a, b, scales)"
    return model(node, {"a": floats(rows, side)}, weights)


def cases() -> Iterator[tuple[str, Case]]:
    yield "NonMaxSuppression, 8400 x 80, few pass", suppression(8400, 80, 0.0004, 100)
    yield "NonMaxSuppression, 8400 x 80, many pass", suppression(8400, 80, 0.15, 100)
    yield "NonMaxSuppression, 5000 x 1, all pass", suppression(5000, 1, 1, 5000)
    yield "GridSample, a photo", sampling((1, 3, 512, 512), (512, 512))
    yield "GridSample, 64 channels", sampling((1, 64, 64, 64), (64, 64))
    yield "GridSample, deformable attention", sampling((8, 32, 80, 80), (300, 4))
    yield "ScatterND, cells", scatter((64, 128, 128), 200_000, 3, "none")
    yield "ScatterND, summing rows", scatter((5000, 64), 50_000, 1, "add")
    yield "Loop, 500 recurrent steps", loop(500)
    yield "MatMulNBits, 1 row", four_bits(1, 2048)
    yield "MatMulNBits, 64 rows", four_bits(64, 2048)


def main() -> int:
    argparse.ArgumentParser(description=__doc__).parse_args()
    worst = 0.0
    for name, (proto, feed) in cases():
        ours, theirs = seconds([Session(proto), peer(proto.SerializeToString())], [feed])
        worst = max(worst, ours / theirs)
        print(f"{name:44}{ours * 1e3:8.2f} ms {theirs * 1e3:8.2f} ms {ours / theirs:5.2f}x", flush=True)
    print(f"At worst {worst:.2f}x ONNX Runtime's time; the target is {TARGET:g}x")
    return int(worst > TARGET)


if __name__ == "__main__":
    raise SystemExit(main())
