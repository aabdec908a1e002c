"""However a save ends, the model on disk has its data."""

import errno
import itertools
import os
import shutil
import stat
import threading
from pathlib import Path

import onnx
import pytest

from onnx_opt import OnnxOptError, load, optimize, save
from onnx_opt.rewriter import Node, Variable
from tests.small_models import parse, save_external, stored_fill, weighted


def listing(folder):
    return sorted(entry.name for entry in folder.iterdir())


@pytest.fixture
def path(tmp_path):
    (tmp_path / "models").mkdir()
    save(weighted(1), tmp_path / "models" / "m.onnx", external_data=True)
    return tmp_path / "models" / "m.onnx"


def before_each_step(monkeypatch, action):
    """Call `action` ahead of every call that changes what the disk holds."""

    def wrapped(function):
        def call(*args, **kwargs):
            action()
            return function(*args, **kwargs)

        return call

    for owner, name in ((os, "fsync"), (Path, "replace"), (Path, "unlink")):
        monkeypatch.setattr(owner, name, wrapped(getattr(owner, name)))


def test_a_kill_at_any_step_leaves_one_whole_model(path, tmp_path, monkeypatch):
    states = []
    before_each_step(monkeypatch, lambda: states.append(shutil.copytree(path.parent, tmp_path / str(len(states)))))
    save(weighted(2, side=64), path, external_data=True)
    monkeypatch.undo()
    fills = [stored_fill(state / "m.onnx") for state in states]
    assert fills == sorted(fills)
    assert set(fills) == {1, 2}
    assert listing(path.parent) == ["m.onnx", "m.onnx.data"]
    for state in states:
        save(weighted(3), state / "m.onnx", external_data=True)
        assert stored_fill(state / "m.onnx") == 3


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()], ids=repr)
@pytest.mark.parametrize("step", range(10))
@pytest.mark.filterwarnings("ignore:the saved model no longer needs")
def test_a_full_disk_or_ctrl_c_at_any_step(path, monkeypatch, failure, step):
    steps = itertools.count()

    def fail_once():
        if next(steps) == step:
            raise failure

    before_each_step(monkeypatch, fail_once)
    if step < 4:  # until the new model is in place
        with pytest.raises((OnnxOptError, KeyboardInterrupt)):
            save(weighted(2), path, external_data=True)
        assert listing(path.parent) == ["m.onnx", "m.onnx.data"]
    elif isinstance(failure, OSError):
        save(weighted(2), path, external_data=True)
    else:
        with pytest.raises(KeyboardInterrupt):
            save(weighted(2), path, external_data=True)
    assert stored_fill(path) == (1 if step < 4 else 2)
    assert not list(path.parent.glob("*.tmp"))


def test_output_over_the_input_with_mapped_data(path):
    save(weighted(5, side=1024), path, external_data=True)
    model = optimize(path)
    for _ in range(2):
        save(model, path)
        assert stored_fill(path) == 5
    assert listing(path.parent) == ["m.onnx", "m.onnx.data"]


@pytest.mark.parametrize("keep_as", [shutil.copy, shutil.move])
def test_data_that_the_input_needs_is_kept(path, keep_as):
    backup = keep_as(path, path.with_name("backup.onnx"))
    model = load(backup)
    model.graph.nodes[0].inputs[1].values = model.graph.nodes[0].inputs[1].values * 2
    for _ in range(3):
        save(model, path)
        assert (stored_fill(backup), stored_fill(path)) == (1, 2)
        assert len(listing(path.parent)) == 4


def test_the_output_cannot_be_the_data(tmp_path):
    source = save_external(weighted(), tmp_path / "m.onnx")
    with pytest.raises(OnnxOptError, match="holds the model's external data"):
        save(source, tmp_path / "weights.bin")
    assert stored_fill(source) == 1


def test_external_data_can_be_brought_in(path, tmp_path):
    save(path, tmp_path / "whole.onnx", external_data=False)
    assert listing(tmp_path) == ["models", "whole.onnx"]
    assert stored_fill(tmp_path / "whole.onnx") == 1


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    reader = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    save(parse(), tmp_path / "pipe")
    assert len(onnx.ModelProto.FromString(os.read(reader, 10_000)).graph.node) == 3
    os.close(reader)
    assert (tmp_path / "pipe").is_fifo()


def test_permissions_stay(path):
    path.chmod(0o600)
    save(parse(), path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


@pytest.mark.parametrize(("name", "message"), [("absent/m.onnx", "folder does not exist"), ("", "it is a folder")])
def test_unwritable_paths(tmp_path, name, message):
    with pytest.raises(OnnxOptError, match=message):
        save(parse(), tmp_path / name)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda graph: graph.nodes[0].inputs.pop(), "takes at least 2"),
        (lambda graph: graph.nodes.pop(0), "nothing in scope defines the tensor 'sum'"),
        (lambda graph: graph.nodes[0].inputs.__setitem__(0, graph.outputs[0]), "cycle"),
        (lambda graph: graph.nodes.append(Node("Neg", inputs=graph.inputs, outputs=graph.outputs)), "two nodes write"),
        (lambda graph: graph.inputs.append(Variable("untyped")), "has no type"),
    ],
)
def test_a_broken_graph_is_never_written(path, damage, message):
    model = load(parse())
    damage(model.graph)
    with pytest.raises(OnnxOptError, match=message):
        save(model, path)
    assert stored_fill(path) == 1


@pytest.mark.parametrize("locks", [True, False])
def test_two_writers_leave_one_whole_model(tmp_path, monkeypatch, locks):
    """The second writer starts while the first is about to put its data in place, and goes as far as it can."""
    path, replace = tmp_path / "m.onnx", os.replace
    second = threading.Thread(target=save, args=(weighted(2, side=64), path), kwargs={"external_data": True})

    def interleaved(*arguments):
        if second.ident is None:
            second.start()
            second.join(0.3 if locks else None)
        replace(*arguments)

    def no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(os, "replace", interleaved)
    if not locks:
        monkeypatch.setattr("fcntl.flock", no_locks)
    save(weighted(1), path, external_data=True)
    second.join()
    assert stored_fill(path) == (2 if locks else 1)
    assert not locks or listing(tmp_path) == ["m.onnx", "m.onnx.data"]


def test_files_without_inode_numbers(path, monkeypatch):
    def without_inode(real):
        def patched(*arguments, **options):
            kind, (fields, extras) = real(*arguments, **options).__reduce__()
            return kind((fields[0], 0, *fields[2:]), extras)

        return patched

    with monkeypatch.context() as patches:
        for name in ("stat", "lstat", "fstat"):
            patches.setattr(os, name, without_inode(getattr(os, name)))
        save(weighted(2), path, external_data=True)
    assert stored_fill(path) == 2


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="needs the list of mapped files")
def test_a_system_that_refuses_to_delete_mapped_files(path, monkeypatch):
    unlink = Path.unlink

    def as_on_windows(file, **options):
        if f"{file}\n" in Path("/proc/self/maps").read_text():
            raise PermissionError(errno.EACCES, "The file is in use")
        unlink(file, **options)

    monkeypatch.setattr(Path, "unlink", as_on_windows)
    for fill in 2, 3:
        save(weighted(fill, side=1024), path, external_data=True)
    assert listing(path.parent) == ["m.onnx", "m.onnx.data"]
    with pytest.warns(UserWarning, match=r"no longer needs .*m\.onnx\.data"):
        save(optimize(path), path)
    assert stored_fill(path) == 3
