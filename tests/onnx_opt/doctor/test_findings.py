"""The doctor's verdict on installations as people have them."""

import ctypes
import shutil
import subprocess
from dataclasses import replace

import pytest

from onnx_opt.doctor import survey
from onnx_opt.doctor.findings import Findings, examine, requirements
from onnx_opt.doctor.survey import Driver, Gpu, Library, Survey

H100 = Gpu("H100", 90, 80 * 10**9)
FAKE_DRIVER = """
#include <string.h>
extern "C" {
int cuInit(unsigned) { return 0; }
int cuDriverGetVersion(int *v) { *v = 12080; return 0; }
int cuDeviceGetCount(int *n) { *n = 1; return 0; }
int cuDeviceGet(int *d, int i) { *d = i; return 0; }
int cuDeviceGetName(char *s, int, int) { strcpy(s, "H100"); return 0; }
int cuDeviceTotalMem_v2(size_t *n, int) { *n = 80000000000; return 0; }
int cuDeviceGetAttribute(int *v, int which, int) { *v = which == 75 ? 9 : 0; return 0; }
int nvmlInit_v2() { return 0; }
int nvmlSystemGetDriverVersion(char *s, unsigned) { strcpy(s, "570.1"); return 0; }
}"""


def machine(cuda=13, *, driver=(13, 0), gpu=H100, add=(), remove=(), **libraries):
    packages = {
        "cuda-bindings": f"{cuda}.9.0",
        f"cupy-cuda{cuda}x": "14.0.1",
        f"nvidia-cudnn-cu{cuda}": "9.20.0.48",
        "nvidia-cudnn-frontend": "1.18.0",
        "nvmath-python": "1.1.0",
    } | dict(add)
    found = [
        replace(Library(name, f"/lib/{name}", (9 if name == "cudnn" else cuda, 0), cuda), **libraries.get(name, {}))
        for name in ("cudart", "nvrtc", "cublasLt", "cudnn")
    ]
    return Survey(Driver("1", driver, [gpu]), {name: packages[name] for name in packages.keys() - set(remove)}, found)


def install(cuda, flag=""):
    return f"pip install {flag}" + " ".join(f'"{each}"' for each in requirements(cuda))


@pytest.mark.parametrize(
    "found",
    [
        machine(),
        machine(12),
        machine(12, driver=(12, 4)),
        machine(add={"cupy": "14.0.0"}, remove=["cupy-cuda13x", "nvidia-cudnn-cu13"]),
    ],
)
def test_a_sound_installation_has_no_findings(found):
    assert examine(found) == Findings([], [])


def test_the_requirements_are_those_of_the_extra():
    assert any(each.startswith("cupy-cuda12x[ctk]") for each in requirements(12))
    assert not any("cu13" in each for each in requirements(12))


@pytest.mark.parametrize(
    ("found", "problem", "commands"),
    [
        (
            machine(driver=(12, 8)),
            "cupy-cuda13x needs a driver for CUDA 13, but this one supports up to 12.8",
            ["pip uninstall -y cupy-cuda13x nvidia-cudnn-cu13", install(12)],
        ),
        (
            machine(add={"cupy-cuda12x": "14.0.1"}),
            "cupy-cuda12x conflicts",
            ["pip uninstall -y cupy-cuda12x cupy-cuda13x", install(13)],
        ),
        (
            machine(add={"torch": "2.8", "nvidia-cudnn-cu12": "9.10.2"}, remove=["nvidia-cudnn-cu13"]),
            "cupy-cuda13x conflicts with the packages for CUDA 12",
            ["pip uninstall -y cupy-cuda13x", install(12)],
        ),
        (machine(add={"cuda-bindings": "12.9.0"}), "cuda-bindings is 12.9.0", [install(13)]),
        (machine(add={"nvidia-cudnn-frontend": "1.19.1"}), "nvidia-cudnn-frontend is 1.19.1", [install(13)]),
        (machine(remove=["cupy-cuda13x"]), "not installed: cupy-cuda13x", [install(13)]),
        (machine(cudnn={"cuda": 12}), "cudnn 9.0 at /lib/cudnn is for CUDA 12, not 13", [install(13, "--upgrade ")]),
        (machine(cudnn={"version": (8, 9)}), "older than version 9", [install(13, "--upgrade ")]),
        (machine(cublasLt={"path": None}), "libraries not found: cublasLt", [install(13, "--upgrade ")]),
        (
            machine(nvrtc={"path": None, "error": "bad ELF"}),
            "nvrtc does not load (bad ELF)",
            [install(13, "--upgrade ")],
        ),
        (
            machine(12, nvrtc={"capabilities": [80]}),
            "cannot compile for compute capability 9.0",
            [install(12, "--upgrade ")],
        ),
        (machine(driver=(11, 8)), "update it", []),
        (machine(gpu=Gpu("T4", 75, 1)), "T4 has compute capability 7.5", []),
        (replace(machine(), driver=None), "no NVIDIA driver", []),
        (replace(machine(), driver=Driver("1", (13, 0), [], "CUDA_ERROR_NO_DEVICE")), "CUDA_VISIBLE_DEVICES", []),
    ],
)
def test_each_fault_is_named_with_its_remedy(found, problem, commands):
    findings = examine(replace(found, packages=dict(sorted(found.packages.items()))))
    assert problem in "\n".join(findings.problems)
    assert findings.commands == commands


@pytest.mark.skipif(not shutil.which("g++"), reason="the stand-in driver needs g++")
def test_the_driver_is_read_through_its_c_interface(tmp_path, monkeypatch):
    command = ["g++", "-shared", "-fPIC", "-x", "c++", "-", "-o", tmp_path / "driver.so"]
    subprocess.run(command, input=FAKE_DRIVER, text=True, check=True)
    library = ctypes.CDLL(str(tmp_path / "driver.so"))
    monkeypatch.setattr(ctypes, "CDLL", lambda name: library)
    assert survey._driver() == Driver("570.1", (12, 8), [H100])
