"""Plants small faults in the sample models, and counts how many `verify` catches with its generated inputs.

    python -m benchmarks.verifier_mutation [--faults 60] [--seed 0] [NAME ...]

Whether a fault changes an output is decided apart from the verifier: ONNX Runtime runs both models on the two feeds
that the model's builder gives, which the verifier never sees. Faults with which the model no longer runs are left out.
"""

import argparse
import copy
from collections import Counter

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

import onnx_opt
from models import BUILDERS

TOLERANCE = 1e-4
COMMUTATIVE = {"Add", "Mul", "And", "Or", "Equal", "Max", "Min"}
LOOKALIKES = {
    "Add": "Sub",
    "Sub": "Add",
    "Mul": "Div",
    "Div": "Mul",
    "Relu": "Abs",
    "Sigmoid": "HardSigmoid",
    "Tanh": "Softsign",
    "Sin": "Cos",
    "Cos": "Sin",
    "Min": "Max",
    "Max": "Min",
    "Less": "LessOrEqual",
    "LessOrEqual": "Less",
    "Greater": "GreaterOrEqual",
    "ReduceMean": "ReduceMax",
    "MaxPool": "AveragePool",
}
OTHER_MODES = {b"nearest": b"linear", b"linear": b"nearest", b"SAME_UPPER": b"SAME_LOWER", b"floor": b"ceil"}


def nodes_of(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from nodes_of(attribute.g)


def pick(rng, items):
    return items[rng.integers(len(items))] if items else None


def change_constant(model, rng):
    """One element: a float moves by a tenth of the tensor's largest, and an integer by one."""
    tensor = pick(rng, list(model.graph.initializer))
    values = numpy_helper.to_array(tensor).copy()
    if not values.size:
        return None
    index = rng.integers(values.size)
    if values.dtype.kind == "f":
        values.flat[index] -= 0.1 * (np.abs(values).max() or 1) * (np.sign(values.flat[index]) or 1)
    else:
        values.flat[index] = values.flat[index] - 1 if values.flat[index] > 0 else values.flat[index] + 1
    tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    reader = next((node.name for node in nodes_of(model.graph) if tensor.name in node.input), "nothing")
    return f"element {index} of {tensor.name} {values.dtype}{list(values.shape)}, which {reader} reads"


def change_attribute(model, rng):
    node = pick(rng, [node for node in nodes_of(model.graph) if node.attribute])
    attribute = pick(rng, list(node.attribute))
    if attribute.type == attribute.FLOAT:
        attribute.f *= 2
    elif attribute.type == attribute.INT:
        attribute.i += -1 if attribute.i > 0 else 1
    elif attribute.type == attribute.INTS and len(set(attribute.ints)) > 1:
        first, second = rng.choice(len(attribute.ints), 2, replace=False)
        attribute.ints[first], attribute.ints[second] = attribute.ints[second], attribute.ints[first]
    elif attribute.type == attribute.INTS:
        attribute.ints[rng.integers(len(attribute.ints))] += 1
    elif attribute.s in OTHER_MODES:
        attribute.s = OTHER_MODES[attribute.s]
    else:
        return None
    return f"{attribute.name} of {node.name}"


def swap_operands(model, rng):
    node = pick(rng, [n for n in nodes_of(model.graph) if len(n.input) > 1 and n.op_type not in COMMUTATIVE])
    first, second = rng.choice(len(node.input), 2, replace=False)
    node.input[first], node.input[second] = node.input[second], node.input[first]
    return f"inputs {first} and {second} of {node.name}"


def change_operator(model, rng):
    if node := pick(rng, [node for node in nodes_of(model.graph) if node.op_type in LOOKALIKES]):
        node.op_type = LOOKALIKES[node.op_type]
        return f"{node.name} as {node.op_type}"
    return None


KINDS = {"constant": change_constant, "attribute": change_attribute, "swap": swap_operands, "operator": change_operator}


def outputs(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, enable_fallback=0)
    return [array for feed in feeds for array in session.run(None, feed)]


def change(actual, expected):
    """The largest difference, relative to its output's largest magnitude."""
    largest = 0.0
    for got, want in zip(actual, expected, strict=True):
        if got.shape != want.shape or (want.dtype.kind != "f" and (got != want).any()):
            return np.inf
        if want.dtype.kind == "f" and want.size:
            error = np.abs(got - want).max() / (np.abs(want).max() or 1)
            largest = max(largest, np.inf if np.isnan(error) else error)
    return largest


def mutants(name, count, seed):
    """Distinct mutants that run, each with its kind, its description and how far it moves the outputs."""
    model, feeds = BUILDERS[name]()
    expected = outputs(model, feeds)
    rng = np.random.default_rng(seed)
    seen = set()
    found = 0
    for attempt in range(20 * count):
        kind = list(KINDS)[attempt % len(KINDS)]
        mutant = copy.deepcopy(model)
        description = KINDS[kind](mutant, rng)
        if description is None or description in seen or mutant == model:
            continue
        seen.add(description)
        try:
            onnx.checker.check_model(mutant, full_check=True)
            moved = change(outputs(mutant, feeds), expected)
        except Exception:  # ONNX Runtime's errors share no narrower base
            continue
        yield model, mutant, kind, description, moved
        found += 1
        if found == count:
            return


def verdict(model, mutant):
    try:
        onnx_opt.verify(model, mutant)
    except onnx_opt.MismatchError:
        return "mismatch"
    except onnx_opt.NotVerifiedError:
        return "not verified"
    return "verified"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", default=list(BUILDERS))
    parser.add_argument("--faults", type=int, default=60, help="for each model")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    onnxruntime.set_default_logger_severity(4)
    counts = Counter()
    for name in arguments.names:
        for model, mutant, kind, description, moved in mutants(name, arguments.faults, arguments.seed):
            effect = "past the tolerance" if moved > TOLERANCE else "within it" if moved else "not at all"
            outcome = verdict(model, mutant)
            counts[effect, "all", outcome] += 1
            counts[effect, kind, outcome] += 1
            if moved and outcome != "mismatch":
                print(f"{name}: {kind}, {description}: moves an output by {moved:.1e}, {outcome}", flush=True)
    print(f"\n{'Moves an output':20}{'Fault':11}{'Mismatch':>9}{'Not verified':>14}{'Verified':>10}")
    for effect in "past the tolerance", "within it", "not at all":
        for kind in ("all", *KINDS):
            caught, doubted, missed = (counts[effect, kind, each] for each in ("mismatch", "not verified", "verified"))
            print(f"{effect:20}{kind:11}{caught:9}{doubted:14}{missed:10}")


if __name__ == "__main__":
    main()
