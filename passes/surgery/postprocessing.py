"""Small models that turn a model's raw output into probabilities, labels or detections."""

from __future__ import annotations

import numbers

import onnx.parser

from onnx_opt.passes.opset import ConvertOpset
from onnx_opt.passes.opset.conversion import OLDEST_TARGET
from onnx_opt.passes.surgery.interface import declare_outputs
from onnx_opt.passes.surgery.joining import joined, known_shape
from onnx_opt.rewriter import Model, PassManager, Tensor, Variable
from onnx_opt.rewriter.errors import InputError, unknown_name
from onnx_opt.rewriter.inference import infer_graph
from onnx_opt.rewriter.io.declarations import declaration
from onnx_opt.rewriter.io.model import from_proto
from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.adopt import as_dim

HEAD_INPUT = "head_input"
"""The name of every head's input."""
YOLO_LAYOUTS = ("yolov5", "yolov8")
_OPSET = 18
_MOST_DETECTIONS = 100_000
# What Ultralytics writes into the metadata of models whose rows hold more than a box and its classes.
_OTHER_TASKS = ("obb", "pose", "segment")

# Both give `centers` [N, A, 4] and `by_class` [N, A, C].
_READ_YOLO = {
    "yolov5": """
        centers = Slice({x}, zero, four, two)
        objectness = Slice({x}, four, five, two)
        classes = Slice({x}, five, end, two)
        by_class = Mul(classes, objectness)""",
    "yolov8": """
        rows = Transpose<perm=[0, 2, 1]>({x})
        centers = Slice(rows, zero, four, two)
        by_class = Slice(rows, four, end, two)""",
}
# Each box competes only in its best class. The survivors' scores go back into a table of all boxes, from which
# TopK takes the same number for every image.
_SUPPRESS = """
    label = ArgMax<axis=2>(by_class)
    score = GatherElements<axis=2>(by_class, label)
    sizes = Shape(by_class)
    class_count = Gather(sizes, axis_two)
    every_class = Range(first, class_count, step)
    is_best = Equal(label, every_class)
    competing = Where(is_best, score, none)
    by_box = Transpose<perm=[0, 2, 1]>(competing)
    selected = NonMaxSuppression<center_point_box=1>(centers, by_box, most, overlap, least)
    places = Gather<axis=1>(selected, image_and_box)
    kept = GatherND(score, places)
    table_size = Shape(score)
    blank = Expand(none, table_size)
    table = ScatterND(blank, places, kept)
    long_table = Pad(table, padding, none)
    top, order = TopK<axis=1>(long_table, most)
    is_found = Greater(top, none)
    box = Where(is_found, order, first)
    found_labels = GatherElements<axis=1>(label, box)
    box_four_times = Expand(box, each_side)
    found_centers = GatherElements<axis=1>(centers, box_four_times)
    middle = Slice(found_centers, zero, two, two)
    extent = Slice(found_centers, two, four, two)
    reach = Mul(extent, half)
    low = Sub(middle, reach)
    high = Add(middle, reach)
    corners = Concat<axis=2>(low, high)
    boxes = Where(is_found, corners, nothing)
    score_column = Where(is_found, top, nothing)
    scores = Squeeze(score_column, two)
    label_column = Where(is_found, found_labels, no_label)
    labels = Squeeze(label_column, two)
    ones = Cast<to=7>(is_found)
    counts = ReduceSum<keepdims=0>(ones, inner_axes)"""
_SUPPRESSION_CONSTANTS = """
    int64[1] zero = {0}, int64[1] two = {2}, int64[1] four = {4}, int64[1] five = {5}, int64[1] end = {2147483647},
    int64 first = {0}, int64 step = {1}, int64 axis_two = {2}, int64 no_label = {-1}, int64[2] inner_axes = {1, 2},
    int64[2] image_and_box = {0, 2}, int64[3] each_side = {1, 1, 4}, float none = {-1}, float nothing = {0},
    float half = {0.5}"""


def raw_output(model: Model, name: str | None) -> Tensor:
    """The output of that name, or the only one that holds floats."""
    infer_graph(model.graph)
    outputs = {tensor.name: tensor for tensor in model.graph.outputs}
    if name is not None and name not in outputs:
        raise unknown_name("output", name, outputs)
    floats = [each for each, tensor in outputs.items() if dtypes.is_float(tensor.dtype) and known_shape(tensor)]
    if name is None and len(floats) > 1:
        raise InputError(f"each of the outputs {floats} could be the one to process; name one")
    if not floats or name not in (None, *floats):
        subject = "no output is" if name is None else f"output {name!r} is not"
        raise InputError(f"{subject} a float tensor of known rank; post-processing needs one")
    return outputs[floats[0] if name is None else name]


def softmax_head(model: Model, source: Tensor, axis: int) -> Model:
    producer = source.producer
    if producer and producer.is_op("Softmax"):
        raise InputError(f"output {source.name!r} already comes from a Softmax; leave the second out")
    return _head(model, source, f"probabilities = Softmax<axis={_axis(source, axis)}>({HEAD_INPUT})", ["probabilities"])


def top_k_head(model: Model, source: Tensor, k: int, axis: int) -> Model:
    axis = _axis(source, axis)
    size = (known_shape(source) or [])[axis]
    most = size if isinstance(size, int) else 2**31
    if not isinstance(k, numbers.Integral) or not 1 <= k <= most:
        raise InputError(f"cannot take the top {k!r} of axis {axis} of {source.name!r}; give a number from 1 to {most}")
    nodes = f"scores, labels = TopK<axis={axis}>({HEAD_INPUT}, k)"
    return _head(model, source, nodes, ["scores", "labels"], f"int64[1] k = {{{int(k)}}}")


def nms_head(model: Model, source: Tensor, layout: str, *, iou: float, score: float, most: int) -> Model:
    _require_yolo(model, source, layout)
    if not (0 <= iou <= 1 and 0 <= score <= 1):
        raise InputError(f"the thresholds {iou} and {score} must lie between 0 and 1; correct them")
    if not isinstance(most, numbers.Integral) or not 1 <= most <= _MOST_DETECTIONS:
        raise InputError(f"cannot keep {most!r} detections; give a number from 1 to {_MOST_DETECTIONS}")
    constants = f"""{_SUPPRESSION_CONSTANTS}, int64[1] most = {{{most}}}, int64[6] padding = {{0, 0, 0, 0, {most}, 0}},
        float[1] overlap = {{{iou:.9f}}}, float[1] least = {{{score:.9f}}}"""
    if source.dtype == dtypes.FLOAT32:
        nodes = _READ_YOLO[layout].format(x=HEAD_INPUT) + _SUPPRESS
    else:
        nodes = f"wide = Cast<to=1>({HEAD_INPUT})" + _READ_YOLO[layout].format(x="wide") + _SUPPRESS
    return _head(model, source, nodes, ["boxes", "scores", "labels", "counts"], constants)


def appended(model: Model, source: Tensor, head: Model) -> Model:
    """The model with the head's outputs in the place of `source`."""
    names = [tensor.name for tensor in model.graph.outputs]
    position = names.index(source.name)
    order = [*names[:position], *(tensor.name for tensor in head.graph.outputs), *names[position + 1 :]]
    result = joined(model, head, {HEAD_INPUT: source.name})
    result.graph.outputs.sort(key=lambda tensor: order.index(tensor.name))
    return result


def _axis(source: Tensor, axis: int) -> int:
    rank = len(known_shape(source) or ())
    if not isinstance(axis, numbers.Integral) or not -rank <= axis < rank:
        raise InputError(f"output {source.name!r} has no axis {axis!r}; choose one from {-rank} to {rank - 1}")
    return axis % rank


def _require_yolo(model: Model, source: Tensor, layout: str) -> None:
    if layout not in YOLO_LAYOUTS:
        raise InputError(f"unknown layout {layout!r}; choose {' or '.join(YOLO_LAYOUTS)}")
    task = next((entry.value for entry in model.extras.metadata_props if entry.key == "task"), "")
    if task in _OTHER_TASKS:
        raise InputError(f"this is a {task} model, whose output holds more than boxes and classes; use a detector")
    shape = known_shape(source) or []
    fields, fewest = (1, 5) if layout == "yolov8" else (2, 6)
    if len(shape) == 3:
        size = shape[fields]
        other = shape[3 - fields]
        # The number of boxes is large or follows the image's size, and the number of fields is neither.
        if isinstance(size, int) and size >= fewest and (isinstance(other, str) or other >= size):
            return
        if isinstance(size, str) and isinstance(other, str):
            return
    raise InputError(
        f"output {source.name!r} has the shape {shape}, which does not fit {layout}; "
        "yolov8 is [batch, 4 + classes, boxes], and yolov5 is [batch, boxes, 5 + classes]"
    )


def _head(model: Model, source: Tensor, nodes: str, outputs: list[str], constants: str = "") -> Model:
    """A model of these nodes that reads `source`, in the opset of `model` if that is new enough."""
    results = ", ".join(outputs)
    text = f'<ir_version: 4, opset_import: ["": {_OPSET}]> head () => ({results}) <{constants}> {{ {nodes} }}'
    proto = onnx.parser.parse_model(text)
    raw = Variable(HEAD_INPUT, source.dtype, [as_dim(size) for size in known_shape(source) or ()])
    proto.graph.input.append(declaration(raw))
    proto.graph.input[0].name = HEAD_INPUT
    head = from_proto(proto)
    for tensor in head.graph.outputs:
        tensor.declared = None
    declare_outputs(head)
    PassManager([ConvertOpset(max(model.opset, OLDEST_TARGET))]).run(head)
    return head
