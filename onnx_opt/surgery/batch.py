"""Frees or fixes the batch of all the inputs that have one."""

from __future__ import annotations

from onnx_opt.optimization.edits import Edits
from onnx_opt.optimization.optimizer import apply
from onnx_opt.passes.surgery.interface import required_inputs
from onnx_opt.rewriter import Model
from onnx_opt.rewriter.errors import InputError
from onnx_opt.rewriter.io.declarations import plain_shape
from onnx_opt.surgery.checking import Checked


def set_batch(model: Model, size: int | str, *, verify: bool) -> list[Checked]:
    """In place. Returns the check that was made, if any."""
    shapes = {tensor.name: shape for tensor in required_inputs(model) if (shape := plain_shape(tensor))}
    if not shapes:
        raise InputError("no input has a first axis to be the batch; leave --batch out")
    present = max(shapes.values(), key=len)[0]
    batched = {name: [size, *shape[1:]] for name, shape in shapes.items() if shape[0] == present}
    edits = Edits(batched, dims={}, cut_inputs=[], cut_outputs=[], freeze_initializers=False)
    edited = edits.apply(model)
    outcome = apply(model, [], verify=verify, unshaped=edited.cut)
    outcome.warn_of_gaps()
    edits.finish(model)
    found = outcome.verification
    return [Checked("the batch", found.engine, len(found.feeds), found.largest_error)] if found else []
