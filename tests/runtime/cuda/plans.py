"""Small models from text, and a look at what a Session has compiled."""

import onnx.parser

from onnx_opt.runtime.cuda.driver.compiler import Compiler


def parse(text, opset=23):
    return onnx.parser.parse_model(f'<ir_version: 11, opset_import: ["": {opset}]>\n{text}')


def programs_of(session):
    return [executable.program for executable in session._engine._plans.executables]


def for_any_size(session):
    """The Session, made to run even its first request through the program for all sizes."""
    session._engine._awaits_first_request = False
    return session


def launches_of(session):
    """Of a Session that has run once, and in one stage: those of each program's last range."""
    program = programs_of(session)[-1]
    assert (program.start, program.cut) == (0, "")
    return [launch for step in program.steps for launch in step.launches[-1]]


def assert_compiles(kernels, capability):
    binaries = Compiler(capability).compile_all(kernels)
    assert len(binaries) == len(kernels) > 0
    assert all(code.startswith(b"\x7fELF") and b".text." + symbol in code for symbol, code in binaries.values())
    return binaries


def launch_names(session):
    return [launch.name for launch in launches_of(session)]
