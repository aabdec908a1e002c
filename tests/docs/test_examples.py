"""Runs the commands and code of the documentation, page by page and in order."""

import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from models import BUILDERS

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# These need a cluster, a trained model or the peers, and have their own tests or scripts.
NOT_RUN_HERE = ("dask.md", "generation.md", "benchmarks.md")
BLOCK = re.compile(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```', re.MULTILINE | re.DOTALL)
NEEDS_GPU = re.compile(r'--device cuda|device="cuda|import cupy')


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Holds what the pages assume: model.onnx, feed.npz and feeds/."""
    model, feeds = BUILDERS["sample"]()
    onnx.save(model, tmp_path / "model.onnx")
    (tmp_path / "feeds").mkdir()
    for index, feed in enumerate(feeds):
        np.savez(tmp_path / "feeds" / f"{index}.npz", **feed)
    shutil.copy(tmp_path / "feeds" / "0.npz", tmp_path / "feed.npz")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


def run_command(words, monkeypatch):
    """Setting up with make and pip is left to CI's own steps."""
    from onnx_opt.cli import main

    if words[:2] == ["onnx-opt", "exec"]:  # it replaces its process
        subprocess.run([sys.executable, "-c", "from onnx_opt.cli import main; main()", *words[1:]], check=True)
    elif words[:1] == ["onnx-opt"]:
        monkeypatch.setattr(sys, "argv", words)
        with pytest.raises(SystemExit) as stop:
            main()
        assert stop.value.code == 0, shlex.join(words)
    elif words[:3] == ["python", "-m", "models"]:
        monkeypatch.setattr(sys, "argv", words[2:])
        runpy.run_module("models", run_name="__main__")
    elif words[:1] == ["pytest"]:
        subprocess.run([sys.executable, "-m", *words], check=True)


@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if p.name not in NOT_RUN_HERE and BLOCK.search(p.read_text("utf-8"))],
    ids=lambda p: p.name,
)
def test_examples_run(page, folder, device, monkeypatch, request):
    on_gpu = request.node.get_closest_marker("gpu")
    namespace = {"__name__": "example"}
    for language, title, text in BLOCK.findall(page.read_text("utf-8")):
        if title:
            (folder / title).write_text(text, "utf-8")
        elif language == "python" and (on_gpu or not NEEDS_GPU.search(text)):
            exec(compile(text, str(page), "exec"), namespace)
        elif language == "sh":
            for line in text.replace("\\\n", " ").splitlines():
                # The emulator does not reach into another process.
                if on_gpu or (device == "cuda" and " exec " not in line) or not NEEDS_GPU.search(line):
                    run_command(shlex.split(line, comments=True), monkeypatch)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`]*`", "", BLOCK.sub("", page.read_text("utf-8")))
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
