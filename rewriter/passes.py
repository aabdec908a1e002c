"""What a pass is, and the kinds that are made from rules and from GraphSurgeon functions."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from onnx_opt.rewriter.edits import Rewriter
from onnx_opt.rewriter.ir.node import Node
from onnx_opt.rewriter.patterns import MATCHED_NODES, Op, Pattern, roots

# Before this opset, operators such as Add broadcast by attributes, which rules do not expect.
OLDEST_OPSET = 7


class Pass:
    """A named change to a model. Subclass it, and edit through the rewriter in `run`."""

    name: str = ""
    description: str = ""
    exact: bool = True
    """False if results may change by rounding."""

    def run(self, rw: Rewriter) -> None:
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"<pass {self.name}>"


class Rule(Pass):
    """A pattern and the function that builds its replacement. Made by `rule`."""

    def __init__(self, pattern: Pattern, build: Callable[..., Any], *, exact: bool, since: int) -> None:
        self.name = pass_name(build)
        self.description = summary(build)
        self.exact = exact
        self.roots = roots(pattern)
        self._build = build
        self._since = since
        self._parameters = list(inspect.signature(build).parameters)[1:]

    def run(self, rw: Rewriter) -> None:
        RuleSet(self.name, self.description, [self]).run(rw)

    def apply(self, rw: Rewriter, root: Op, node: Node) -> bool:
        """Try each way in which `root` matches `node`, until one is replaced."""
        for captures in root.match_node(node, {}):
            if not rw.can_use(self._since):
                rw.decline(f"needs opset {self._since}")
                return False
            if rw.options.keep and any(matched.name in rw.options.keep for matched in captures[MATCHED_NODES]):
                rw.decline("a matched node is to be kept")
                continue
            if any(not matched.domain and matched.opset < OLDEST_OPSET for matched in captures[MATCHED_NODES]):
                return False
            result = self._build(rw, **{name: captures[name] for name in self._parameters if name in captures})
            if result is not None:
                self._replace(rw, node, result if isinstance(result, list | tuple) else [result])
                return True
            rw.settle()
            if node.graph is None:
                return True
        return False

    def _replace(self, rw: Rewriter, node: Node, results: Any) -> None:
        if any(tensor.is_used for tensor in node.outputs[len(results) :]):
            rw.decline("another output of the node is in use")
            return
        for old, new in zip(list(node.outputs), results, strict=False):
            if new is not None and old.is_used:
                rw.replace(old, new)


def rule(pattern: Pattern, *, exact: bool = True, since: int = OLDEST_OPSET) -> Callable[[Callable[..., Any]], Rule]:
    """Make a pass from `build(rw, **captures)`.

    It returns what replaces the matched node's output (a list, for several), or `rw.decline(reason)`.
    `exact=False` says that results may change by rounding. `since` is the least opset that it needs.
    """
    return lambda build: Rule(pattern, build, exact=exact, since=since)


class RuleSet(Pass):
    """Rules that share one sweep. At each node they are tried in order, until one applies."""

    def __init__(self, name: str, description: str, rules: Iterable[Rule]) -> None:
        self.name = name
        self.description = description
        self.rules = list(rules)
        self.exact = all(each.exact for each in self.rules)
        self._by_op: dict[str, list[tuple[Rule, Op]]] = defaultdict(list)
        for each in self.rules:
            for root in each.roots:
                for op in root.ops:
                    self._by_op[op].append((each, root))

    def run(self, rw: Rewriter) -> None:
        for node in rw.nodes():
            for each, root in self._by_op.get(node.op, ()):
                if each.apply(rw, root, node):
                    break


def pass_name(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", type(function).__name__).strip("_").replace("_", "-")


def summary(function: Callable[..., Any]) -> str:
    return (inspect.getdoc(function) or "").partition("\n")[0]
