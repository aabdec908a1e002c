"""Wherever its guards hold, every answer of a ShapeEnv is true, and the generated evaluator agrees."""

import random

import pytest

from onnx_opt.rewriter.ir import dims
from onnx_opt.runtime.cuda.ir.evaluation import evaluator
from onnx_opt.runtime.cuda.ir.guards import PinnedError, ShapeEnv
from onnx_opt.runtime.cuda.ir.program import Signature, Variable
from onnx_opt.runtime.cuda.ir.sizes import Point


def random_size(env, variables, rng, depth):
    """A size, and a function that computes it from the variables' values."""
    if not depth:
        at = rng.randrange(3)
        number = rng.randint(-3, 9)
        return (variables[at], lambda values: values[at]) if at < 2 else (number, lambda _: number)
    (a, f), (b, g) = (random_size(env, variables, rng, depth - 1) for _ in range(2))
    k = rng.randint(2, 5)
    return rng.choice(
        [
            lambda: (a + b, lambda v: f(v) + g(v)),
            lambda: (a - k * b, lambda v: f(v) - k * g(v)),
            lambda: (a * b, lambda v: f(v) * g(v)),
            lambda: (a // k, lambda v: f(v) // k),
            lambda: (env.minimum(a, b), lambda v: min(f(v), g(v))),
            lambda: (env.maximum(a, b), lambda v: max(f(v), g(v))),
        ]
    )()


@pytest.mark.parametrize("seed", range(200))
def test_answers_hold_wherever_the_guards_do(seed):
    rng = random.Random(seed)
    env = ShapeEnv()
    variables = [env.variable(dims.named(name), rng.randint(1, 6)) for name in "nm"]
    sizes = []
    answers = []
    for _ in range(3):
        (a, f), (b, g) = (random_size(env, variables, rng, rng.randint(0, 3)) for _ in range(2))
        sizes.append((a, f))
        if rng.random() < 0.5:
            answers.append((env.equal(a, b), lambda v, f=f, g=g: f(v) == g(v)))
        else:
            answers.append((env.at_most(a, b), lambda v, f=f, g=g: f(v) <= g(v)))
    sources = tuple(Variable(each.atom, at, 1) for at, each in enumerate(variables))
    evaluate = evaluator(Signature((), (), sources, tuple(variables), env.guards), [[size for size, _ in sizes]])
    assert evaluate(list(env.hint.variables.values()))
    for values in ([n, m] for n in range(1, 13) for m in range(1, 13)):
        point = Point({each.atom: value for each, value in zip(variables, values, strict=True)})
        if all(guard.holds(point) for guard in env.guards):
            assert [truth(values) for _, truth in answers] == [answer for answer, _ in answers]
            assert evaluate(values) == (tuple(function(values) for _, function in sizes),)
        else:
            assert evaluate(values) is None


def test_only_a_stage_that_may_pin_learns_a_value():
    env = ShapeEnv()
    with pytest.raises(PinnedError):
        env.pin(env.variable(dims.named("n"), 7))
    env = ShapeEnv(may_pin=True)
    assert env.pin(2 * env.variable(dims.named("n"), 7) + 1) == 15
    assert [(guard.low, guard.high) for guard in env.guards] == [(7, 7)]


def test_a_deep_size_stays_computable():
    size = variable = dims.variable("n")
    value = 10**9
    for step in range(60):
        size = dims.minimum((size + step) // 2 + size // 3, size - 1)
        value = min((value + step) // 2 + value // 3, value - 1)
    assert Point({variable.atom: 10**9})(size) == value
