"""Which keys a query sees, as a function of their places in the text alone."""

from __future__ import annotations

import math
from dataclasses import dataclass

from onnx_opt.passes.fuse.attention.masks import NEGLIGIBLE
from onnx_opt.passes.generate.expressions import (
    FALSE,
    TRUE,
    Call,
    Expr,
    Number,
    UnprovenError,
    parts_of,
    substituted,
    variables_of,
)
from onnx_opt.passes.generate.formulas import Formulas
from onnx_opt.passes.generate.sizes import LENGTH, PAST, atom_of
from onnx_opt.rewriter import Tensor
from onnx_opt.rewriter.ir import dims
from onnx_opt.rewriter.ir.dims import Dim, Sym

ROW = dims.named("row")
HEAD = dims.named("head")
QUERY = dims.named("query")
"""A token's index among the new ones."""
KEY = dims.named("key")
"""A key's position in the text."""
DISTANCE = dims.named("distance")
"""How far a key lies before the query."""
_LATER = dims.named("later")
_BEYOND = dims.named("beyond")


@dataclass(frozen=True)
class Visibility:
    """What a mask does besides hiding later keys."""

    window: int | None = None
    """How many keys a query sees, its own included."""
    rest: Expr | None = None
    """A mask or a bias in ROW, HEAD, KEY and DISTANCE, where a window does not say all."""


def read_mask(formulas: Formulas, mask: Tensor, batch: Dim, heads: Dim, length: Dim, *, is_causal: bool) -> Visibility:
    """Shows that a token is treated alike however the text is cut into runs. Raises UnprovenError otherwise."""
    query = 0 if length == 1 else QUERY
    if (mask.shape or ())[-1:] != (PAST + length,):
        raise UnprovenError("an attention mask may not have one column for each key")
    element = formulas.spread(mask, (batch, heads, length, PAST + length), (ROW, HEAD, query, KEY))

    # Each case is written in variables that are free and at least zero, so that bounds decide every comparison.
    ahead = {atom_of(KEY): PAST + QUERY + 1 + _BEYOND, atom_of(LENGTH): QUERY + 2 + _BEYOND + _LATER}
    if length != 1 and not is_causal and not _hides(substituted(element, ahead)):
        raise UnprovenError("a token may see later ones")
    behind = {atom_of(PAST): KEY + DISTANCE - query, atom_of(LENGTH): QUERY + 1 + _LATER}
    visible = substituted(element, behind)
    if not variables_of(visible).isdisjoint(map(atom_of, (QUERY, _LATER))):
        raise UnprovenError("an attention mask depends on how the text is cut into runs")
    if _shows(visible):
        return Visibility()
    window = _window(visible)
    return Visibility(rest=visible) if window is None else Visibility(window=window)


def _window(visible: Expr) -> int | None:
    """The distance from which keys are hidden, if that is all the mask does."""
    for part in parts_of(visible):
        if not (isinstance(part, Call) and part.op == "LessOrEqual" and isinstance(difference := part.args[0], Sym)):
            continue
        offset = abs(difference.terms.get((), 0))
        for width in {max(offset, 1), offset + 1}:
            near = substituted(visible, {atom_of(DISTANCE): dims.unknown((0, width - 1))})
            far = substituted(visible, {atom_of(DISTANCE): dims.unknown((width, math.inf))})
            if _shows(near) and _hides(far):
                return width
    return None


def _shows(element: Expr) -> bool:
    return element == TRUE or (isinstance(element, Number) and element != FALSE and element.value == 0)


def _hides(element: Expr) -> bool:
    """Whether this leaves a key no weight. A bias that is added to it is taken to be small, as fusion takes it."""
    if isinstance(element, Number):
        return element == FALSE or bool(element.value <= NEGLIGIBLE)
    if not isinstance(element, Call):
        return False
    if element.op in ("Add", "Min"):
        return any(map(_hides, element.args))
    operands = {"Where": element.args[1:], "Max": element.args}.get(element.op)
    return operands is not None and all(map(_hides, operands))
