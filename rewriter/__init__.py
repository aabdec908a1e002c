"""What pass authors work with: the graph classes, patterns, rules and the pass manager."""

from onnx_opt.rewriter.edits import Rewriter
from onnx_opt.rewriter.io.model import Model
from onnx_opt.rewriter.ir.graph import Graph
from onnx_opt.rewriter.ir.node import Node
from onnx_opt.rewriter.ir.tensors import Constant, Tensor, Variable
from onnx_opt.rewriter.manager import PassManager, Repeat
from onnx_opt.rewriter.options import Options
from onnx_opt.rewriter.passes import Pass, RuleSet, rule
from onnx_opt.rewriter.patterns import Const, Maybe, OneOf, Op

__all__ = [
    "Const",
    "Constant",
    "Graph",
    "Maybe",
    "Model",
    "Node",
    "OneOf",
    "Op",
    "Options",
    "Pass",
    "PassManager",
    "Repeat",
    "Rewriter",
    "RuleSet",
    "Tensor",
    "Variable",
    "rule",
]
