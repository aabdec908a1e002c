from concurrent.futures import ThreadPoolExecutor

import pytest

from onnx_opt.runtime.cuda.driver.cache import DiskCache


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNX_OPT_CACHE", str(tmp_path))
    return tmp_path / "kind"


def test_an_entry_belongs_to_its_context():
    DiskCache("kind", "one GPU").put("key", b"code")
    assert DiskCache("kind", "one GPU").get("key") == b"code"
    assert DiskCache("kind", "another").get("key") is None


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"?"])
def test_a_damaged_entry_is_made_again(damage, folder):
    cache = DiskCache("kind", "")
    cache.put("key", b"code")
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert cache.get("key") is None
    cache.put("key", b"code")
    assert cache.get("key") == b"code"


def test_readers_see_only_whole_entries_while_others_write(folder):
    values = [bytes([number]) * 50_000 for number in range(8)]

    def write_and_read(value):
        DiskCache("kind", "").put("key", value)
        return DiskCache("kind", "").get("key")

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(write_and_read, values * 10)) <= set(values)
    assert len(list(folder.iterdir())) == 1


def test_a_cache_that_cannot_be_written_is_only_empty(folder):
    folder.write_text("a file where the folder should be")
    DiskCache("kind", "").put("key", b"code")
    assert DiskCache("kind", "").get("key") is None
