"""Small models from text, and a look at what a Session has planned."""

import onnx.parser


def parse(text, opset=23):
    return onnx.parser.parse_model(f'<ir_version: 11, opset_import: ["": {opset}]>\n{text}')


def plans_of(session):
    return list(session._engine._workshop.plans.values())


def launch_names(session):
    """Of a Session that has run once, and in one stage."""
    (plan,) = plans_of(session)
    assert not plan.stage.obstacle
    return [step.launch.name for step in plan.stage.steps]
