"""Shape inference, one node at a time. A file's `value_info` is never used for shapes: it is often stale."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx

from onnx_opt.rewriter.elements import with_elements
from onnx_opt.rewriter.errors import OnnxOptError
from onnx_opt.rewriter.io.attributes import schema_of, to_attribute
from onnx_opt.rewriter.io.declarations import declared_dims
from onnx_opt.rewriter.ir import dims, dtypes
from onnx_opt.rewriter.ir.dtypes import Array
from onnx_opt.rewriter.ir.graph import Graph
from onnx_opt.rewriter.ir.info import TRACKED_ELEMENTS, Info, NotKnownError
from onnx_opt.rewriter.ir.node import Node
from onnx_opt.rewriter.ir.tensors import Variable
from onnx_opt.rewriter.ops import Operator, definition
from onnx_opt.rewriter.ops.registry import without_trailing_gaps

# What an operator raises for arguments that it cannot take. A branch that never runs may hold such a node.
BAD_ARGUMENTS = (ValueError, IndexError, TypeError, ArithmeticError, OnnxOptError)
# Attributes that set the size of what an operator builds on the way, along each spatial axis.
_EXTENTS = ("pads", "strides", "dilations", "kernel_shape", "size", "sampling_ratio")
_MOST_HIDDEN_WORK = 2**16
_MOST_EINSUM_TERMS = 2**24


def infer_graph(graph: Graph) -> None:
    for node in graph.nodes:
        if node.stale:
            infer_node(node)


def infer_node(node: Node) -> None:
    """Update what is known of the node's outputs, and mark their users stale if that changed."""
    for graph in node.subgraphs():
        _infer_body_inputs(node, graph)
        infer_graph(graph)
    infos = output_infos(node, input_infos(node))
    for tensor, info in zip(node.outputs, infos, strict=False):
        if isinstance(tensor, Variable):
            refine(tensor, info)
    node.stale = False


def infer_again(node: Node) -> None:
    """After an edit that changes the shapes of the node's outputs."""
    for tensor in node.outputs:
        if isinstance(tensor, Variable):
            tensor.learn(Info(tensor.dtype))
    infer_node(node)


def refine(tensor: Variable, info: Info) -> None:
    """Add `info` to what is known. Both describe the same value, so the more telling fact is kept."""
    known = tensor.info
    shape = tensor.shape if info.shape is None else info.shape
    if known.shape is not None and shape is not None and len(shape) == len(known.shape):
        shape = tuple(map(_more_telling, known.shape, shape))
    merged = Info(known.dtype if info.dtype is None else info.dtype, shape, _merged_value(known, info))
    if not merged.same(known):
        tensor.learn(merged)
        for user in tensor.outputs:
            user.stale = True


def forget(graph: Graph, *, least_sizes: Mapping[dims.Atom, float] | None = None) -> None:
    """Drop all that was inferred, after an edit that changes what tensors mean, such as new input shapes.

    From then on, the inputs' sizes are taken to be at least `least_sizes`.
    """
    for tensor in graph.inputs:
        if isinstance(tensor, Variable) and tensor.shape:
            shape = tuple(dims.bounded_below(size, least_sizes or {}) for size in tensor.shape)
            tensor.learn(Info(tensor.dtype, shape, tensor.value))
    for node in graph.walk():
        node.stale = True
        for tensor in (*node.outputs, *(tensor for body in node.subgraphs() for tensor in body.inputs)):
            if isinstance(tensor, Variable):
                tensor.learn(Info(tensor.dtype))


def input_infos(node: Node) -> list[Info | None]:
    return [tensor.info if tensor.name else None for tensor in node.inputs]


def output_infos(node: Node, inputs: Sequence[Info | None]) -> Sequence[Info]:
    """What follows for the outputs of `node` from these inputs. Outputs past the end are unknown."""
    operator = definition(node)
    try:
        infos = shape_rule_infos(node, operator, inputs)
        if operator and all(x is None or x.is_constant for x in inputs) and _is_worth_computing(infos):
            return _computed(node, operator, inputs) or infos
        if len(infos) == 1 and infos[0].value is None:
            return (with_elements(node, inputs, infos[0]),)
    except BAD_ARGUMENTS:
        return ()
    return infos


def shape_rule_infos(node: Node, operator: Operator | None, inputs: Sequence[Info | None]) -> Sequence[Info]:
    """Types and shapes alone. Raises one of BAD_ARGUMENTS if the inputs do not fit the operator."""
    if operator and operator.shape:
        try:
            infos = operator.shape(*without_trailing_gaps(inputs), **operator.arguments(node, operator.shape))
        except NotKnownError:
            pass
        else:
            return (infos,) if isinstance(infos, Info) else infos
    return _ask_onnx(node, inputs)


def is_foldable(node: Node, operator: Operator, inputs: Sequence[Info | None]) -> bool:
    """Whether every runtime gives the result that `compute` gives, on every run, and computing it is affordable."""
    if operator.random or operator.unknown_attributes(node) or any(node.subgraphs()) or _hides_work(node, inputs):
        return False
    try:
        check = operator.foldable
        return check is None or check(*without_trailing_gaps(inputs), **operator.arguments(node, check))
    except NotKnownError:
        return False


def _hides_work(node: Node, inputs: Sequence[Info | None]) -> bool:
    """Whether the node may take far more memory or time than the sizes of its inputs and results suggest."""
    if node.op == "Einsum" and len(inputs) > 2:
        sizes = [dims.volume(info.shape or ()) if info else 1 for info in inputs]
        return not dims.at_most(dims.volume(sizes), _MOST_EINSUM_TERMS)
    extents = [node.attrs[name] for name in _EXTENTS if name in node.attrs]
    if node.op == "Pad" and len(inputs) > 1 and (pads := inputs[1]) and pads.is_constant:
        extents.append(np.minimum(pads.array, 0))  # what it crops may have been added first
    if not extents:
        return False
    reach = max(float(np.abs(np.asarray(extent, np.float64)).max(initial=1)) for extent in extents)
    rank = max((len(info.shape or ()) for info in inputs if info), default=0)
    return max(rank - 2, 1) * math.log(reach) > math.log(_MOST_HIDDEN_WORK)


def _infer_body_inputs(node: Node, body: Graph) -> None:
    operator = definition(node)
    if operator is None or operator.body_inputs is None:
        return
    try:
        infos = operator.body_inputs(*input_infos(node), **operator.arguments(node, operator.body_inputs))
    except BAD_ARGUMENTS:
        return
    for tensor, info in zip(body.inputs, infos, strict=False):
        if isinstance(tensor, Variable):
            refine(tensor, info)


def _more_telling(old: dims.Dim, new: dims.Dim) -> dims.Dim:
    return new if isinstance(new, int) or (new != old and dims.vagueness(new) < dims.vagueness(old)) else old


def _merged_value(old: Info, new: Info) -> Array | None:
    if new.value is None or old.is_constant:
        return old.value
    if old.value is None or new.is_constant or new.dtype is None or old.value.shape != new.value.shape:
        return new.value
    elements = np.array(list(map(_more_telling, old.elements, new.elements)), object)
    return Info.holding(elements.reshape(new.value.shape), new.dtype).value


def _is_worth_computing(infos: Sequence[Info]) -> bool:
    sizes = [None if info.shape is None else dims.volume(info.shape) for info in infos]
    small = all(isinstance(size, int) and size <= TRACKED_ELEMENTS for size in sizes)
    return small and not all(info.is_constant for info in infos)


def _computed(node: Node, operator: Operator, inputs: Sequence[Info | None]) -> list[Info]:
    # What follows a quantized constant must not be folded either: that would undo the quantization.
    if node.op in ("QuantizeLinear", "DequantizeLinear") or not is_foldable(node, operator, inputs):
        return []
    with np.errstate(all="ignore"):
        results = operator.run(np, [x and x.array for x in inputs], operator.arguments(node, operator.compute))
    return [Info.of(result) if isinstance(result, np.ndarray) else Info() for result in results]


def _ask_onnx(node: Node, inputs: Sequence[Info | None]) -> Sequence[Info]:
    schema = schema_of(node.domain, node.op, node.opset)
    if schema is None or any(node.subgraphs()):
        return ()
    symbols: dict[dims.Dim, str] = {}
    types = {}
    data = {}
    for index, info in enumerate(inputs):
        if info is None:
            continue
        if info.dtype is None:
            return ()
        sizes = [d if isinstance(d, int) else symbols.setdefault(d, f"s{len(symbols)}") for d in info.shape or ()]
        shape = None if info.shape is None else sizes
        types[f"x{index}"] = onnx.helper.make_tensor_type_proto(dtypes.to_onnx(info.dtype), shape)
        if info.is_constant:
            data[f"x{index}"] = onnx.numpy_helper.from_array(info.array)
    names = [f"y{index}" if tensor.name else "" for index, tensor in enumerate(node.outputs)]
    proto = onnx.NodeProto(op_type=node.op, domain=node.domain, output=names)
    proto.input.extend("" if info is None else f"x{index}" for index, info in enumerate(inputs))
    proto.attribute.extend(to_attribute(node, name, value) for name, value in node.attrs.items())
    opsets = [onnx.helper.make_opsetid(node.domain, node.opset)]
    try:
        results = onnx.shape_inference.infer_node_outputs(schema, proto, types, data, None, opsets)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return ()
    by_name = {name: dim for dim, name in symbols.items()}
    return [_from_type(results.get(name, onnx.TypeProto()), by_name) for name in names]


def _from_type(inferred: onnx.TypeProto, sizes: dict[str, dims.Dim]) -> Info:
    tensor = inferred.tensor_type
    shape = tuple(
        dim if isinstance(dim, int) and dim >= 0 else sizes.get(str(dim), dims.unknown())
        for dim in declared_dims(inferred)
    )
    return Info(
        dtypes.from_onnx(tensor.elem_type) if tensor.elem_type else None, shape if tensor.HasField("shape") else None
    )
