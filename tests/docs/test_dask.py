import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def test_the_recipe_gives_the_result_of_one_process(tmp_path):
    pytest.importorskip("distributed")
    (recipe,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "dask.md").read_text(encoding="utf-8"), re.DOTALL)
    (tmp_path / "recipe.py").write_text(recipe, encoding="utf-8")
    environment = os.environ | {"PYTHONPATH": str(ROOT), "DASK_TEMPORARY_DIRECTORY": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "recipe.py"], cwd=tmp_path, env=environment, capture_output=True, timeout=300
    )
    assert done.stdout.strip() == b"24 batches match", done.stderr.decode()
