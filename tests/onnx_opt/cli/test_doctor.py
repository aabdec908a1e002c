import pytest

from onnx_opt.doctor.survey import Driver, Gpu, Survey


def test_the_cpu_is_tried_and_the_real_libraries_are_read(cli):
    pytest.importorskip("cuda.pathfinder")
    facts = cli("doctor --device cpu --json").json
    assert [(trial["device"], trial["failure"]) for trial in facts["trials"]] == [("cpu", None)]
    (nvrtc,) = (library for library in facts["libraries"] if library["name"] == "nvrtc")
    assert nvrtc["version"][0] == nvrtc["cuda"] >= 12
    assert 90 in nvrtc["capabilities"]


def test_a_machine_without_a_gpu_is_well_unless_one_is_expected(cli, monkeypatch):
    monkeypatch.setattr("onnx_opt.doctor.survey.survey", lambda: Survey(None, {}, []))
    assert "All is well: models run on cpu" in cli("doctor").out
    assert "no NVIDIA driver" in cli("doctor --device cuda", code=1).out


def test_a_gpu_without_its_packages_gets_the_command(cli, monkeypatch):
    driver = Driver("570.1", (12, 8), [Gpu("H100\x1b[2J", 90, 80 * 10**9)] * 64)
    monkeypatch.setattr("onnx_opt.doctor.survey.survey", lambda: Survey(driver, {}, []))
    printed = cli("doctor --device cuda:63", code=1).out
    assert "pip install " in printed
    assert "cupy-cuda12x" in printed
    assert "a small model fails on cuda:63: UnsupportedError" in printed
    assert "\x1b" not in printed


@pytest.mark.gpu
def test_a_working_gpu_is_found_well(cli):
    assert "All is well: models run on cuda" in cli("doctor").out
