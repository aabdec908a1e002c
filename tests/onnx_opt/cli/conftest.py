import json
import sys
from dataclasses import dataclass

import numpy as np
import onnx
import pytest

from onnx_opt.cli import main
from tests.small_models import parse


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs the command line in this process, in a folder that holds model.onnx and feed.npz."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    onnx.save(parse(), "model.onnx")
    np.savez("feed.npz", x=np.float32([[1, -5], [2, 3]]))

    def run(command, *more, code=0):
        monkeypatch.setattr(sys, "argv", ["onnx-opt", *command.split(), *map(str, more)])
        with pytest.raises(SystemExit) as stop:
            main()
        result = Result(stop.value.code, *capsys.readouterr())
        assert result.code == code, result.err
        assert "unexpected " not in result.err
        return result

    return run
