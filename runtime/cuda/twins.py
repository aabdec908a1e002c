"""Generates a kernel once for all the layers of a plan that differ only in their buffers."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

from onnx_opt.runtime.cuda.launches import Kernel, Launch, LibraryLaunch, Pointer
from onnx_opt.runtime.cuda.trace.expressions import Apply, Buffer, Expr, Gather, Iota, Load, Reduce, Scalar

T = TypeVar("T")


class Twins:
    def __init__(self) -> None:
        self._made: dict[Hashable, tuple[Kernel, list[Buffer]]] = {}

    def kernel(self, generate: Callable[..., Kernel], *arguments: Any, **options: Any) -> Kernel:
        """What `generate` gives for these arguments."""
        form = Form()
        key = generate, form.of(arguments), form.of(tuple(options.items())), tuple(form.parts)
        if (twin := self._made.get(key)) is None:
            twin = self._made[key] = generate(*arguments, **options), list(form.buffers)
        return _kernel_on(twin[0], dict(zip(twin[1], form.buffers, strict=True)))


def view_on(view: Load, ours: Mapping[Buffer, Buffer]) -> Load:
    return Load(ours[view.buffer], view.dtype, view.shape, view.strides, view.offset)


def launch_on(launch: Launch, ours: Mapping[Buffer, Buffer]) -> Launch:
    """The same work on other buffers."""
    if isinstance(launch, Kernel):
        return _kernel_on(launch, ours)
    views = {name: view_on(x, ours) for name, x in vars(launch.call).items() if isinstance(x, Load)}
    return LibraryLaunch(_altered(launch.call, key=launch.call.key, **views), launch.variant)


def _kernel_on(kernel: Kernel, ours: Mapping[Buffer, Buffer]) -> Kernel:
    return _altered(
        kernel,
        arguments=[Pointer(ours[a.buffer], a.offset) if isinstance(a, Pointer) else a for a in kernel.arguments],
        reads=[ours[buffer] for buffer in kernel.reads],
        writes=[ours[buffer] for buffer in kernel.writes],
    )


def _altered(original: T, **fields: object) -> T:
    """Several times as fast as `dataclasses.replace`, which is felt in the time to plan a new shape."""
    twin = object.__new__(type(original))
    vars(twin).update(vars(original), **fields)
    return twin


class Form:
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
            traits = expr.dtype, expr.shape, expr.half, expr.wide, expr.heavy, expr.axes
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
