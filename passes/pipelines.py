"""The named passes, and the order in which each target runs them."""

from __future__ import annotations

import difflib
from collections.abc import Iterable

from onnx_opt.passes.fuse import FUSE
from onnx_opt.passes.lower import LOWER
from onnx_opt.passes.lower.ranges import fold_range
from onnx_opt.passes.simplify import CANONICALIZE, COMPACT, FINISH, TIDY
from onnx_opt.rewriter import Pass, Repeat
from onnx_opt.rewriter.errors import InputError

TARGETS = ("portable", "cuda")
_BASE = [*CANONICALIZE, fold_range]


def pipeline(target: str = "portable", *, skip: Iterable[str] = ()) -> list[Pass]:
    """The passes that `optimize` runs for a target."""
    if target not in TARGETS:
        raise InputError(f"unknown target {target!r}; choose {' or '.join(TARGETS)}")
    skipped = {get(name) for name in skip}

    def once(passes: list[Pass]) -> list[Pass]:
        return [each for each in passes if each not in skipped]

    repeated = [_BASE, _BASE + FUSE, _BASE + FUSE + COMPACT, *([LOWER + _BASE] if target == "cuda" else [])]
    return [*(Repeat(once(stage)) for stage in repeated), *once(FINISH), Repeat(once(_BASE)), *once(TIDY)]


def available() -> dict[str, Pass]:
    """Every pass by name."""
    return {each.name: each for each in (*_BASE, *FUSE, *COMPACT, *LOWER, *FINISH, *TIDY)}


def get(name: str) -> Pass:
    passes = available()
    if name not in passes:
        close = difflib.get_close_matches(name, passes, n=1)
        raise InputError(
            f"unknown pass {name!r}; " + (f"did you mean {close[0]!r}?" if close else "see `onnx-opt passes`")
        )
    return passes[name]
