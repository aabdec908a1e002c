"""The pass that carries every node, one change of its operator at a time, to another opset."""

from __future__ import annotations

import functools
import warnings

import onnx

from onnx_opt.passes.opset.adapter import CannotConvertError, require
from onnx_opt.passes.opset.downgrades import DOWNGRADES
from onnx_opt.passes.opset.runtimes import OWN_OPERATORS, newest_loadable
from onnx_opt.passes.opset.upgrades import UPGRADES
from onnx_opt.passes.prepare.expansion import expand
from onnx_opt.passes.simplify.inlining import called_operators, splice
from onnx_opt.rewriter import Model, Node, Pass, Rewriter, Tensor
from onnx_opt.rewriter.errors import InputError, UnsupportedError
from onnx_opt.rewriter.io.attributes import default_attribute, same_meaning, schema_of
from onnx_opt.rewriter.io.functions import FunctionKey
from onnx_opt.rewriter.io.reader import instantiate
from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.node import standard_as_empty
from onnx_opt.rewriter.literals import lift_constant_node
from onnx_opt.rewriter.passes import OLDEST_OPSET

OLDEST_TARGET = 11
NEWEST_OPSET = 29
"""The last opset whose changes the adapters cover."""
_FUNCTIONS_FROM_IR = 8
_TYPES_FROM_IR = {"float8_e8m0": 12, "float8": 9, "float4": 11, "int4": 10, "int2": 13}


class ConvertOpset(Pass):
    """Convert the model to version `opset` of the standard operators, or raise UnsupportedError.

    A model that ONNX Runtime could no longer load there is taken only as far as it can go, with a warning.
    """

    name = "convert-opset"
    description = "Convert the model to another version of the standard operators."

    def __init__(self, opset: int) -> None:
        self.opset = opset

    def run(self, rw: Rewriter) -> None:
        model = rw.model
        if model.opset == self.opset:
            return
        self._check_range(model)
        target = self._runnable_target(model)
        _convert_functions(rw, target)
        for node in rw.nodes():
            if node.is_op("Constant") and len(node.attrs) == 1 and not rw.keeps(node):
                lift_constant_node(rw, node)
            elif not node.domain and not model.function_of(node):
                _convert(rw, node, target)
        is_lower = target < model.opset
        model.opsets[""] = target
        for graph in (model.graph, *model.graph.subgraphs(recursive=True)):
            graph.opset = target
        needed = _least_ir_version(model)
        model.ir_version = min(model.ir_version, needed) if is_lower else max(model.ir_version, needed)
        rw.changes += 1

    def _check_range(self, model: Model) -> None:
        newest = min(NEWEST_OPSET, onnx.defs.onnx_opset_version())
        if not OLDEST_TARGET <= self.opset <= newest:
            raise InputError(f"cannot convert to opset {self.opset}; choose one from {OLDEST_TARGET} to {newest}")
        if "" in model.opsets and not OLDEST_OPSET <= model.opset <= newest:
            raise UnsupportedError(
                f"cannot convert from opset {model.opset}, only from {OLDEST_OPSET} to {newest}; "
                "keep the model's opset, or export it again"
            )

    def _runnable_target(self, model: Model) -> int:
        target, obstacle = newest_loadable(model, self.opset)
        if obstacle:
            warnings.warn(
                f"converting to opset {target} instead of {self.opset}: ONNX Runtime cannot {obstacle} in later ones",
                stacklevel=2,
            )
        return target


def _convert(rw: Rewriter, node: Node, target: int) -> None:
    source, label = node.opset, node.label
    if node.op in OWN_OPERATORS and schema_of("", node.op, source) is None:
        node.opset = target
        return
    try:
        require(schema_of("", node.op, source), f"opset {source} has no such operator")
        while node.opset != target and any(tensor.is_used for tensor in node.outputs):
            (_step_up if node.opset < target else _step_down)(rw, node)
        if node.opset == target and not same_meaning("", node.op, source, target):
            _check_signature(node)
    except CannotConvertError as reason:
        raise UnsupportedError(
            f"{label} cannot be converted from opset {source} to {target}: {reason}; "
            "choose another opset, or keep the model's"
        ) from None


def _step_up(rw: Rewriter, node: Node) -> None:
    node.opset += 1
    if adapter := UPGRADES.get((node.op, node.opset)):
        adapter(rw, node)


def _step_down(rw: Rewriter, node: Node) -> None:
    if adapter := DOWNGRADES.get((node.op, node.opset)):
        adapter(rw, node)
    if not any(tensor.is_used for tensor in node.outputs):
        return
    older = schema_of("", node.op, node.opset - 1)
    if older is None:
        require(expand(rw, node), f"the operator does not exist before opset {node.opset}")
        return
    for name in [name for name in node.attrs if name not in older.attributes]:
        default = default_attribute("", node.op, node.opset, name)
        require(node.attrs.pop(name) == default, f"its attribute {name} does not exist before opset {node.opset}")
    node.opset -= 1


def _check_signature(node: Node) -> None:
    schema = onnx.defs.get_schema(node.op, node.opset)
    require(not schema.deprecated, "the operator is deprecated there")
    require(schema.min_input <= len(node.inputs) <= schema.max_input, "it has another number of inputs there")
    require(len(node.outputs) <= schema.max_output, "it has fewer outputs there")
    bound: dict[str, str] = {}
    for tensors, formals in zip((node.inputs, node.outputs), _parameters(node.op, node.opset), strict=True):
        for index, tensor in enumerate(tensors):
            variable, allowed = formals[min(index, len(formals) - 1)]
            if kind := _type_name(tensor):
                require(any(kind in each for each in allowed), f"{tensor.name!r} cannot be {tensor.dtype} there")
                require(not variable or bound.setdefault(variable, kind) == kind, "its types must be equal there")


@functools.cache
def _parameters(op: str, opset: int) -> list[list[tuple[str, frozenset[str]]]]:
    """For each input and output: its type variable, if all that share it must be equal, and the allowed types."""
    schema = onnx.defs.get_schema(op, opset)
    return [
        [(formal.type_str if formal.is_homogeneous else "", frozenset(formal.types)) for formal in formals]
        for formals in (schema.inputs, schema.outputs)
    ]


def _type_name(tensor: Tensor) -> str:
    if not tensor.name or tensor.dtype is None:
        return ""
    return f"({onnx.TensorProto.DataType.Name(dtypes.to_onnx(tensor.dtype)).lower()})"


def _convert_functions(rw: Rewriter, opset: int) -> None:
    """Relabel the local functions that need no other change. The rest are inlined: adapters need types and values."""
    functions = rw.model.functions
    has_no_functions = opset < rw.opset and _ir_version_of("", opset) < _FUNCTIONS_FROM_IR
    inlined = {key for key, function in functions.items() if has_no_functions or not _holds_in(function, opset)}
    while callers := {
        key for key in functions.keys() - inlined if inlined & set(called_operators(functions[key].node))
    }:
        inlined |= callers
    for _ in range(len(inlined)):
        if not _inline_calls(rw, inlined):
            break
    rw.model.functions = {key: _relabelled(body, opset) for key, body in functions.items() if key not in inlined}


def _inline_calls(rw: Rewriter, keys: set[FunctionKey]) -> bool:
    found = False
    for call in rw.nodes():
        if (key := (call.domain, call.op, call.overload)) in keys:
            function, found = rw.model.functions[key], True
            nodes, results = instantiate(function, call, rw.model.opsets)
            for entry in function.opset_import:
                rw.model.opsets.setdefault(standard_as_empty(entry.domain), entry.version)
            splice(rw, call, nodes, results)
    return found


def _holds_in(function: onnx.FunctionProto, opset: int) -> bool:
    source = next((entry.version for entry in function.opset_import if not standard_as_empty(entry.domain)), opset)
    ops = {op for domain, op, _ in called_operators(function.node) if not domain}
    if source > opset:
        return all(same_meaning("", op, source, opset) for op in ops)
    return not any(op in ops and source < changed <= opset for op, changed in UPGRADES)


def _relabelled(function: onnx.FunctionProto, opset: int) -> onnx.FunctionProto:
    twin = onnx.FunctionProto()
    twin.CopyFrom(function)
    for entry in twin.opset_import:
        if not standard_as_empty(entry.domain):
            entry.version = opset
    return twin


def _least_ir_version(model: Model) -> int:
    """Runtimes refuse a newer IR version than they know, whatever the opset."""
    versions = [_ir_version_of(domain, version) for domain, version in model.opsets.items()]
    for (_, _, overload), function in model.functions.items():
        versions.append(10 if overload else 9 if function.attribute_proto else _FUNCTIONS_FROM_IR)
    tensors = {*model.graph.inputs, *(x for node in model.graph.walk() for x in (*node.inputs, *node.outputs))}
    for name in {str(tensor.dtype) for tensor in tensors}:
        versions.append(next((version for part, version in _TYPES_FROM_IR.items() if part in name), 0))
    if any(tensor.declared and tensor.declared.type.HasField("optional_type") for tensor in tensors):
        versions.append(8)
    return max(versions)


def _ir_version_of(domain: str, opset: int) -> int:
    return int(onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid(domain, opset)], ignore_unknown=True))
