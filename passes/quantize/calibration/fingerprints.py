"""Tells whether statistics were gathered for a model."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from onnx_opt.passes.quantize.layers import Layer
from onnx_opt.rewriter import Constant, Graph
from onnx_opt.rewriter.ir import dtypes

_SAMPLED_VALUES = 4096


@dataclass(frozen=True)
class Fingerprint:
    layers: str
    """Of the layers that version 1 of the calibration file knows. It has nothing else."""
    graphs: tuple[str, ...] = ()
    """Of the whole graph, as it was given and as it was optimized.

    The first outlasts changes to the optimizer, and the second is the same for a model and its optimized copy.
    """

    def matches(self, other: Fingerprint) -> bool:
        if self.layers != other.layers:
            return False
        return not self.graphs or not other.graphs or bool(set(self.graphs) & set(other.graphs))


def layers_digest(layers: Sequence[Layer]) -> str:
    digest = hashlib.sha256()
    for layer in layers:
        if layer.in_version_1:
            digest.update(repr((layer.kind.value, layer.weight.shape)).encode())
            digest.update(_sample(layer.weight))
    return digest.hexdigest()


def graph_digest(graph: Graph) -> str:
    """Covers operators, attributes and float constants, but neither names nor the order of nodes."""
    lines = []
    for node in graph.walk():
        plain = sorted((name, value) for name, value in node.attrs.items() if _is_plain(value))
        digest = hashlib.sha256(repr((node.domain, node.op, plain)).encode())
        for tensor in (*node.inputs, *node.attrs.values()):
            if isinstance(tensor, Constant) and dtypes.is_float(tensor.dtype) and tensor.size:
                digest.update(_sample(tensor))
        lines.append(digest.digest())
    return hashlib.sha256(b"".join(sorted(lines))).hexdigest()


def _is_plain(value: object) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, list | tuple) else isinstance(value, int | float | str)


def _sample(constant: Constant) -> bytes:
    return constant.values.flat[:: -(-constant.size // _SAMPLED_VALUES)].tobytes()
