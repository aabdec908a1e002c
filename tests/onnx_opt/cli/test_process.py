"""What only a real process shows: start-up, terminals, signals and resource limits."""

import os
import shutil
import signal
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from onnx_opt import save
from tests.small_models import parse, stored_fill, weighted

COMMANDS = ("optimize", "quantize", "run", "verify", "bench", "inspect", "passes")


def launch(folder, *arguments, before="", **options):
    program = f"{before}\nfrom onnx_opt.cli import main\nmain()"
    options = options or {"capture_output": True, "text": True}
    return subprocess.run([sys.executable, "-c", program, *arguments], cwd=folder, timeout=120, **options)


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_has_examples(cli, command):
    assert f"  onnx-opt {command}" in cli(f"{command} --help").out.partition("Example")[2]


def test_version(cli):
    assert cli("--version").out == f"onnx-opt {version('onnx-opt')}\n"


def test_help_imports_nothing_heavy(tmp_path):
    block = "import sys; sys.modules.update(dict.fromkeys(['numpy', 'onnx', 'rich']))"
    result = launch(tmp_path, "optimize", "--help", before=block)
    assert (result.returncode, result.stderr) == (0, "")


def test_progress_appears_on_a_terminal(tmp_path):
    save(parse(), tmp_path / "m.onnx")
    reader, terminal = os.openpty()
    environment = os.environ | {"TERM": "xterm"}
    result = launch(
        tmp_path, "optimize", "m.onnx", "-o", "o.onnx", stdout=subprocess.PIPE, stderr=terminal, env=environment
    )
    os.close(terminal)
    assert b"Optimizing" in os.read(reader, 65536)
    os.close(reader)
    assert b"Nodes" in result.stdout and b"\x1b" not in result.stdout


@pytest.mark.parametrize(
    ("before", "code"),
    [
        ("import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (8192, 8192))", 1),
        ("import os; os.fsync = lambda _: os.kill(os.getpid(), 2)", 130),
        ("import os; os.fsync = lambda _: os.kill(os.getpid(), 15)", 143),
        ("import os; os.fsync = lambda _: os.kill(os.getpid(), 9)", -signal.SIGKILL),
    ],
    ids=["no room", "Ctrl-C", "terminate", "kill"],
)
def test_an_interrupted_save_leaves_the_earlier_model(tmp_path, before, code):
    save(weighted(1), tmp_path / "out.onnx", external_data=True)
    save(weighted(2, side=64), tmp_path / "in.onnx", external_data=True)
    files = set(tmp_path.iterdir())
    setup = f"import signal; signal.signal(signal.SIGINT, signal.default_int_handler); {before}"
    result = launch(tmp_path, "optimize", "in.onnx", "-o", "out.onnx", before=setup)
    assert result.returncode == code
    assert "Traceback" not in result.stderr
    assert stored_fill(tmp_path / "out.onnx") == 1
    assert code == -signal.SIGKILL or set(tmp_path.iterdir()) == files


def test_sigterm_ends_a_call_that_does_not_return(tmp_path):
    """The signal is blocked in the main thread, so that like NumPy's, its call cannot be interrupted."""
    save(weighted(2), tmp_path / "in.onnx", external_data=True)
    files = set(tmp_path.iterdir())
    stuck = """
import os, signal, threading, time
def stuck(_):
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGTERM)).start()
    time.sleep(1000)
os.fsync = stuck"""
    assert launch(tmp_path, "optimize", "in.onnx", "-o", "out.onnx", before=stuck).returncode == 143
    assert set(tmp_path.iterdir()) == files


def test_a_checkout_without_symbolic_links_works(tmp_path):
    checkout = Path(__file__).parents[3]
    shutil.copytree(checkout / "onnx_opt", tmp_path / "onnx_opt", symlinks=True)
    for name in "rewriter", "passes", "runtime":
        shutil.copytree(checkout / name, tmp_path / name)
        (tmp_path / "onnx_opt" / name).unlink()
        (tmp_path / "onnx_opt" / name).write_text(f"../{name}")
    save(parse(), tmp_path / "m.onnx")
    result = launch(tmp_path, "run", "m.onnx", before="import onnx_opt.rewriter as r; print(r.__file__)")
    assert result.returncode == 0 and result.stdout.startswith(str(tmp_path))
