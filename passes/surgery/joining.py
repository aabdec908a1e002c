"""Feeds one model's outputs to another's inputs, in one graph."""

from __future__ import annotations

from collections.abc import Mapping

import onnx

from onnx_opt.passes.opset import ConvertOpset
from onnx_opt.passes.simplify.inlining import inline_functions
from onnx_opt.passes.surgery.interface import declare_outputs, required_inputs, set_input_shapes
from onnx_opt.rewriter import Model, Node, PassManager, Tensor, Variable
from onnx_opt.rewriter.errors import InputError, UnsupportedError, unknown_name
from onnx_opt.rewriter.inference import forget, infer_graph
from onnx_opt.rewriter.io.declarations import declaration, declared_info, plain_shape


def connections(first: Model, second: Model, given: Mapping[str, str]) -> dict[str, str]:
    """For each input of `second` that `first` feeds, the output that does. `given` maps outputs to inputs."""
    outputs = [tensor.name for tensor in first.graph.outputs]
    inputs = [tensor.name for tensor in required_inputs(second)]
    for output, target in given.items():
        if output not in outputs:
            raise unknown_name("output", output, outputs)
        if target not in inputs:
            raise unknown_name("input", target, inputs)
    sources = {target: output for output, target in given.items()}
    if len(sources) < len(given):
        raise InputError("two outputs are connected to one input; leave one out")
    sources = sources or {name: name for name in inputs if name in outputs}
    if not sources and len(outputs) == len(inputs) == 1:
        return {inputs[0]: outputs[0]}
    if not sources:
        raise InputError(f"it is not clear which of the outputs {outputs} feed which of {inputs}; connect them by name")
    return sources


def joined(first: Model, second: Model, sources: Mapping[str, str], *, extends_second: bool = False) -> Model:
    """One model that runs `first` and then `second`. An input that both have under one name is shared.

    Its name and metadata are those of `first`, or of `second` if `extends_second`, completed by the other's.
    """
    first = first.copy()
    second = second.copy()
    _agree_on_opsets(first, second)
    _keep_required_sizes(first, _links(first, second, sources))
    links = _links(first, second, sources)
    _separate_dimension_names(first, second, links)
    for target, source in links.items():
        _redirect(second, target, source)
    consumed = set(sources.values())
    returned = [tensor for tensor in first.graph.outputs if tensor.name not in consumed]
    for tensor in set(first.graph.outputs) - set(returned):
        tensor.is_output = False
    inputs = [*first.graph.inputs, *(tensor for tensor in second.graph.inputs if tensor not in links)]
    outputs = [*returned, *second.graph.outputs]
    _require_distinct_names([tensor for tensor in inputs if isinstance(tensor, Variable)] + outputs)

    result, other = (second, first) if extends_second else (first, second)
    result.graph.nodes = [*first.graph.nodes, *second.graph.nodes]
    result.graph.inputs = inputs
    result.graph.outputs = outputs
    result.graph.initializers += other.graph.initializers
    result.graph.claim()
    result.opsets |= other.opsets
    result.functions |= other.functions
    result.ir_version = max(result.ir_version, other.ir_version)
    result.data_files |= other.data_files
    known = {entry.key for entry in result.extras.metadata_props}
    result.extras.metadata_props.extend(entry for entry in other.extras.metadata_props if entry.key not in known)
    forget(result.graph)
    declare_outputs(result)
    return result


def known_shape(tensor: Tensor) -> list[int | str] | None:
    """As inferred, or else as the file declares it."""
    if tensor.shape is not None:
        return plain_shape(tensor)
    return plain_shape(Variable("", None, declared_info(declaration(tensor).type).shape))


def _agree_on_opsets(first: Model, second: Model) -> None:
    if any(first.functions.get(key, function) != function for key, function in second.functions.items()):
        PassManager([inline_functions]).run(second)
    newer, older = sorted((first, second), key=lambda model: -model.opset)
    if older.opset and older.opset != newer.opset:
        PassManager([ConvertOpset(newer.opset)]).run(older)
    if older.opset and older.opset != newer.opset:  # ONNX Runtime could not have loaded it in the newer one
        PassManager([ConvertOpset(older.opset)]).run(newer)
    for domain in first.opsets.keys() & second.opsets.keys():
        users = [model for model in (first, second) if _uses(model, domain)]
        if len({model.opsets[domain] for model in users}) > 1:
            versions = f"{first.opsets[domain]} and {second.opsets[domain]}"
            raise UnsupportedError(f"the models use versions {versions} of {domain!r}; export both with one")
        first.opsets[domain] = second.opsets[domain] = (users or [first])[0].opsets[domain]


def _uses(model: Model, domain: str) -> bool:
    return bool(model.functions) or any(node.domain == domain for node in model.graph.walk())


def _links(first: Model, second: Model, sources: Mapping[str, str]) -> dict[Variable, Tensor]:
    """The tensor of `first` that takes the place of each connected or shared input of `second`."""
    infer_graph(first.graph)
    outputs = {tensor.name: tensor for tensor in first.graph.outputs}
    inputs = {tensor.name: tensor for tensor in required_inputs(first)}
    links: dict[Variable, Tensor] = {}
    for target in required_inputs(second):
        source = outputs[sources[target.name]] if target.name in sources else inputs.get(target.name)
        if source is None:
            continue
        if not _fits(source, target):
            raise InputError(
                f"the first model's {source.name!r} is {_describe(source)}, but the second model's {target.name!r} "
                f"is {_describe(target)}; connect others, or rename one"
            )
        links[target] = source
    return links


def _fits(source: Tensor, target: Tensor) -> bool:
    given = declaration(source).type
    wanted = declaration(target).type
    if given.WhichOneof("value") is None:
        return True
    if given.WhichOneof("value") != wanted.WhichOneof("value") or declared_info(given).dtype != target.dtype:
        return False
    ours = plain_shape(source)
    theirs = plain_shape(target)
    if ours is None or theirs is None:
        return True
    sizes = zip(ours, theirs, strict=False)
    return len(ours) == len(theirs) and all(a == b or isinstance(a, str) or isinstance(b, str) for a, b in sizes)


def _describe(tensor: Tensor) -> str:
    return "no tensor" if tensor.dtype is None else f"{tensor.dtype}{known_shape(tensor) or []}"


def _keep_required_sizes(first: Model, links: Mapping[Variable, Tensor]) -> None:
    """The second model may rely on a size that it fixes, so the joined one must go on refusing others."""
    sizes: dict[str, int | str] = {}
    for target, source in links.items():
        for ours, theirs in zip(plain_shape(source) or (), plain_shape(target) or (), strict=False):
            if isinstance(ours, str) and ours != "?" and isinstance(theirs, int):
                sizes[ours] = theirs
    set_input_shapes(first, {}, sizes)


def _separate_dimension_names(first: Model, second: Model, links: Mapping[Variable, Tensor]) -> None:
    """Axes of one name are taken to have one size. Across the models, that holds only where a link shows it."""
    taken = {dim.dim_param for tensor in (*first.graph.inputs, *first.graph.outputs) for dim in _declared_dims(tensor)}
    own = {dim.dim_param for tensor in (*second.graph.inputs, *second.graph.outputs) for dim in _declared_dims(tensor)}
    names: dict[str, str] = {}
    for target, source in links.items():
        for ours, theirs in zip(known_shape(source) or (), plain_shape(target) or (), strict=False):
            if isinstance(ours, str) and isinstance(theirs, str) and "?" not in (ours, theirs):
                names.setdefault(theirs, ours)
    for name in sorted(own & taken - names.keys() - {""}):
        names[name] = f"{name}_2"
        while names[name] in taken | own:
            names[name] += "_2"
    for tensor in dict.fromkeys((*second.graph.inputs, *second.graph.outputs)):
        tensor.declared = declaration(tensor)
        for dim in tensor.declared.type.tensor_type.shape.dim:
            if dim.dim_param in names:
                dim.dim_param = names[dim.dim_param]
        if isinstance(tensor, Variable) and not tensor.producer:
            tensor.learn(declared_info(tensor.declared.type))
    for node in second.graph.walk():
        for tensor in node.outputs:
            if not tensor.is_output and any(dim.dim_param for dim in _declared_dims(tensor)):
                tensor.declared = declaration(tensor)
                tensor.declared.type.tensor_type.ClearField("shape")


def _declared_dims(tensor: Tensor) -> list[onnx.TensorShapeProto.Dimension]:
    return list(tensor.declared.type.tensor_type.shape.dim) if tensor.declared else []


def _redirect(model: Model, target: Variable, source: Tensor) -> None:
    """Make the model read `source` in place of its input `target`."""
    if target.is_output:  # a graph or a subgraph returns it as it is, and keeps it
        model.graph.nodes.insert(0, Node("Identity", "", {}, [source], [target], opset=model.opsets.setdefault("", 13)))
        return
    for user in dict.fromkeys(target.outputs):
        for index, read in enumerate(user.inputs):
            if read is target:
                user.set_input(index, source)


def _require_distinct_names(interface: list[Tensor]) -> None:
    by_name: dict[str, Tensor] = {}
    for tensor in interface:
        if by_name.setdefault(tensor.name, tensor) is not tensor:
            raise InputError(f"two of the new model's inputs and outputs would be named {tensor.name!r}; rename one")
