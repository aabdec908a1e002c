"""Changes to what a model takes and returns."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from onnx_opt.passes.analysis.batches import is_batch_axis
from onnx_opt.passes.simplify.inlining import inline_functions
from onnx_opt.passes.simplify.rebatching import rebatch
from onnx_opt.rewriter import Constant, Graph, Model, Node, PassManager, Tensor, Variable
from onnx_opt.rewriter.errors import InputError, unknown_name
from onnx_opt.rewriter.inference import BAD_ARGUMENTS, forget, infer_graph, input_infos, shape_rule_infos
from onnx_opt.rewriter.io.declarations import declaration, declared_info, plain_shape, redeclare
from onnx_opt.rewriter.ir import dims
from onnx_opt.rewriter.ir.adopt import as_dim
from onnx_opt.rewriter.ir.info import Info
from onnx_opt.rewriter.ops import definition

Size = int | str


def required_inputs(model: Model) -> list[Variable]:
    return [tensor for tensor in model.graph.inputs if isinstance(tensor, Variable) and not tensor.default]


def overridable_inputs(model: Model) -> list[Variable]:
    return [tensor for tensor in model.graph.inputs if isinstance(tensor, Variable) and tensor.default]


def freeze_initializers(model: Model) -> None:
    """Make constants of the inputs that have a default."""
    frozen = set(overridable_inputs(model))
    model.graph.inputs = [tensor for tensor in model.graph.inputs if tensor not in frozen]
    for tensor in frozen:
        assert tensor.default
        _substitute(model.graph, tensor, Constant(tensor.name, tensor.default.stored))


def cut(model: Model, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    """Make these tensors inputs, and those the only outputs. Inputs that fall unused are dropped."""
    if not inputs and not outputs:
        return
    graph = model.graph
    infer_graph(graph)
    tensors = {t.name: t for node in graph.nodes for t in (*node.reads(), *node.outputs) if t.name}
    tensors |= {tensor.name: tensor for tensor in (*graph.inputs, *graph.outputs)}
    for name in (*inputs, *outputs):
        if name not in tensors:
            raise unknown_name("tensor", name, tensors)
        if tensors[name].dtype is None and tensors[name].declared is None:
            raise InputError(f"the type of {name!r} cannot be inferred; cut at another tensor")
    if outputs:
        for tensor in graph.outputs:
            tensor.is_output = False
        graph.outputs = [tensors[name] for name in dict.fromkeys(outputs)]
        graph.claim()
    for tensor in dict.fromkeys(tensors[name] for name in inputs):
        if tensor not in graph.inputs:
            graph.inputs.append(_input_like(tensor))
            _substitute(graph, tensor, graph.inputs[-1])
    graph.cleanup(remove_unused_graph_inputs=True)
    if unused := set(inputs) - {tensor.name for tensor in graph.inputs}:
        raise InputError(f"no output depends on {min(unused)!r} once the graph is cut; leave it out")
    forget(graph)
    declare_outputs(model)


def set_input_shapes(model: Model, shapes: Mapping[str, Sequence[Size]], sizes: Mapping[str, Size]) -> None:
    """Give inputs these shapes, and replace the names in `sizes`. A name that is replaced changes in every input.

    A batch size that the exporter wrote into the graph is rewritten. A node that needs the old size is refused.
    """
    if not shapes:
        declare_input_shapes(model, shapes, sizes)
        return
    _implied_sizes(_inputs_by_name(model, shapes), shapes)
    changes = _changed_sizes(model, shapes)
    if batch := _batch_among(changes):
        # Once a Reshape takes whatever is left as its batch, it no longer refuses other sizes.
        _require_other_sizes(model, [change for change in changes if change not in batch])
        _free_batch(model, batch)
    declare_input_shapes(model, shapes, sizes)
    _require_other_sizes(model, [change for change in changes if _is_free(change.new)])


def forget_sizes(model: Model, axes: Mapping[str, int]) -> None:
    """Stop declaring the size of one axis of each of these inputs, and change nothing else."""
    for tensor in required_inputs(model):
        if tensor.name in axes:
            _set_size(tensor, axes[tensor.name], dims.unknown())
    forget(model.graph)
    _drop_shapes_of_intermediates(model.graph)


def declare_input_shapes(model: Model, shapes: Mapping[str, Sequence[Size]], sizes: Mapping[str, Size]) -> None:
    """`set_input_shapes` for a graph that already suits them."""
    if not shapes and not sizes:
        return
    graph = model.graph
    inputs = _inputs_by_name(model, shapes)
    names = {size for tensor in inputs.values() for size in plain_shape(tensor) or () if isinstance(size, str)}
    for name in sizes:
        if name not in names - {"?"}:
            raise unknown_name("dimension", name, sorted(names - {"?"}))
    replaced = _implied_sizes(inputs, shapes) | dict(sizes)
    infer_graph(graph)
    already_failing = _misfits(graph)
    for name, tensor in inputs.items():
        if (shape := shapes.get(name, _replacing(plain_shape(tensor), replaced))) is not None:
            tensor.learn(Info(tensor.dtype, tuple(as_dim(_checked(size)) for size in shape)))
            _declare_exactly(tensor)
    forget(graph)
    infer_graph(graph)
    for node, problem in _misfits(graph).items():
        if node not in already_failing:
            raise InputError(f"{node.label} cannot take these shapes ({problem}); choose others")
    _drop_shapes_of_intermediates(graph)
    for tensor in graph.outputs:
        _rename_declared_sizes(tensor, replaced)
    declare_outputs(model)


def declare_outputs(model: Model) -> None:
    """Make the outputs' declared shapes say what inference knows."""
    infer_graph(model.graph)
    for tensor in model.graph.outputs:
        redeclare(tensor)


class _Change(NamedTuple):
    """An axis whose size was a number, and becomes something else."""

    tensor: Variable
    axis: int
    old: int
    new: Size


def _inputs_by_name(model: Model, wanted: Iterable[str]) -> dict[str, Variable]:
    inputs = {tensor.name: tensor for tensor in model.graph.inputs if isinstance(tensor, Variable)}
    for name in wanted:
        if name not in inputs:
            raise unknown_name("input", name, sorted(inputs))
    return inputs


def _changed_sizes(model: Model, shapes: Mapping[str, Sequence[Size]]) -> list[_Change]:
    return [
        _Change(tensor, axis, old, new)
        for tensor in required_inputs(model)
        for axis, (old, new) in enumerate(zip(plain_shape(tensor) or (), shapes.get(tensor.name, ()), strict=False))
        if isinstance(old, int) and old > 0 and _checked(new) != old
    ]


def _is_free(size: Size) -> bool:
    return isinstance(size, str) or size == -1


def _batch_among(changes: Sequence[_Change]) -> list[_Change]:
    """The changes that make up the batch: the first that looks like one, and the same change in other inputs."""
    batches = [change for change in changes if is_batch_axis(change.axis, str(change.new))]
    first = next(iter(batches), None)
    if first is None:
        return []
    same = batches if not isinstance(first.new, str) or first.new == "?" else changes
    return list({each.tensor: each for each in reversed(same) if each[2:] == first[2:]}.values())


def _free_batch(model: Model, batch: Sequence[_Change]) -> None:
    if model.functions:
        PassManager([inline_functions]).run(model)
    graph = model.graph
    infer_graph(graph)
    old_shapes = {t: t.shape for node in graph.nodes for t in (*node.reads(), *node.outputs)}
    size = dims.named("the batch")
    for change in batch:
        _set_size(change.tensor, change.axis, size)
    forget(graph)
    rebatch(model, {change.tensor: change.axis for change in batch}, batch[0].old, old_shapes)
    for change in batch:
        _set_size(change.tensor, change.axis, change.old)
    forget(graph)


def _require_other_sizes(model: Model, changes: Sequence[_Change]) -> None:
    """Inference takes a symbolic size to be whatever a node needs, so only numbers show a node that needs the old."""
    if not changes:
        return
    failing = []
    for is_changed in False, True:
        twin = model.copy()
        inputs = _inputs_by_name(twin, ())
        for change in changes:
            other = 2 * change.old if _is_free(change.new) else int(change.new)
            _set_size(inputs[change.tensor.name], change.axis, other if is_changed else change.old)
        forget(twin.graph)
        infer_graph(twin.graph)
        misfits = _misfits(twin.graph)
        failing.append({index: misfits[node] for index, node in enumerate(twin.graph.nodes) if node in misfits})
    for index in sorted(failing[1].keys() - failing[0].keys()):
        raise InputError(
            f"{model.graph.nodes[index].label} only suits the sizes that the model was exported with "
            f"({failing[1][index]}); export it again with dynamic axes, or keep those sizes"
        )


def _set_size(tensor: Variable, axis: int, size: dims.Dim) -> None:
    shape = list(tensor.info.dims)
    shape[axis] = size
    tensor.learn(Info(tensor.dtype, tuple(shape)))
    _declare_exactly(tensor)


def _substitute(graph: Graph, old: Tensor, new: Tensor) -> None:
    for user in dict.fromkeys(old.outputs):
        for index, read in enumerate(user.inputs):
            if read is old:
                user.set_input(index, new)
    for each in (graph, *graph.subgraphs(recursive=True)) if old.is_output else ():
        each.outputs = [new if tensor is old else tensor for tensor in each.outputs]
        new.is_output, new.declared = True, old.declared


def _input_like(tensor: Tensor) -> Variable:
    """An input of the same type. Of its sizes only numbers and plain names stay, as in the saved file."""
    shape = plain_shape(tensor)
    twin = Variable(tensor.name, tensor.dtype, None if shape is None else tuple(map(as_dim, shape)))
    twin.declared = tensor.declared
    _declare_exactly(twin)
    if twin.shape is None:
        twin.learn(declared_info(declaration(twin).type))
    if tensor.producer:
        tensor.name += "_unused"  # its node may live on for the sake of another output
    return twin


def _declare_exactly(tensor: Variable) -> None:
    """Unlike an output's, an input's declaration is trusted, so no earlier name may linger in it."""
    if tensor.dtype is not None and tensor.shape is not None:
        tensor.declared = declaration(tensor)
        tensor.declared.type.tensor_type.ClearField("shape")
        redeclare(tensor)


def _implied_sizes(inputs: Mapping[str, Variable], shapes: Mapping[str, Sequence[Size]]) -> dict[str, Size]:
    implied: dict[str, Size] = {}
    for name, shape in shapes.items():
        declared = plain_shape(inputs[name])
        if inputs[name].dtype is None:
            raise InputError(f"input {name!r} is not a tensor, so it has no shape to set; leave it out")
        if declared is not None and len(declared) != len(shape):
            raise InputError(
                f"input {name!r} has the shape {declared}; give it {len(declared)} sizes, not {len(shape)}"
            )
        pairs = zip(declared or (), shape, strict=False)
        implied |= {old: new for old, new in pairs if isinstance(old, str) and old != "?"}
    return implied


def _replacing(shape: Sequence[Size] | None, replaced: Mapping[str, Size]) -> list[Size] | None:
    return None if shape is None else [replaced.get(size, size) if isinstance(size, str) else size for size in shape]


def _checked(size: object) -> object:
    if not (isinstance(size, str) or (isinstance(size, numbers.Integral) and -1 <= int(size) < 2**63)):
        raise InputError(f"{size!r} is not a size; give a number, a name, or -1 for any")
    return size


def _misfits(graph: Graph) -> dict[Node, Exception]:
    found: dict[Node, Exception] = {}
    for node in graph.nodes:
        try:
            shape_rule_infos(node, definition(node), input_infos(node))
        except BAD_ARGUMENTS as error:
            found[node] = error
    return found


def _drop_shapes_of_intermediates(graph: Graph) -> None:
    interface = set(graph.outputs)
    for node in graph.walk():
        for tensor in (*node.outputs, *(each for body in node.subgraphs() for each in body.inputs if each.shape != ())):
            if tensor.declared and tensor not in interface and tensor.declared.type.HasField("tensor_type"):
                tensor.declared = declaration(tensor)
                tensor.declared.type.tensor_type.ClearField("shape")


def _rename_declared_sizes(tensor: Tensor, replaced: Mapping[str, Size]) -> None:
    tensor.declared = declaration(tensor)
    for dim in tensor.declared.type.tensor_type.shape.dim:
        if dim.dim_param in replaced:
            dim.ClearField("dim_param")
