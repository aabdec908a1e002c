"""Random networks of layers that are wide enough for vector loads and tensor cores, in mixed layouts."""

import math

import numpy as np
from onnx import TensorProto, helper

from tests.passes.simplify import graph_moves as moves
from tests.passes.simplify.graph_builder import RUNS, Builder
from tests.passes.simplify.graph_moves import replaced

WIDTHS = [8, 8, 16, 16, 24, 32, 40, 3, 5, 12, 21, 1]
LARGEST = 12000


def random_network(seed):
    """A model and its feeds: two with ordinary sizes, one with sizes of 1, and one with a size of 0."""
    b = Builder(np.random.default_rng(seed), 23)
    sizes = {"N": [2, 3, 1, b.choice([0, 2])], "H": [8, 5, 1, 6], "W": [b.choice([6, 16]), 7, b.choice([1, 4]), 2]}
    sizes["L"] = [b.choice([8, 16, 40]), b.choice([5, 35, 67]), 1, b.choice([0, 2])]
    channels = b.choice(WIDTHS)
    declared = b.choice([["N", channels, "H", "W"], ["N", "L", channels], ["L", channels], ["N", channels, "L"]])
    if b.chance(0.35):
        declared = [sizes[size][seed % 2] if size in sizes and b.chance(0.8) else size for size in declared]
    for _ in range(b.choice([1, 2])):
        b.value(b.name(), zip(*(sizes.get(size, [size] * RUNS) for size in declared), strict=True))
    inputs = [helper.make_tensor_value_info(x.name, TensorProto.FLOAT, declared) for x in b.values]
    feeds = [{x.name: b.numbers(*x.shapes[run]) for x in b.values} for run in range(RUNS)]
    scaled(b, b.values[-1])
    for _ in range(b.rng.integers(4, 16)):
        x = b.values[-1] if b.chance(0.8) else b.choice(b.values)
        layer, least_rank, most_rank = b.choice(LAYERS if b.chance(0.7) else moves.MOVES)
        if least_rank <= x.rank <= most_rank and max(map(math.prod, x.shapes)) < LARGEST:
            layer(b, x)
    read = {name for node in b.nodes for name in node.input}
    results = [x for x in b.values[len(inputs) :] if x is b.values[-1] or b.chance(0.08 if x.name in read else 0.8)]
    feeds = [feed for run, feed in enumerate(feeds) if run not in b.undefined_runs]
    return helper.make_model(b.graph(inputs, results), opset_imports=[helper.make_opsetid("", 23)]), feeds


def weights(b, *shape, inner=1):
    """They do not draw on the builder's generator, so that blocks of one structure get different ones."""
    return (np.random.default_rng(len(b.nodes)).standard_normal(shape) / math.sqrt(inner)).astype(np.float32)


def scaled(b, x):
    b.like(x, b.op("Mul", x, np.float32(b.choice([1, 0.5]))))


def activation(b, x):
    op = b.choice(["Relu", "Relu", "Gelu", "Sigmoid", "HardSwish", "LeakyRelu", "Softplus", "Erf", "Tanh"])
    name = b.op(op, x)
    b.like(x, b.op("Mul", x, name) if op == "Sigmoid" else name, exact=False)


def residual(b, x):
    y = b.choice(y for y in b.values if y.shapes == x.shapes)
    b.like(x, b.op(b.choice(["Add", "Add", "Mul", "Sub"]), *(x, y)[:: b.choice([1, -1])]), exact=False)


def dense(b, x):
    if inner := x.fixed(-1):
        width = b.choice([inner, *WIDTHS])
        name = b.op("MatMul", x, weights(b, inner, width, inner=inner))
        name = b.op("Add", name, weights(b, width)) if b.chance(0.6) else name
        b.value(name, [(*shape[:-1], width) for shape in x.shapes], exact=False)


def gram(b, x):
    """A product of two activations."""
    y = b.choice(y for y in b.values if y.shapes == x.shapes)
    turned, first = b.op("Transpose", y, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2]), b.chance(0.5)
    sides = [shape[-1 if first else -2] for shape in x.shapes]
    name = b.op("Mul", b.op("MatMul", *((turned, x) if first else (x, turned))), np.float32(1 / 16))
    b.value(name, [(*shape[:-2], side, side) for shape, side in zip(x.shapes, sides, strict=True)], exact=False)


def window(b, x):
    """A window's attributes, and the sizes that it gives. It fits even a side of 1."""
    rank = x.rank - 2
    kernel, strides = ([b.choice(options) for _ in range(rank)] for options in ([1, 2, 3, 3], [1, 1, 2]))
    if b.chance(0.25):
        kernel, strides = [1] * rank, [1] * rank
    before = [b.axis(cells) for cells in kernel]
    after = [b.choice([cells - 1 - pad, cells - 1]) for cells, pad in zip(kernel, before, strict=True)]
    axes = list(zip(kernel, strides, before, after, strict=True))
    sides = [[(n + p + q - k) // s + 1 for n, (k, s, p, q) in zip(shape[2:], axes, strict=True)] for shape in x.shapes]
    return {"kernel_shape": kernel, "strides": strides, "pads": before + after}, sides


def has_pixels(x):
    return x.fixed(1) and all(min(shape[2:]) for shape in x.shapes)


def convolution(b, x):
    if not has_pixels(x):
        return
    channels, (options, sides) = x.fixed(1), window(b, x)
    groups = b.choice([1, 1, 1, channels, math.gcd(channels, 2)])
    filters = groups * b.choice([1, 1, 2] if groups == channels > 1 else [channels // groups, *WIDTHS])
    shape = (filters, channels // groups, *options["kernel_shape"])
    if x.exact and b.chance(0.4):
        w, zero = b.rng.integers(-9, 9, shape).astype(np.int8), np.uint8(b.choice([0, 100]))
        levels = b.op("QuantizeLinear", x, np.float32(0.5), zero)
        sums = b.op("Cast", b.op("ConvInteger", levels, w, zero, group=groups, **options), to=TensorProto.FLOAT)
        name = b.op("Mul", sums, np.float32(1 / 64))
    else:
        inputs = [weights(b, *shape, inner=math.prod(shape[1:])), *[weights(b, filters)] * b.chance(0.6)]
        name = b.op("Conv", x, *inputs, group=groups, **options)
    b.value(name, [(shape[0], filters, *side) for shape, side in zip(x.shapes, sides, strict=True)], exact=False)


def upsample(b, x):
    if not has_pixels(x):
        return
    rank, filters = x.rank - 2, b.choice(WIDTHS)
    if b.chance(0.5):
        filters, scales = x.fixed(1), np.array([1, 1, *[2] * rank], np.float32)
        name = b.op("Resize", x, "", scales, mode=b.choice(["nearest", "linear"]))
    else:
        pad = b.axis(2)
        w = weights(b, x.fixed(1), filters, *[2 + 2 * pad] * rank, inner=x.fixed(1))
        name = b.op("ConvTranspose", x, w, strides=[2] * rank, pads=[pad] * 2 * rank)
    b.value(name, [(shape[0], filters, *(2 * side for side in shape[2:])) for shape in x.shapes], exact=False)


def pool(b, x):
    if not has_pixels(x):
        return
    op, (options, sides) = b.choice(["MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool"]), window(b, x)
    if op.startswith("Global"):
        options, sides = {}, [[1] * (x.rank - 2)] * RUNS
    shapes = [(*shape[:2], *side) for shape, side in zip(x.shapes, sides, strict=True)]
    y = b.value(b.op(op, x, **options), shapes, exact=False)
    if not options and b.chance(0.6):
        b.like(x, b.op("Mul", x, b.op("Sigmoid", y)), exact=False)


def normalization(b, x):
    op = b.choice(["LayerNormalization", "RMSNormalization", "InstanceNormalization", "Softmax", "LogSoftmax"])
    if op.endswith("max"):
        b.like(x, b.op(op, x, axis=b.axis(x.rank)), exact=False)
    elif op == "InstanceNormalization":
        if x.rank > 2 and has_pixels(x):
            b.like(x, b.op(op, x, weights(b, x.fixed(1)), weights(b, x.fixed(1)), epsilon=0.5), exact=False)
    elif x.fixed(-1):
        b.like(x, b.op(op, x, weights(b, x.fixed(-1)), epsilon=0.5), exact=False)


def reduction(b, x):
    axes, keep = sorted({b.axis(x.rank) for _ in range(b.choice([1, 1, 2, 4]))}), b.chance(0.6)
    if not all(shape[axis] for shape in x.shapes for axis in axes):
        return
    name = b.op(b.choice(["ReduceMean", "ReduceMean", "ReduceMax", "ReduceL2"]), x, axes, keepdims=int(keep))
    shapes = [[1 if at in axes else n for at, n in enumerate(shape) if keep or at not in axes] for shape in x.shapes]
    y = b.value(name, shapes, exact=False)
    if keep and b.chance(0.6):
        b.like(x, b.op("Sub", x, y), exact=False)


def attention(b, x):
    if not (inner := x.fixed(-1)) or not min(x.sizes(1)):
        return
    heads, size = b.choice([1, 2]), b.choice([8, 16, 24, 6])
    shared = b.choice([1, heads])
    operands = [b.op("MatMul", x, weights(b, inner, n * size, inner=inner)) for n in (heads, shared, shared)]
    if b.chance(0.4):
        positions = b.op("Range", 0, b.scalar_size(x, 1), 1)
        seen = b.op("Less", b.op("Abs", b.op("Sub", positions, b.unsqueeze(positions, [1]))), 3)
        operands.append(b.op("Where", seen, np.float32(0), np.finfo("f").min) if b.chance(0.5) else seen)
    name = b.op("Attention", *operands, q_num_heads=heads, kv_num_heads=shared, is_causal=b.axis(2))
    b.value(name, [(*shape[:2], heads * size) for shape in x.shapes], exact=False)


def join(b, x):
    axis = b.choice([1, -1, b.axis(x.rank)]) % x.rank
    rest = replaced(x, axis, [0] * RUNS)
    fitting = [y for y in b.values if y.rank == x.rank and replaced(y, axis, [0] * RUNS) == rest]
    parts = [*fitting[-b.choice([1, 2, 3, 5]) :], *[b.choice(fitting)] * b.chance(0.3)][:: b.choice([1, 1, -1])]
    sizes = map(sum, zip(*(y.sizes(axis) for y in parts), strict=True))
    b.value(b.op("Concat", *parts, axis=axis), replaced(x, axis, list(sizes)), *parts)


def tokens(b, x):
    """An image as a sequence."""
    if has_pixels(x):
        flat = b.op("Reshape", x, b.op("Concat", b.size(x, 0), b.size(x, 1), pixels(b, x), axis=0), allowzero=1)
        b.value(b.op("Transpose", flat, perm=[0, 2, 1]), [(n, h * w, c) for n, c, h, w in x.shapes], x)


def pixels(b, x):
    return b.op("Mul", b.size(x, 2), b.size(x, 3))


def running_sum(b, x):
    name = b.op("CumSum", x, b.axis(x.rank), exclusive=b.axis(2), reverse=b.axis(2))
    b.like(x, b.op("Mul", name, np.float32(0.25)))


def blocks(b, x):
    """The same few layers, several times."""
    outer, seed = b.rng, b.rng.integers(2**32)
    for _ in range(4):
        b.rng, first = np.random.default_rng(seed), x
        for _ in range(b.choice([1, 2, 3])):
            options = [activation, dense, dense, normalization, convolution, *[attention] * (x.rank == 3)]
            count = len(b.values)
            b.choice(options if x.rank > 2 else options[:4])(b, x)
            x = b.values[-1] if len(b.values) > count else x
        if x.shapes == first.shapes:
            x = b.like(x, b.op("Add", x, first), exact=False)
        x = b.like(x, b.op("Mul", x, b.op("Sigmoid", x)), exact=False)
    b.rng = outer


LAYERS = [
    *[(activation, 0, 5), (residual, 0, 5), (dense, 1, 5), (convolution, 3, 5), (join, 2, 5)] * 4,
    *[(normalization, 1, 5), (reduction, 1, 5), (pool, 3, 5), (moves.transpose, 2, 5), (attention, 3, 3)] * 2,
    *[(blocks, 2, 4)] * 2,
    *[(gram, 2, 4), (upsample, 3, 4), (tokens, 4, 4), (running_sum, 1, 5), (moves.split, 1, 5), (moves.slices, 1, 5)],
]
