"""Writes sizes as straight-line arithmetic: to print them, and to evaluate them in microseconds."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from onnx_opt.rewriter.ir.dims import Atom, Dim, Sym
from onnx_opt.runtime.cuda.ir.guards import Guard
from onnx_opt.runtime.cuda.ir.program import Signature

Evaluator = Callable[[list[int]], tuple[Any, ...] | None]


class SizeWriter:
    """Gives each atom a short name, and defines it before its first use."""

    def __init__(self, variables: dict[Atom, str]) -> None:
        self.definitions: list[str] = []
        self.functions: dict[str, Callable[..., Any]] = {}
        """What the definitions call, by name."""
        self._names = dict(variables)

    def text(self, size: Dim) -> str:
        if not isinstance(size, Sym):
            return repr(size)
        words = []
        for monomial, factor in sorted(size.terms.items(), key=lambda term: (-len(term[0]), term)):
            factors = [self._name(atom) for atom in monomial]
            if abs(factor) != 1 or not factors:
                factors.insert(0, str(abs(factor)))
            words += ["-" if factor < 0 else "+", "*".join(factors)]
        return " ".join(words).removeprefix("+ ")

    def conditions(self, guard: Guard) -> list[str]:
        size = self.text(guard.size)
        found = [f"{size} != {value}" for value in sorted(guard.excluded)]
        if guard.low == guard.high:
            return [f"{size} == {guard.low}"]
        low = "" if math.isinf(guard.low) else f"{guard.low} <= "
        high = "" if math.isinf(guard.high) else f" <= {guard.high}"
        return [f"{low}{size}{high}", *found] if low or high else found

    def _name(self, atom: Atom) -> str:
        if atom not in self._names:
            value = self._value(atom)
            name = f"s{len(self.definitions)}"
            while name in self._names.values():  # a model may call a dimension that
                name += "_"
            self._names[atom] = name
            self.definitions.append(f"{name} = {value}")
        return self._names[atom]

    def _value(self, atom: Atom) -> str:
        arguments = [self.text(argument) for argument in atom.args]
        if atom.kind == "floordiv":
            return " // ".join(text if text.isalnum() else f"({text})" for text in arguments)
        function: str = atom.kind
        if atom.function:
            function = f"{atom.kind}{len(self.functions)}"
            self.functions[function] = atom.function
        return f"{function}({', '.join(arguments)})"


def evaluator(signature: Signature, groups: Sequence[Sequence[Dim]]) -> Evaluator:
    """A function from a request's numbers to a tuple of values for each group, or to None if it fails a guard.

    The function is generated from integers and names of our own. No text of a model enters it.
    """
    names = {variable.atom: f"v{number}" for number, variable in enumerate(signature.variables)}
    writer = SizeWriter(names)
    lines = []
    for atom, position, step in signature.variables:
        lines += [f"{names[atom]} = numbers[{position}] // {step}", f"if {names[atom]} < 1: return None"]

    def add(statement: str, defined: int) -> None:
        lines.extend([*writer.definitions[defined:], statement])

    # A guard comes before the divisions that it protects, since guards are kept in the order in which they arose.
    for guard in signature.guards:
        defined = len(writer.definitions)
        add(f"if not ({' and '.join(writer.conditions(guard))}): return None", defined)
    defined = len(writer.definitions)
    add(f"if numbers != [{', '.join(map(writer.text, signature.numbers))}]: return None", defined)
    defined = len(writer.definitions)
    tuples = ("(" + "".join(f"{writer.text(size)}, " for size in group) + "), " for group in groups)
    add(f"return ({''.join(tuples)})", defined)
    scope: dict[str, Any] = dict(writer.functions)
    exec("\n    ".join(["def evaluate(numbers):", *lines]), scope)
    evaluate: Evaluator = scope["evaluate"]
    return evaluate
