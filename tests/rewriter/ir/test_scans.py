import numpy as np
import pytest

from onnx_opt.rewriter.ir import scans


@pytest.mark.parametrize("shape", [(), (0,), (5,), (1, 40), (7, 9)])
def test_the_span_is_that_of_the_finite_values_in_all_parts(shape, monkeypatch):
    monkeypatch.setattr(scans, "_LEAST_PART", 2)
    monkeypatch.setattr("os.cpu_count", lambda: 4)
    values = np.asarray(np.random.default_rng(0).standard_normal(shape), np.float32)
    values.flat[1::4] = np.inf
    values.flat[2::9] = np.nan
    finite = values[np.isfinite(values)]
    assert scans.finite_span(values) == (finite.min(initial=0), finite.max(initial=0))
