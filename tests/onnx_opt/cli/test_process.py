"""What only a real process shows: start-up, terminals, signals and resource limits."""

import os
import signal
import subprocess
import sys
from importlib.metadata import version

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
