"""Nodes that return their input."""

from onnx_opt.rewriter import Op, Rewriter, RuleSet, Tensor, rule


@rule(Op("Identity", "x"))
def remove_identity(rw: Rewriter, x: Tensor) -> Tensor:
    return x


remove_no_ops = RuleSet("remove-no-ops", "Remove nodes that return their input unchanged.", [remove_identity])
