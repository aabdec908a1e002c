import pickle

import ml_dtypes
import numpy as np
import onnx
import pytest

from onnx_opt import OnnxOptError, load
from onnx_opt.feeds.files import flatten, read_checked_feeds, read_feed, read_feeds, write_arrays
from tests.small_models import parse

ONE = load(parse())
TWO = load(parse("g (float[N] a, int64[N] b) => (float[N] y) { y = Gather(a, b) }"))
X = np.float32([[1, 2]])


def write_data_set(folder, *arrays, names=None):
    folder.mkdir()
    for index, array in enumerate(arrays):
        onnx.save_tensor(onnx.numpy_helper.from_array(array, names and names[index]), folder / f"input_{index}.pb")
    return folder


def test_each_format(tmp_path):
    np.savez(tmp_path / "named.npz", x=X)
    np.savez_compressed(tmp_path / "unnamed.npz", X)
    np.save(tmp_path / "array.npy", np.asfortranarray(X).astype(">f8"))
    write_data_set(tmp_path / "test_data_set_0", X)
    (tmp_path / "._named.npz").write_bytes(b"left by a file manager")
    (tmp_path / "notes.txt").write_text("not a feed")
    feeds = read_checked_feeds(tmp_path, ONE)
    assert len(feeds) == 4
    for feed in feeds:
        np.testing.assert_array_equal(feed["x"], X, strict=True)


def test_tensors_go_by_name_or_else_by_position(tmp_path):
    a, b = np.float32([1]), np.int64([0])
    assert read_feed(write_data_set(tmp_path / "plain", a, b), TWO) == {"a": a, "b": b}
    assert read_feed(write_data_set(tmp_path / "named", b, a, names=["b", "a"]), TWO) == {"a": a, "b": b}


def test_folders_stream_in_natural_order(tmp_path):
    for number in (10, 2):
        write_data_set(tmp_path / f"test_data_set_{number}", X * number)
    (tmp_path / "z.npz").write_bytes(b"PK\x03\x04 cut short")
    feeds = read_feeds(tmp_path, ONE)
    assert [next(feeds)[1]["x"][0, 0] for _ in range(2)] == [2, 10]
    with pytest.raises(OnnxOptError, match=r"z\.npz"):
        next(feeds)


def test_nothing_is_unpickled(tmp_path, monkeypatch):
    np.savez(tmp_path / "objects.npz", x=np.array([{"a": 1}], object))
    np.save(tmp_path / "dict.npy", {"x": X})
    (tmp_path / "plain.npz").write_bytes(pickle.dumps({"x": X}))
    monkeypatch.setattr(pickle, "load", lambda *args, **kwargs: pytest.fail("unpickled"))
    for path in tmp_path.iterdir():
        with pytest.raises(OnnxOptError, match="nothing is unpickled"):
            read_feed(path, ONE)


def test_bad_feeds_name_the_file(tmp_path):
    with pytest.raises(OnnxOptError, match="holds no feeds"):
        read_checked_feeds(tmp_path, ONE)
    np.save(tmp_path / "one.npy", X)
    with pytest.raises(OnnxOptError, match=r"one\.npy' holds 1 unnamed"):
        read_feed(tmp_path / "one.npy", TWO)
    np.savez(tmp_path / "wide.npz", x=np.ones((1, 3)))
    with pytest.raises(OnnxOptError, match=r"wide\.npz': input 'x' must be"):
        read_checked_feeds(tmp_path, ONE)


def test_any_output_can_be_saved(tmp_path):
    outputs = {
        "file": X,
        "a/b:0": [np.array(["é"], object), {7: 0.5}],
        "half": X.astype(ml_dtypes.bfloat16),
        "no": None,
    }
    write_arrays(tmp_path / "out", flatten(outputs))
    with np.load(tmp_path / "out") as saved:
        assert {name: array.tolist() for name, array in saved.items()} == {
            "file": [[1, 2]],
            "a/b:0.0": ["é"],
            "a/b:0.1.7": 0.5,
            "half": [[1, 2]],
        }
