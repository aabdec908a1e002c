"""The HTML reports, as a browser reads them."""

import html
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.small_models import weighted

NAME = '<script>document.title=`ran`</script><img src=x>"[red]'
BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync --dump-dom"""
REPORTS = {
    "optimize odd.onnx -o out.onnx --explain --keep all": ("Operators", "Passes", "Declined rewrites"),
    "bench odd.onnx --runs 1": ("Kernel timeline", "Time by kernel", "Kernels"),
    "quantize odd.onnx -o out.onnx --calibration feeds": ("Layer sensitivity",),
}


@pytest.fixture(params=REPORTS, ids=lambda command: command.split()[0])
def report(cli, request):
    """The page, and the headings that it must have."""
    model = weighted(side=64)
    model.graph.node[0].name, model.graph.node[1].name = NAME, f"{NAME} copy"
    onnx.save(model, "odd.onnx")
    Path("feeds").mkdir()
    for seed in range(4):
        np.savez(f"feeds/{seed}.npz", x=np.random.default_rng(seed).random((8, 64)))
    command, _, keep = request.param.partition(" --keep")
    cli(f"{command} --report page.html", *(["--keep", f"{NAME} copy"] if keep else []))
    return Path("page.html").resolve(), REPORTS[request.param]


def test_the_page_refers_to_nothing_outside_itself(report):
    page = report[0].read_text("utf-8")
    assert html.escape(NAME) in page
    assert not re.search(r"<(script|link|img)|https?:|url\(|@import", page)


@pytest.mark.skipif(BROWSER is None, reason="needs Chromium on the PATH")
def test_in_a_browser_names_stay_text(report, tmp_path):
    page, headings = report
    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
    command = [BROWSER, *FLAGS.split(), *as_root, f"--user-data-dir={tmp_path / 'profile'}", page.as_uri()]
    document = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    assert set(headings) <= set(re.findall("<h2>(.*?)</h2>", document))
    elements = re.sub(r'title="[^"]*"', "", document)
    assert html.escape(NAME, quote=False) in elements
    assert not re.search("<(script|img)|<title>ran", elements)
    assert re.search(r'class="strong" style="[^"]*width:[1-9]', document)
