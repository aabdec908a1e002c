"""The steps from which random graphs grow. Each adds nodes that read `x`, or does nothing if they would not fit."""

import math

import numpy as np
from onnx import TensorProto, helper

from tests.passes.simplify.graph_builder import Builder

MOVES = []
END = 2**63 - 1


def move(weight, least_rank=0, most_rank=5):
    def register(function):
        MOVES.extend([(function, least_rank, most_rank)] * weight)
        return function

    return register


def grow(b, steps):
    for _ in range(steps):
        x = b.values[-1] if b.chance(0.75) else b.choice(b.values)
        function, least_rank, most_rank = b.choice(MOVES)
        if least_rank <= x.rank <= most_rank and max(map(math.prod, x.shapes)) < 3000:
            function(b, x)


def broadcast(*shape_lists):
    try:
        return [np.broadcast_shapes(*shapes) for shapes in zip(*shape_lists, strict=True)]
    except ValueError:
        return None


def replaced(x, axis, sizes):
    return [(*shape[:axis], size, *shape[axis + 1 :]) for shape, size in zip(x.shapes, sizes, strict=True)]


def channel_constant(b, x):
    """A constant that broadcasts against `x`: neutral or not, along one axis or none, or widening it."""
    shape = [1] * int(b.rng.integers(x.rank + 2 if x.rank < 5 else 5))
    if shape and len(shape) <= x.rank and (size := x.fixed(-len(shape))):
        shape[0] = size if size > 1 or b.chance(0.8) else 2
    return np.full(shape, b.choice([0, 1]), np.float32) if b.chance(0.25) else b.numbers(*shape)


@move(3)
def unary(b, x):
    op = b.choice(["Relu", "Neg", "Abs", "Identity", "Dropout", "Tanh", "Sigmoid", "Sum", *["Floor"] * x.exact])
    b.like(x, b.op(op, x), exact=op not in ("Tanh", "Sigmoid"))


@move(6)
def with_constant(b, x):
    op, constant = b.choice(["Add", "Add", "Mul", "Mul", "Sub", "Div"]), channel_constant(b, x)
    inputs = (x, np.where(constant < 1, 2, 1).astype("f")) if op == "Div" else (x, constant)[:: b.choice([1, -1])]
    b.value(b.op(op, *inputs), broadcast(x.shapes, [constant.shape] * len(x.shapes)), x)


@move(4)
def binary(b, x):
    y = b.choice(y for y in b.values if broadcast(x.shapes, y.shapes))
    b.value(b.op(b.choice(["Add", "Sub", "Mul", "Max"]), x, y), broadcast(x.shapes, y.shapes), x, y)


@move(2)
def where(b, x):
    y = b.choice(y for y in b.values if broadcast(x.shapes, y.shapes))
    if x.exact:
        condition = b.op("Less", x, b.numbers())
        condition = b.op("Not", condition) if b.chance(0.4) else condition
        condition = b.op(b.choice(["And", "Or"]), condition, np.bool_(b.chance(0.5))) if b.chance(0.4) else condition
    else:
        condition = np.bool_(b.chance(0.5))
    b.value(b.op("Where", condition, x, y), broadcast(x.shapes, y.shapes), x, y)


@move(2)
def casts(b, x):
    types = [TensorProto.FLOAT, TensorProto.DOUBLE]
    types += [TensorProto.FLOAT16, TensorProto.INT32, TensorProto.INT64, TensorProto.BOOL] * x.exact
    name = x
    for _ in range(b.rng.integers(3)):
        name = b.op("Cast", name, to=b.choice(types))
    b.like(x, b.op("Cast", name, to=TensorProto.FLOAT))


@move(6, 2)
def transpose(b, x):
    perm = b.rng.permutation(x.rank).tolist()
    y = b.value(b.op("Transpose", x, perm=perm), [[shape[axis] for axis in perm] for shape in x.shapes], x)
    if b.chance(0.4):
        for _ in range(b.rng.integers(3)):
            b.choice([unary, with_constant, binary, pad, concat])(b, b.values[-1])
        if (z := b.values[-1]).rank == y.rank:
            back = np.argsort(perm).tolist()
            b.value(b.op("Transpose", z, perm=back), [[shape[axis] for axis in back] for shape in z.shapes], z)


@move(7, 1, 4)
def reshape(b, x):
    """Joins, divides, swaps or keeps axes. The target is computed, and may hold a 0 or a -1."""
    entries = [(b.size(x, axis), x.sizes(axis), axis) for axis in range(x.rank)]
    at, kind = b.axis(x.rank), b.choice(["join", "join", "divide", "divide", "swap", "one", "same"])
    if kind == "join" and at:
        (left, sizes, _), (right, others, _) = entries[at - 1 : at + 1]
        entries[at - 1 : at + 1] = [(b.op("Mul", left, right), tuple(np.multiply(sizes, others).tolist()), None)]
    elif kind == "divide" and all(size % 2 == 0 for size in x.sizes(at)):
        half = (b.op("Div", entries[at][0], [2]), tuple(size // 2 for size in x.sizes(at)), None)
        entries[at : at + 1] = [half, ([2], (2,) * len(x.shapes), None)][:: b.choice([1, -1])]
    elif kind == "swap" and b.opset >= 14:
        entries[at], entries[0] = entries[0], entries[at]
    elif kind == "one":
        entries.insert(at, ([1], (1,) * len(x.shapes), None))
    parts = [entry[0] for entry in entries]
    literal_zeros = b.opset >= 14 and (kind == "swap" or b.chance(0.3))
    if not literal_zeros:
        parts = [[0] if entries[axis][2] == axis and b.chance(0.4) else part for axis, part in enumerate(parts)]
    if b.chance(0.3):
        parts[b.axis(len(parts))] = [-1]
    for run, shape in enumerate(x.shapes):
        zeros = [axis for axis, entry in enumerate(entries) if entry[1][run] == 0 and parts[axis] != [-1]]
        copies_by_accident = not literal_zeros and any(shape[axis : axis + 1] != (0,) for axis in zeros)
        if copies_by_accident or (zeros and [-1] in parts):
            b.undefined_runs.add(run)
    name = b.op("Reshape", x, b.op("Concat", *parts, axis=0), **({"allowzero": 1} if literal_zeros else {}))
    b.value(name, zip(*(entry[1] for entry in entries), strict=True), x)


@move(1, 1)
def flatten(b, x):
    axis = b.axis(x.rank + 1)
    b.value(b.op("Flatten", x, axis=axis), [(math.prod(s[:axis]), math.prod(s[axis:])) for s in x.shapes], x)


@move(3, 0, 4)
def ones(b, x):
    axis = b.axis(x.rank + 1)
    if axis < x.rank and x.fixed(axis) == 1:
        name = b.with_list("Squeeze", x, "axes", [b.spelled(axis, x.rank)])[0]
        b.value(name, [s[:axis] + s[axis + 1 :] for s in x.shapes], x)
    else:
        b.value(b.unsqueeze(x, [b.spelled(axis, x.rank + 1)]), [(*s[:axis], 1, *s[axis:]) for s in x.shapes], x)


@move(3)
def expand(b, x):
    y = b.choice(y for y in b.values if broadcast(x.shapes, y.shapes))
    if b.chance(0.3):
        fill = helper.make_tensor("fill", TensorProto.FLOAT, [1], [b.choice([0, 1, 2])])
        b.like(y, b.op("ConstantOfShape", b.op("Shape", y), value=fill))
    else:
        b.value(b.op("Expand", x, b.op("Shape", y)), broadcast(x.shapes, y.shapes), x)


@move(1, 1)
def tile(b, x):
    repeats = [b.choice([1, 1, 2]) for _ in range(x.rank)]
    b.value(b.op("Tile", x, repeats), [np.multiply(shape, repeats).tolist() for shape in x.shapes], x)


def cut(b, x, axis, start, end, step=1):
    if b.opset < 10:
        name = b.op("Slice", x, starts=[start], ends=[end], axes=[axis])
    else:
        name = b.op("Slice", x, [start], [end], [b.spelled(axis, x.rank)], [step])
    first = [max(start, -size) if step < 0 else start for size in x.sizes(axis)]  # ONNX clamps unlike Python
    counts = [len(range(size)[at:end:step]) for size, at in zip(x.sizes(axis), first, strict=True)]
    return b.value(name, replaced(x, axis, counts), x)


@move(5, 1)
def slices(b, x):
    axis = b.axis(x.rank)
    if b.opset >= 10 and b.chance(0.2):
        y, less = b.choice(y for y in b.values if y.rank), b.choice([0, 0, 1])
        name = b.op("Slice", x, [0], b.op("Sub", b.size(y, 0), [less]), [axis])
        ends = zip(x.sizes(axis), y.sizes(0), strict=True)
        b.value(name, replaced(x, axis, [len(range(size)[: end - less]) for size, end in ends]), x)
    elif b.opset >= 10 and b.chance(0.15):
        cut(b, x, axis, b.choice([-1, -1, 2, -9]), b.choice([-END, -END, 0]), b.choice([-1, -2]))
    else:
        step = b.choice([1, 1, 2]) if b.opset >= 10 else 1
        cut(b, x, axis, b.choice([0, 0, 1, 2, -2]), b.choice([END, END, END, 2, 3, -1]), step)


@move(3, 1)
def split(b, x):
    axis = b.axis(x.rank)
    if (size := x.fixed(axis) or 0) < 2:
        return
    first = int(b.rng.integers(1, size))
    if b.chance(0.5):
        parts = [cut(b, x, axis, 0, first), cut(b, x, axis, first, END)]
    else:
        names = b.with_list("Split", x, "split", [first, size - first], outputs=2, axis=axis)
        counts = zip(names, (first, size - first), strict=True)
        parts = [b.value(name, replaced(x, axis, [count] * len(x.shapes)), x) for name, count in counts]
    if b.chance(0.5):
        op = b.choice(["Relu", "Identity"])
        b.like(x, b.op("Concat", *(b.op(op, part) for part in parts[:: b.choice([1, 1, -1])]), axis=axis))


@move(3, 1)
def concat(b, x):
    axis = b.axis(x.rank)
    zeros = [0] * len(x.shapes)
    y = b.choice(y for y in b.values if y.rank == x.rank and replaced(y, axis, zeros) == replaced(x, axis, zeros))
    sizes = np.add(x.sizes(axis), y.sizes(axis)).tolist()
    b.value(b.op("Concat", x, y, axis=b.spelled(axis, x.rank)), replaced(x, axis, sizes), x, y)


@move(2, 1)
def pad(b, x, spatial=False):
    pads = [0 if spatial and axis % x.rank < 2 else b.choice([0, 0, 1]) for axis in range(2 * x.rank)]
    fill = np.float32(b.choice([0, 0, 0, 1]))
    name = b.op("Pad", x, pads, fill) if b.opset >= 11 else b.op("Pad", x, pads=pads, value=float(fill))
    return b.value(name, [(np.add(s, pads[: x.rank]) + pads[x.rank :]).tolist() for s in x.shapes], x)


@move(2, 1)
def gather(b, x):
    axis = b.axis(x.rank)
    if size := x.fixed(axis):
        indices = np.asarray(b.choice([0, -1, [0], np.arange(size), np.arange(size)[::-1]]))
        b.value(b.op("Gather", x, indices, axis=axis), [s[:axis] + indices.shape + s[axis + 1 :] for s in x.shapes], x)


@move(1, 2)
def unbind(b, x):
    axis = b.axis(x.rank)
    for index in range(x.fixed(axis) or 0):
        part = b.op("Gather", x, index, axis=axis)
        b.value(b.unsqueeze(part, [0]), [(1, *s[:axis], *s[axis + 1 :]) for s in x.shapes], x)


@move(1, 1)
def sequence(b, x):
    axis = b.axis(x.rank)
    if b.opset >= 11 and (size := x.fixed(axis)):
        parts = b.op("SplitToSequence", x, 2, axis=axis)
        b.value(b.op("SequenceAt", parts, -1), replaced(x, axis, [2 - size % 2] * len(x.shapes)), x)
        b.like(x, b.op("ConcatFromSequence", parts, axis=axis))


@move(2)
def algebra(b, x):
    if b.opset >= 11 and b.chance(0.3):
        b.like(x, b.op("Clip", b.op("Relu", x), b.numbers(), np.float32(2)))
    elif b.chance(0.5):
        b.like(x, b.op("Mul", b.op("Reciprocal", b.op("Add", b.op("Abs", x), np.float32(1))), x), exact=False)
    else:
        guarded = b.op("Div", x, x) if x.exact and b.chance(0.3) else x
        b.like(x, b.op("Where", b.op("IsNaN", guarded), np.float32(0), guarded))


@move(1, 1)
def layer_norm(b, x):
    if b.opset >= 17 and (size := x.fixed(-1)):
        b.like(x, b.op("LayerNormalization", x, b.numbers(size), b.numbers(size), epsilon=1.0), exact=False)


@move(2, 1)
def reduce(b, x):
    axis = b.axis(x.rank)
    if b.chance(0.4) and b.opset >= 13:
        b.like(x, b.op("Softmax", x, axis=axis), exact=False)
    elif min(map(math.prod, x.shapes)):
        b.value(b.with_list("ReduceSum", x, "axes", [axis])[0], replaced(x, axis, [1] * len(x.shapes)), x)


def project(b, x, width):
    name = b.op("MatMul", x, b.numbers(x.fixed(-1), width))
    name = b.op("Add", name, b.numbers(width)) if b.chance(0.7) else name
    return b.value(name, [(*shape[:-1], width) for shape in x.shapes], x)


@move(5, 1)
def product(b, x):
    if not x.fixed(-1):
        return
    width = b.choice([1, 2, 4, x.fixed(-1)])
    if x.rank == 2 and b.chance(0.6):
        flip = b.chance(0.5)
        weight, bias = b.numbers(*(x.fixed(-1), width)[:: -1 if flip else 1]), b.numbers(b.choice([1, width]))
        name = b.op(
            "Gemm", x, weight, bias, transB=int(flip), alpha=b.choice([1.0, 1.0, 2.0]), beta=b.choice([1.0, 0.5])
        )
        b.value(name, [(shape[0], width) for shape in x.shapes], x)
    else:
        for _ in range(b.choice([1, 1, 2, 5])):
            x = project(b, x, width)
            x = b.like(x, b.op("Relu", x)) if b.chance(0.3) else x


@move(2, 3, 3)
def attention(b, x):
    if not x.fixed(-1):
        return
    heads = []
    for perm in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]):
        target = b.op("Concat", b.size(x, 0), b.size(x, 1), b.choice([[2], [-1]]), [2], axis=0)
        name = b.op("Transpose", b.op("Reshape", project(b, x, 4), target), perm=perm)
        heads.append(b.op(b.choice(["Mul", "Div"]), name, np.float32(b.choice([0.5, 2]))) if b.chance(0.5) else name)
    scores = b.op("Mul", b.op("MatMul", *heads[:2]), np.float32(1 / 256))
    weights = b.op("Softmax", b.op("Tanh", scores) if b.chance(0.3) else scores, axis=3)
    mixed = b.op("Transpose", b.op("MatMul", weights, heads[2]), perm=[0, 2, 1, 3])
    b.value(b.op("Reshape", mixed, [0, 0, 4]), [(*shape[:2], 4) for shape in x.shapes], exact=False)


@move(2, 2)
def batch_norm(b, x):
    if channels := x.fixed(1):
        statistics = [*(b.numbers(channels) for _ in range(3)), np.abs(b.numbers(channels)) + 1]
        b.like(x, b.op("BatchNormalization", x, *statistics, epsilon=b.choice([1e-5, 0.5])), exact=False)


@move(5, 3, 4)
def convolution(b, x):
    if not (channels := x.fixed(1)) or not all(min(shape[2:]) for shape in x.shapes):
        return
    x = pad(b, x, spatial=True) if b.chance(0.4) else x
    spatial, op = x.rank - 2, b.choice(["Conv", "Conv", "ConvTranspose", "AveragePool", "MaxPool"])
    groups, each = b.choice([1, channels]), b.choice([1, 2])
    window = {"kernel_shape": [3] * spatial, "pads": [1] * 2 * spatial}
    if op.endswith("Pool"):
        b.like(x, b.op(op, x, **window, **({"count_include_pad": b.axis(2)} if op[0] == "A" else {})), exact=False)
        return
    shape = (groups * each, channels // groups) if op == "Conv" else (channels, each)
    inputs = [b.numbers(*shape, *[3] * spatial), *([b.numbers(groups * each)] if b.chance(0.5) else [])]
    y = b.value(b.op(op, x, *inputs, group=groups, **window), replaced(x, 1, [groups * each] * len(x.shapes)), x)
    b.choice([batch_norm, with_constant, unary])(b, y)


def positions(b, x, axis, rank):
    """arange along one axis of `x`, placed on that axis of `rank`."""
    name = b.op("Range", 0, b.scalar_size(x, axis), 1)
    return b.unsqueeze(name, [other for other in range(rank) if other != axis]) if rank > 1 else name


@move(3, 2)
def index_by_ranges(b, x):
    if b.opset < 12:
        return
    rows, columns = positions(b, x, 0, 2), positions(b, x, 1, 2)
    kind = b.choice(["flat", "points", "compare", "assign"])
    if kind == "flat" and x.rank == 2:
        stride = b.scalar_size(x, 1) if b.chance(0.8) else 0
        b.like(x, b.op("Gather", b.op("Reshape", x, [-1]), b.op("Add", columns, b.op("Mul", rows, stride))))
    elif kind == "compare" and x.rank == 2:
        condition = b.op(b.choice(["GreaterOrEqual", "Less"]), columns, b.choice([0, 1, rows, b.scalar_size(x, 1)]))
        b.like(x, b.op("Where", condition, x, b.numbers()))
    elif kind == "points" or (kind == "assign" and x.fixed(1)):
        if kind == "assign":
            columns = b.constant([[b.choice([0, -1, x.fixed(1) // 2])]])
        shape = b.op("Shape", b.op("Add", rows, columns))
        indices = b.op("Concat", *(b.unsqueeze(b.op("Expand", c, shape), [-1]) for c in (rows, columns)), axis=-1)
        picked = b.op("GatherND", x, indices)
        b.like(x, b.op("ScatterND", x, indices, b.op("Add", picked, np.float32(1))) if kind == "assign" else picked)


@move(2, 1)
def size_arithmetic(b, x):
    y = b.choice(y for y in b.values if y.rank)
    name = b.size(x, b.axis(x.rank))
    for _ in range(b.rng.integers(1, 5)):
        op = b.choice(["Add", "Sub", "Mul", "Div", *(["Mod", "Min", "Max", "Less"] if b.opset >= 12 else [])])
        other = [b.choice([1, 2, 3, -2])] if op in ("Div", "Mod") or b.chance(0.5) else b.size(y, b.axis(y.rank))
        name = b.op("Cast", b.op(op, name, other), to=TensorProto.INT64)
    b.integer_outputs.append(b.op("Concat", name, b.op("Shape", x), axis=0))


def subgraph(b, x):
    """A graph that reads `x` and outer tensors, and returns one of the same rank."""
    inner = Builder(b.rng, b.opset, [*b.values, x], b)
    inner.like(x, inner.op("Identity", x))
    grow(inner, b.rng.integers(5))
    return inner, [y for y in inner.values[len(b.values) + 1 :] if y.rank == x.rank][-1]


@move(2, 1)
def branch(b, x):
    if b.depth > 1 or b.opset < 11:
        return
    limit, (left, yes), (right, no) = b.choice([-1, 1, 2]), subgraph(b, x), subgraph(b, x)
    condition = b.op("Greater", b.scalar_size(x, 0), limit)
    name = b.op("If", condition, then_branch=left.graph([], [yes]), else_branch=right.graph([], [no]))
    b.value(name, [(yes if size > limit else no).shapes[run] for run, size in enumerate(x.sizes(0))], yes, no)


@move(1, 1)
def loop(b, x):
    """The carried tensor doubles along an axis on each trip."""
    if b.depth or b.opset < 11:
        return
    inner, trips, axis = Builder(b.rng, b.opset, (), b), b.choice([0, 1, 2]), b.axis(x.rank)
    trip, going, carried = inner.name(), inner.name(), inner.like(x, inner.name())
    count = inner.op("Cast", inner.scalar_size(carried, axis), to=TensorProto.FLOAT)
    longer = inner.like(x, inner.op("Concat", inner.op("Neg", carried), inner.op("Add", carried, count), axis=axis))
    again, declare = inner.op("Identity", going), helper.make_tensor_value_info
    inputs = [declare(trip, TensorProto.INT64, []), declare(going, TensorProto.BOOL, [])]
    body = inner.graph([*inputs, declare(carried.name, TensorProto.FLOAT, [None] * x.rank)], [longer])
    body.output.insert(0, declare(again, TensorProto.BOOL, []))
    name = b.op("Loop", trips, np.True_, x, body=body)
    b.value(name, replaced(x, axis, [size << trips for size in x.sizes(axis)]), x)
