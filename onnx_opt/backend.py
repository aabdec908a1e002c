"""The `onnx.backend` interface: pass this module wherever a backend is expected."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from onnx_opt.rewriter.errors import InputError, OnnxOptError
from onnx_opt.rewriter.ir import dtypes
from onnx_opt.sessions.session import Session

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]

_SESSION_OPTIONS = ("precision", "keep_io_types")


class _Prepared(base.BackendRep):
    def __init__(self, session: Session) -> None:
        self._session = session
        self._names = [arg.name for arg in (*session.get_inputs(), *session.get_overridable_initializers())]
        self._results = base.namedtupledict("Outputs", [arg.name for arg in session.get_outputs()])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` is a dict, a list in the model's order, or one array. Outputs are indexed by position or name."""
        if not isinstance(inputs, Mapping):
            values = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(values) > len(self._names):
                raise InputError(f"{len(values)} values were given for the inputs {self._names}; pass one for each")
            inputs = dict(zip(self._names, values, strict=False))
        return self._results(*self._session.run(None, inputs))


def prepare(model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> base.BackendRep:
    """`device` is "CPU", "CUDA" or "CUDA:N". Of the keywords, which test runners add to, Session's are used."""
    options = {name: kwargs[name] for name in _SESSION_OPTIONS if name in kwargs}
    return _Prepared(Session(model, device=device.lower(), **options))


def run_model(model: onnx.ModelProto, inputs: Any, device: str = "CPU", **kwargs: Any) -> tuple[Any, ...]:
    return prepare(model, device, **kwargs).run(inputs)


def run_node(
    node: onnx.NodeProto, inputs: Sequence[Any], device: str = "CPU", outputs_info: object = None, **kwargs: Any
) -> tuple[Any, ...]:
    """Run one node on a value for each input that it names, at `opset_version` or else the newest."""
    names = [name for name in node.input if name]
    if len(names) != len(inputs):
        raise InputError(f"{len(inputs)} values were given for the inputs {names}; pass one for each")
    feed = {name: np.asarray(value) for name, value in zip(names, inputs, strict=True)}
    declared = [onnx.helper.make_tensor_value_info(name, dtypes.to_onnx(x.dtype), x.shape) for name, x in feed.items()]
    results = [onnx.ValueInfoProto(name=name) for name in node.output if name]
    version = kwargs.get("opset_version") or _newest_version(node.domain)
    graph = onnx.helper.make_graph([node], node.op_type, declared, results)
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid(node.domain, version)])
    return run_model(model, feed, device, **kwargs)


def is_compatible(model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
    try:
        prepare(model, device, **kwargs)
    except OnnxOptError:
        return False
    return True


def supports_device(device: str) -> bool:
    return is_compatible(onnx.helper.make_model(onnx.helper.make_graph([], "empty", [], [])), device)


def _newest_version(domain: str) -> int:
    return max((schema.since_version for schema in onnx.defs.get_all_schemas() if schema.domain == domain), default=1)
