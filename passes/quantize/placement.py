"""Decides which tensors of a convolutional network are quantized, and which steps work on the integers."""

from __future__ import annotations

from collections.abc import Collection, Container, Sequence
from dataclasses import dataclass, field

from onnx_opt.passes.quantize.layers import Layer
from onnx_opt.passes.quantize.steps import Role, Step, leading_to
from onnx_opt.passes.quantize.targets import Target
from onnx_opt.rewriter import Node, Tensor
from onnx_opt.rewriter.ir.dtypes import FLOAT32


@dataclass
class Placement:
    steps: list[Step] = field(default_factory=list)
    """Those that read integers."""
    written: set[Tensor] = field(default_factory=set)
    """The results that exist only as integers."""
    reads: dict[Node, Tensor] = field(default_factory=dict)
    """Float nodes that read a tensor through its integers, because a kernel can then take them in."""

    @property
    def quantized(self) -> list[Tensor]:
        tensors = [tensor for step in self.steps for tensor in step.inputs]
        tensors += [tensor for step in self.steps for tensor in step.outputs if tensor in self.written]
        return list(dict.fromkeys([*tensors, *self.reads.values()]))


def place(steps: Sequence[Step], convs: Collection[Layer], calibrated: Container[Tensor], target: Target) -> Placement:
    """`convs` multiply integers. A tensor has one range, so all its readers share one QuantizeLinear."""
    if target.integer_results:
        return _in_integers(steps, set(convs), calibrated)
    placement = Placement([step for step in steps if step.layer in convs])
    inputs = {step.inputs[0] for step in placement.steps}
    for step in steps if target.integer_pools else ():
        # Rounding and clipping commute with a maximum, so the input can have the output's range at no cost.
        if (
            step.node.op == "MaxPool"
            and step.outputs[0] in inputs
            and step.inputs[0].only_user
            and step.inputs[0] in calibrated
        ):
            placement.reads[step.node] = step.inputs[0]
    beside_convs = inputs | {step.outputs[0] for step in placement.steps}
    for add, skip in _residuals(steps, placement.steps):
        if skip in beside_convs and skip in calibrated:
            placement.reads[add] = skip
    return placement


def _in_integers(steps: Sequence[Step], convs: set[Layer], calibrated: Container[Tensor]) -> Placement:
    """A step works on integers if it gets some and its result is wanted as such. Otherwise that only adds noise."""
    possible = [step for step in steps if step.layer or all(t in calibrated for t in (*step.inputs, *step.outputs))]
    wanted = set(leading_to(possible, convs))
    placement = Placement()
    for step in possible:
        writes = all(t in calibrated and t.dtype == FLOAT32 and not t.is_output for t in step.outputs)
        gets_integers = any(tensor in placement.written for tensor in step.inputs)
        # Taking a mean in integers spares converting the whole tensor.
        worthwhile = gets_integers and writes and (step in wanted or step.role is Role.SQUEEZE)
        if step.layer in convs if step.layer else worthwhile:
            placement.steps.append(step)
            placement.written.update(step.outputs if writes else ())
    return placement


def _residuals(steps: Sequence[Step], convs: Sequence[Step]) -> list[tuple[Node, Tensor]]:
    """Each Add that a convolution's kernel can apply, with its other input. Of two convolutions, the deeper does."""
    depths: dict[Tensor, int] = {}
    for step in steps:
        depth = (step.role is Role.CONV) + max(depths.get(tensor, 0) for tensor in step.inputs)
        depths.update(dict.fromkeys((*step.outputs, step.node.outputs[0]), depth))
    branches: dict[Node, Tensor] = {}
    for step in convs:
        output = step.node.outputs[0]
        add = output.only_user
        if add and add.is_op("Add") and (add not in branches or depths[output] > depths[branches[add]]):
            branches[add] = output
    return [(add, next(t for t in add.inputs if t is not branch)) for add, branch in branches.items()]
