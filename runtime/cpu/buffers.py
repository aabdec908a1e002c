"""Who owns the memory of a host array."""

from __future__ import annotations

import mmap
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np

from onnx_opt.rewriter import Constant, Graph, Variable
from onnx_opt.rewriter.io.wire import write_bytes
from onnx_opt.rewriter.ir.dtypes import STRING, Array

_WORTH_PAGING_OUT = 4 * 2**20
_ALIGNMENT = 64


def read_only(value: Any) -> Any:
    """A view that cannot be written. Every view of it inherits that, which is how `owned` knows them."""
    if isinstance(value, np.ndarray):
        value = value.view()
        value.flags.writeable = False
    elif isinstance(value, list):
        return [read_only(item) for item in value]
    return value


def owned(value: Any, taken: set[int]) -> Any:
    """`value`, copied unless it is all of a fresh buffer that is not yet in `taken`."""
    if isinstance(value, list):
        return [owned(item, taken) for item in value]
    if not isinstance(value, np.ndarray):
        return value
    root = _root(value)
    flags = value.flags
    if flags.writeable and flags.c_contiguous and root.nbytes == value.nbytes and id(root) not in taken:
        taken.add(id(root))
        return value
    return value.copy()


def page_out_replaced_weights(original: Graph, prepared: Graph) -> None:
    """Move the weights that only `original` still holds to a nameless file, from which they are mapped."""
    in_use = {id(_root(array)) for _, array in _weights(prepared)}
    idle = [
        (constant, array)
        for constant, array in _weights(original)
        if id(root := _root(array)) not in in_use and not isinstance(root.base, mmap.mmap)
    ]
    if sum(array.nbytes for _, array in idle) < _WORTH_PAGING_OUT:
        return
    offsets = []
    try:
        with tempfile.TemporaryFile() as file:
            for _, array in idle:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                offsets.append(file.tell())
                write_bytes(file, array)
            file.flush()
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError:
        return  # without room on disk they stay in memory
    for (constant, array), offset in zip(idle, offsets, strict=True):
        constant.values = np.ndarray(array.shape, array.dtype, mapped, offset)


def _weights(graph: Graph) -> Iterator[tuple[Constant, Array]]:
    defaults = [tensor.default for tensor in graph.inputs if isinstance(tensor, Variable)]
    held = [value for node in graph.walk() for value in (*node.inputs, *node.attrs.values())]
    for constant in {each: None for each in (*defaults, *held, *graph.outputs) if isinstance(each, Constant)}:
        if isinstance(constant.stored, np.ndarray) and constant.dtype != STRING and constant.size:
            yield constant, constant.stored


def _root(array: Array) -> Array:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array
