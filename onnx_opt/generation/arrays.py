"""Feeds for decoders and encoders."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from onnx_opt.feeds.signature import NodeArg
from onnx_opt.passes.generate.signature import Signature
from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.dtypes import INT64, Array, DType
from onnx_opt.sessions.session import Session


def element_type(described: NodeArg) -> DType:
    name = described.type.removeprefix("tensor(").removesuffix(")")
    return dtypes.from_onnx(onnx.TensorProto.DataType.Value(name.upper()))


def padded(rows: Sequence[Sequence[int]]) -> Array:
    """A matrix, with zeros after the shorter rows."""
    matrix = np.zeros((len(rows), max(map(len, rows))), INT64)
    for target, row in zip(matrix, rows, strict=True):
        target[: len(row)] = row
    return matrix


def text_feed(signature: Signature, tokens: Array, past: int) -> dict[str, Array]:
    """The tokens, the mask and the positions for texts without padding that have `past` tokens cached."""
    batch, length = tokens.shape
    positions = np.arange(past, past + length)
    feed = {
        signature.tokens: tokens,
        signature.mask: np.ones((batch, past + length), INT64),
        signature.positions: np.tile(positions, (batch, 1)),
        signature.slots: positions,
    }
    return {name: values for name, values in feed.items() if name is not None}


def run_by_name(session: Session, values: Mapping[str, Any]) -> dict[str, Any]:
    """All outputs, from those of `values` that the model takes. They are converted to its types."""
    wanted = {each.name: element_type(each) for each in session.get_inputs() if each.name in values}
    feed = {name: values[name].astype(dtype, copy=False) for name, dtype in wanted.items()}
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, feed), strict=True))
