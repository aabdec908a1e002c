"""What is wrong with an installation, and the commands that would mend it."""

from __future__ import annotations

import operator
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import metadata

from onnx_opt.doctor.survey import Driver, Library, Survey

_CUDA_VERSIONS = (12, 13)
_OLDEST_CAPABILITY = 80
_COMPARISONS = {">=": operator.ge, "<": operator.lt}
_DRIVER_HINTS = {
    "CUDA_ERROR_NO_DEVICE": "check CUDA_VISIBLE_DEVICES, and start a container with `--gpus all`",
    "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH": "its kernel module is from before an update; restart the machine",
    "CUDA_ERROR_STUB_LIBRARY": "take the toolkit's `stubs` folder out of LD_LIBRARY_PATH",
}


@dataclass(frozen=True)
class Findings:
    problems: list[str]
    commands: list[str]
    """To be run in this order. Empty where pip cannot help."""


def examine(survey: Survey, index: int = 0) -> Findings:
    """What keeps GPU `index` from running models."""
    if problem := _machine_problem(survey.driver, index):
        return Findings([problem], [])
    assert survey.driver
    cuda = _choose_cuda(survey, survey.driver)
    wanted = requirements(cuda)
    rivals = _rivals(survey, cuda)
    of_packages = list(_package_problems(survey, wanted, rivals, cuda))
    of_libraries = list(_library_problems(survey, survey.driver.gpus[index].capability, cuda))
    if not of_packages and not of_libraries:
        return Findings([], [])
    # Rivals write to the same files, so removing one breaks the other, which must then be installed afresh.
    damaged = [name for name in map(_name, wanted) if name in survey.packages and _family(name) in map(_family, rivals)]
    commands = [f"pip uninstall -y {' '.join([*rivals, *damaged])}"] if rivals else []
    if "cupy" in survey.packages and "cupy" not in rivals:
        wanted = [requirement for requirement in wanted if _family(_name(requirement)) != "cupy"]
    install = " ".join(f'"{requirement}"' for requirement in wanted or [f".[cuda{cuda}]"])
    # Other packages may pin these, so an upgrade is asked for only where nothing less would change anything.
    commands.append(f"pip install {install}" if of_packages else f"pip install --upgrade {install}")
    return Findings(of_packages + of_libraries, commands)


def requirements(cuda: int) -> list[str]:
    """What onnx-opt's extra for this CUDA installs, by its own metadata. A clone that is not installed has none."""
    installed = next(iter(metadata.distributions(name="onnx-opt")), None)
    entries = (entry.partition(";") for entry in (installed and installed.requires) or ())
    return [requirement.strip() for requirement, _, marker in entries if f'"cuda{cuda}"' in marker.replace("'", '"')]


def version_text(version: Sequence[int]) -> str:
    return ".".join(map(str, version))


def _machine_problem(driver: Driver | None, index: int) -> str | None:
    if driver is None:
        return "there is no NVIDIA driver (libcuda.so.1); install one, and start a container with `--gpus all`"
    if driver.error:
        return f"the driver reports {driver.error}; {_DRIVER_HINTS.get(driver.error, 'see what `nvidia-smi` says')}"
    if driver.cuda[0] < _CUDA_VERSIONS[0]:
        return f"the driver supports CUDA up to {version_text(driver.cuda)}; update it to one for CUDA 12 or later"
    if index >= len(driver.gpus):
        return f"there is no GPU {index}; the driver finds {len(driver.gpus)}"
    gpu = driver.gpus[index]
    if gpu.capability < _OLDEST_CAPABILITY:
        return f"{gpu.name} has compute capability {gpu.capability / 10}, and 8.0 is the least; use the device cpu"
    return None


def _choose_cuda(survey: Survey, driver: Driver) -> int:
    """Of those that the driver supports, the one that changes least. PyTorch's cuDNN has to stay, so it counts most."""
    possible = [cuda for cuda in reversed(_CUDA_VERSIONS) if cuda <= driver.cuda[0]]
    patterns = ["cupy-cuda{}x", "nvidia-cudnn-cu{}"]
    if "torch" in survey.packages:
        patterns.reverse()
    for pattern in patterns:
        present = [cuda for cuda in possible if pattern.format(cuda) in survey.packages]
        if len(present) == 1:
            return present[0]
    return possible[0]


def _rivals(survey: Survey, cuda: int) -> list[str]:
    """Builds of CuPy and cuDNN for another CUDA."""
    own = f"cupy-cuda{cuda}x", f"nvidia-cudnn-cu{cuda}"
    rivals = [name for name in survey.packages if _family(name) and name not in own]
    # Conda and builds from source name it plainly. That is a rival only beside a wheel.
    if not any(name.startswith("cupy-") for name in survey.packages):
        return [name for name in rivals if name != "cupy"]
    return rivals


def _family(name: str) -> str | None:
    found = re.fullmatch(r"(cupy)(-cuda\w+)?|(nvidia-cudnn)-cu\d+", name)
    return found and (found[1] or found[3])


def _package_problems(survey: Survey, wanted: list[str], rivals: list[str], cuda: int) -> Iterator[str]:
    assert survey.driver
    for name in rivals:
        built_for = re.search(r"(\d\d)x?$", name)
        if built_for and int(built_for[1]) > survey.driver.cuda[0]:
            newest = version_text(survey.driver.cuda)
            yield f"{name} needs a driver for CUDA {built_for[1]}, but this one supports up to {newest}"
        else:
            yield f"{name} conflicts with the packages for CUDA {cuda}"
    missing = []
    for requirement in wanted:
        name = _name(requirement)
        family = _family(name)
        version = survey.packages.get(name) or (survey.packages.get("cupy") if family == "cupy" else None)
        if version is None and family != "nvidia-cudnn":  # the system's own cuDNN will do, and is checked below
            missing.append(name)
        elif version is not None and not _satisfies(version, requirement):
            yield f"{name} is {version}, but CUDA {cuda} needs {requirement}"
    if missing:
        yield f"not installed: {', '.join(missing)}"


def _library_problems(survey: Survey, capability: int, cuda: int) -> Iterator[str]:
    if absent := [library.name for library in survey.libraries if not library.path and not library.error]:
        yield f"libraries not found: {', '.join(absent)}"
    for library in survey.libraries:
        if library.error:
            yield f"{library.name} does not load ({library.error})"
        elif library.path and library.cuda != cuda:
            yield f"{_label(library)} is for CUDA {library.cuda}, not {cuda}"
        elif library.capabilities and capability not in library.capabilities:
            yield f"{_label(library)} cannot compile for compute capability {capability / 10}"
        elif library.name == "cudnn" and library.path and library.version < (9,):
            yield f"{_label(library)} is older than version 9"


def _label(library: Library) -> str:
    return " ".join(filter(None, [library.name, version_text(library.version), f"at {library.path}"]))


def _name(requirement: str) -> str:
    return re.split(r"[\[<>= ]", requirement)[0]


def _satisfies(version: str, requirement: str) -> bool:
    bounds = re.findall(r"(>=|<)\s*([0-9.]+)", requirement)
    return all(_COMPARISONS[sign](_numbers(version), _numbers(bound)) for sign, bound in bounds)


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]
