"""Turns the sizes of the request at hand into a program's variables."""

from __future__ import annotations

from collections.abc import Hashable, Mapping

from onnx_opt.rewriter import Tensor
from onnx_opt.rewriter.ir import dims
from onnx_opt.rewriter.ir.dims import Dim, Sym
from onnx_opt.rewriter.ops.registry import Value
from onnx_opt.runtime.cuda.ir.guards import ShapeEnv
from onnx_opt.runtime.cuda.ir.program import Signature, Variable
from onnx_opt.runtime.cuda.ir.sizes import atom_of, known_step
from onnx_opt.runtime.cuda.lowering.analysis import GraphAnalysis


class Request:
    """The tensors that a stage has read so far. Unless `is_symbolic`, the program is for their very sizes."""

    def __init__(
        self, analysis: GraphAnalysis, env: ShapeEnv, values: Mapping[Tensor, Value], *, is_symbolic: bool
    ) -> None:
        self.values = values
        self.forms: dict[Tensor, Hashable] = {}
        self._analysis = analysis
        self._env = env
        self._is_symbolic = is_symbolic
        self._sizes: dict[Tensor, list[Dim]] = {}
        self._numbers: list[Dim] = []
        self._variables: list[Variable] = []
        self._by_inference: dict[Dim, Dim] = {}

    def read(self, tensor: Tensor) -> list[Dim]:
        """The tensor's `numbers`, in symbols."""
        if tensor not in self.forms:
            value = self.values[tensor]
            self.forms[tensor] = self._analysis.form(tensor, value)
            numbers = self._analysis.numbers(tensor, value)
            inferred = _inferred(tensor, len(numbers), is_keyed=self._analysis.is_keyed(tensor, value))
            first = len(self._numbers)
            for at, (number, known) in enumerate(zip(numbers, inferred, strict=True)):
                self._numbers.append(self._size(f"{tensor.name}[{at}]", number, known))
            self._sizes[tensor] = self._numbers[first:]
        return [self._simplified(size) for size in self._sizes[tensor]]

    def signature(self) -> Signature:
        forms = tuple(self.forms.values())
        return Signature(tuple(self.forms), forms, tuple(self._variables), tuple(self._numbers), self._env.guards)

    def _size(self, name: str, number: int, inferred: Dim) -> Dim:
        """Sizes share a variable only if inference shows them equal, never because they happen to be."""
        if not self._is_symbolic or number < 1 or not isinstance(inferred, Sym):
            return number
        known = self._by_inference.get(inferred)
        if known is not None and self._env.hint(known) == number:
            return known
        step = known_step(inferred) if number % known_step(inferred) == 0 else 1
        atom = atom_of(inferred)
        variable = self._env.variable(inferred if atom and atom.kind == "named" else dims.named(name), number // step)
        assert variable.atom
        self._variables.append(Variable(variable.atom, len(self._numbers), step))
        self._by_inference[inferred] = variable * step
        return variable * step

    def _simplified(self, size: Dim) -> Dim:
        step = known_step(size)
        return self._env.extent(self._env.simplified(size // step)) * step if isinstance(size, Sym) else size


def _inferred(tensor: Tensor, count: int, *, is_keyed: bool) -> list[Dim]:
    if is_keyed:
        known = None if tensor.info.value is None else tensor.info.elements
    else:
        known = None if tensor.shape is None else list(tensor.shape)
    return known if known is not None and len(known) == count else [dims.unknown() for _ in range(count)]
