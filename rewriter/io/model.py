"""A whole model, which converts to and from ONNX's message."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx

from onnx_opt.rewriter.io.reader import read_model
from onnx_opt.rewriter.io.writer import to_proto, to_skeleton
from onnx_opt.rewriter.ir.dtypes import Array
from onnx_opt.rewriter.ir.model import ModelData


class Model(ModelData):
    """A graph with its opsets, local functions and metadata."""

    def to_proto(self) -> onnx.ModelProto:
        """The model as one message that holds all its weights."""
        return to_proto(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickled as its proto with the weights apart, so neither its depth nor its size is a limit."""
        skeleton = to_skeleton(self)
        skeleton.join_nested()
        payloads = [None if data is None else data.ravel().view("uint8") for data in skeleton.payloads]
        return from_proto, (skeleton.proto, None, payloads)


def from_proto(proto: onnx.ModelProto, path: Path | None = None, payloads: Sequence[Array | None] = ()) -> Model:
    return Model(**vars(read_model(proto, path, payloads)))
