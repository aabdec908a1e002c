"""`onnx-opt doctor`."""

from __future__ import annotations

import platform
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from onnx_opt.cli import arguments
from onnx_opt.cli.terminal import ExitCode, print_json, print_table, progress, say, size_text

if TYPE_CHECKING:
    from onnx_opt.doctor.survey import Survey
    from onnx_opt.doctor.trial import Trial


def doctor(
    device: Annotated[
        str | None,
        typer.Option(metavar="cpu|cuda", help="What must work. Default: the GPU, if there is a driver or CuPy."),
    ] = None,
    as_json: arguments.Json = False,
) -> None:
    """Check the driver, the GPU and the CUDA libraries, run a small model, and say how to mend what is wrong.

    Exits with 1 if the device cannot run models.

    \b
    Examples:
      onnx-opt doctor
      onnx-opt doctor --device cuda:1 --json
    """
    from onnx_opt.doctor.findings import Findings, examine
    from onnx_opt.doctor.survey import survey
    from onnx_opt.doctor.trial import try_device
    from onnx_opt.sessions.choices import check_choices

    check_choices("cpu" if device is None else device, None)
    with progress("Examining"):
        found = survey()
        expects_gpu = found.driver is not None or any(name.startswith("cupy") for name in found.packages)
        device = device or ("cuda" if expects_gpu else "cpu")
        findings = Findings([], []) if device == "cpu" else examine(found, int(device.partition(":")[2] or 0))
        trials = [try_device("cpu")]
        if device != "cpu" and found.driver and found.driver.gpus:
            trials.append(try_device(device))
    problems = findings.problems + [f"a small model fails on {t.device}: {t.failure}" for t in trials if t.failure]
    if as_json:
        facts = {"device": device, **asdict(found), "trials": [asdict(trial) for trial in trials]}
        print_json(facts | {"problems": problems, "commands": findings.commands})
    else:
        _print_facts(found, trials)
        _print_advice(device, problems, findings.commands, has_driver=found.driver is not None)
    if problems:
        raise typer.Exit(ExitCode.FAILED)


def _print_facts(found: Survey, trials: list[Trial]) -> None:
    from onnx_opt.doctor.findings import version_text

    rows = [("Python", f"{platform.python_version()}, on {platform.system()} {platform.machine()}")]
    if driver := found.driver:
        rows.append(("Driver", f"{driver.version or 'found'}, for CUDA up to {version_text(driver.cuda)}"))
        for index, gpu in enumerate(driver.gpus):
            facts = f"{gpu.name}, compute capability {gpu.capability / 10}, {size_text(gpu.memory)}"
            rows.append((f"GPU {index}", facts))
    else:
        rows.append(("Driver", "not found"))
    for library in found.libraries:
        if library.path:
            rows.append(
                (library.name, f"{version_text(library.version)} for CUDA {library.cuda}, {library.path}".strip())
            )
        else:
            rows.append((library.name, "does not load" if library.error else "not found"))
    rows += found.packages.items()
    for trial in trials:
        rows.append((f"A model on {trial.device}", "fails" if trial.failure else f"right, in {trial.seconds:.1f} s"))
    print_table(("Part", "Found"), rows)


def _print_advice(device: str, problems: list[str], commands: list[str], *, has_driver: bool) -> None:
    for problem in problems:
        say(f"Problem: {problem}.")
    if commands:
        say("To mend it, run:")
    for command in commands:
        say(f"  {command}")
    if not problems:
        say(f"All is well: models run on {device}.")
    if not problems and not has_driver:
        say('A GPU needs NVIDIA\'s driver, and then `pip install ".[cuda13]"` (or cuda12) in a clone of onnx-opt.')
