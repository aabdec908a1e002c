"""Runs the page on generation, with seeded models in the place of those that it downloads."""

import shlex

import numpy as np
import pytest

from models.exports import write_export
from models.optimum import FEATURES
from tests.docs.test_examples import BLOCK, ROOT, run_command

pytest.importorskip("tokenizers")


def test_examples_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_export("pytorch-llama", tmp_path / "smollm2")
    write_export("optimum-whisper", tmp_path / "whisper")
    np.savez("speech.npz", input_features=np.ones((1, *FEATURES), np.float32))
    for language, _, text in BLOCK.findall((ROOT / "docs" / "generation.md").read_text("utf-8")):
        if language == "python":
            exec(text, {})
        elif language == "sh":
            for line in text.splitlines():
                run_command(shlex.split(line), monkeypatch)
    assert capsys.readouterr().err.count("tokens, ended by") == 2
