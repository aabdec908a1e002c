"""Generates a kernel once for all the layers that differ only in their buffers."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from onnx_opt.runtime.cuda.ir.expressions import Apply, Buffer, Expr, Gather, Iota, Load, Reduce, Scalar
from onnx_opt.runtime.cuda.ir.launches import Argument, Kernel, Pointer, TensorMap


class KernelMemo:
    def __init__(self) -> None:
        self._made: dict[Hashable, tuple[Kernel, list[Buffer]]] = {}

    def kernel(self, generate: Callable[..., Kernel], *arguments: Any, **options: Any) -> Kernel:
        """What `generate` gives for these arguments."""
        form = _Form()
        key = generate, form.of(arguments), form.of(tuple(options.items())), tuple(form.parts)
        if key not in self._made:
            self._made[key] = generate(*arguments, **options), list(form.buffers)
        kernel, buffers = self._made[key]
        return _on_buffers(kernel, dict(zip(buffers, form.buffers, strict=True)))


def _on_buffers(kernel: Kernel, ours: Mapping[Buffer, Buffer]) -> Kernel:
    def moved(argument: Argument) -> Argument:
        if isinstance(argument, Pointer | TensorMap):
            return argument._replace(buffer=ours[argument.buffer])
        return argument

    return dataclasses.replace(
        kernel,
        arguments=tuple(map(moved, kernel.arguments)),
        reads=tuple(ours[buffer] for buffer in kernel.reads),
        writes=tuple(ours[buffer] for buffer in kernel.writes),
        traffic=tuple((count, ours[buffer]) for count, buffer in kernel.traffic),
    )


class _Form:
    """All that code depends on. Expressions and buffers are numbered as they are met."""

    def __init__(self) -> None:
        self.parts: list[object] = []
        self.buffers: dict[Buffer, int] = {}
        self._numbers: dict[Expr, int] = {}

    def of(self, value: Any) -> Hashable:
        if isinstance(value, Expr):
            return self._expr(value)
        if isinstance(value, Buffer):
            return self._buffer(value)
        if isinstance(value, tuple):
            return tuple(map(self.of, value))
        fields: Hashable = tuple(map(self.of, vars(value).values())) if dataclasses.is_dataclass(value) else value
        return fields

    def _buffer(self, buffer: Buffer) -> Hashable:
        number = self.buffers.setdefault(buffer, len(self.buffers))
        return number, buffer.dtype, buffer.size, buffer.contents is None, buffer.product is None, buffer.owns_gaps

    def _expr(self, expr: Expr) -> int:
        expr = expr.stored or expr
        if (number := self._numbers.get(expr)) is None:
            traits = expr.dtype, expr.shape, expr.half, expr.may_overflow_fp16, expr.heavy, expr.axes
            self.parts.append((type(expr), traits, self._own(expr)))
            number = self._numbers[expr] = len(self._numbers)
        return number

    def _own(self, expr: Expr) -> Hashable:
        if isinstance(expr, Apply):
            return expr.function, *map(self._expr, expr.operands)
        if isinstance(expr, Load):
            return self._buffer(expr.buffer), expr.strides, expr.offset
        if isinstance(expr, Iota):
            return expr.strides, expr.offset
        if isinstance(expr, Scalar):
            return repr(expr.value)  # tells the two zeros apart
        if isinstance(expr, Gather):
            return self.of(expr.fill), expr.checked, *map(self._expr, expr.children())
        assert isinstance(expr, Reduce)
        return expr.function, expr.window, expr.by_team, self._expr(expr.source)
