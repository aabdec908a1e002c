"""`register_operator`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from onnx_opt.rewriter.errors import InputError
from onnx_opt.rewriter.ir.node import standard_as_empty
from onnx_opt.rewriter.ops import all_operators, operator

F = TypeVar("F", bound=Callable[..., Any])

_BUILT_IN = frozenset((each.domain, each.name) for each in all_operators())


def register_operator(name: str, *, domain: str, since: int = 1, on_device: bool = False) -> Callable[[F], F]:
    """Decorate `compute(xp, *inputs, **attributes)` to run this operator in every later Session of this process.

    It returns an array or a tuple of them, and never changes its inputs. Omitted inputs are None.
    since: the first version of `domain` that it applies to.
    on_device: on a GPU, pass CuPy as `xp` and leave the arrays there. Otherwise `xp` is always NumPy.
    """
    domain = standard_as_empty(domain)
    if (domain, name) in _BUILT_IN:
        raise InputError(f"{name} is built in, and passes rely on its meaning; give yours a domain of its own")
    # Nothing is known of the function, so passes must neither fold nor merge its nodes.
    return operator(name, domain=domain, since=since, random=True, numpy_only=not on_device)
