import runpy
from pathlib import Path

import onnx
import pytest

TABLE = runpy.run_path(str(Path(__file__).parents[2] / "docs" / "operator_table.py"))


def test_the_page_is_current():
    page = TABLE["PAGE"].read_text(encoding="utf-8")
    if f"to {onnx.defs.onnx_opset_version()}." not in page:
        pytest.skip("the page was written from another release of onnx, which has other schemas")
    assert page == TABLE["render"](), "run `python docs/operator_table.py`"
