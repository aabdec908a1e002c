"""Every launch of the sample models, in every range of sizes, lies within the limits of every family of GPUs."""

import pytest

from models import BUILDERS
from onnx_opt import Session
from onnx_opt.runtime.cuda.ir import target as limits
from onnx_opt.runtime.cuda.ir.launches import Kernel
from onnx_opt.runtime.cuda.ir.target import FAMILIES, Target
from tests.runtime.cuda.emulator import Planner
from tests.runtime.cuda.graphs import PRODUCTS, build
from tests.runtime.cuda.plans import launch_names

each_family = pytest.mark.parametrize("capability", FAMILIES)


def planned(capability, monkeypatch, model, feed, precision="fp16"):
    """The Session, and every kernel that was a candidate."""
    planner = Planner(capability, prefer="any", memory=1 << 28)
    grids = []
    action = planner.kernel_action
    monkeypatch.setattr(
        planner, "kernel_action", lambda kernel, grid, data: grids.append(grid) or action(kernel, grid, data)
    )
    monkeypatch.setattr("onnx_opt.runtime.cuda.execution.engine.open_device", lambda index: planner)
    session = Session(model, device="cuda", precision=precision)
    session.run(None, feed)
    assert all(1 <= grid <= limits.MOST_BLOCKS for grid in grids)
    for kernel in planner.kernels.values():
        assert_fits(kernel, planner.target)
    return session


def assert_fits(kernel: Kernel, target):
    assert kernel.threads <= limits.MOST_THREADS
    assert kernel.shared_bytes <= target.shared_bytes
    assert 8 * len(kernel.arguments) <= limits.MOST_ARGUMENT_BYTES
    assert kernel.split_k <= (limits.MOST_CLUSTER_BLOCKS if target.has_warpgroups else 1)
    assert target.has_warpgroups or "wgmma" not in kernel.source
    assert target.has_float8 or "Product<e4m3" not in kernel.source
    assert target.resident_blocks(kernel.threads, 32, kernel.shared_bytes) >= 1


@each_family
@pytest.mark.parametrize("name", ["sample", "resnext", "yolo", "llama", "t5"])
def test_the_sample_models_fit(name, capability, monkeypatch):
    model, feeds = BUILDERS[name]()
    planned(capability, monkeypatch, model, feeds[0])


@each_family
def test_every_kind_of_product_fits(capability, monkeypatch):
    for text in (*PRODUCTS.values(), "float[N,4096] x | float[4096,1024] w | y = MatMul(x, w)"):
        planned(capability, monkeypatch, *build(text))


@each_family
def test_the_widest_heads_are_fused(capability, monkeypatch):
    session = planned(capability, monkeypatch, *build(PRODUCTS["attention-wide"]))
    assert "attention" in launch_names(session)


@each_family
def test_batches_are_not_bounded_by_the_grid(capability, monkeypatch):
    session = planned(capability, monkeypatch, *build("float[4096,16,8,16] x, float[16,16,16] k | | y = MatMul(x, k)"))
    assert launch_names(session)[-1] == "product"


# Dense 16-bit TFLOPS with float32 sums, by NVIDIA's data sheets and white papers.
@pytest.mark.parametrize(
    ("capability", "multiprocessors", "clock_mhz", "is_geforce", "published"),
    [
        pytest.param(80, 108, 1410, False, 312, id="A100"),
        pytest.param(86, 72, 1695, False, 125, id="A10"),
        pytest.param(86, 82, 1695, True, 71, id="RTX 3090"),
        pytest.param(89, 58, 2040, False, 121, id="L4"),
        pytest.param(89, 128, 2520, True, 165.2, id="RTX 4090"),
        pytest.param(90, 132, 1830, False, 989.4, id="H100"),
        pytest.param(120, 170, 2407, True, 209.5, id="RTX 5090"),
    ],
)
def test_the_peaks_are_the_published_ones(capability, multiprocessors, clock_mhz, is_geforce, published):
    target = Target(capability, multiprocessors, 0, 0, clock_mhz, is_geforce=is_geforce)
    assert target.flops_per_microsecond("16-bit") / 1e6 == pytest.approx(published, rel=0.01)
