"""The named passes, and the order in which each target runs them."""

from __future__ import annotations

import difflib
from collections.abc import Iterable

from onnx_opt.passes.fuse import FUSE
from onnx_opt.passes.lower import LOWER
from onnx_opt.passes.lower.ranges import fold_range
from onnx_opt.passes.simplify import CANONICALIZE, COMPACT
from onnx_opt.rewriter import Pass, Repeat
from onnx_opt.rewriter.errors import InputError

TARGETS = ("portable", "cuda")
_BASE = [*CANONICALIZE, fold_range]


def pipeline(target: str = "portable", *, skip: Iterable[str] = ()) -> list[Pass]:
    """The passes that `optimize` runs for a target."""
    if target not in TARGETS:
        raise InputError(f"unknown target {target!r}; choose {' or '.join(TARGETS)}")
    stages = [_BASE, _BASE + FUSE, _BASE + FUSE + COMPACT]
    if target == "cuda":
        stages.append(LOWER + _BASE)
    skipped = {get(name) for name in skip}
    return [Repeat(each for each in stage if each not in skipped) for stage in stages]


def available() -> dict[str, Pass]:
    """Every pass by name."""
    return {each.name: each for each in (*_BASE, *FUSE, *COMPACT, *LOWER)}


def get(name: str) -> Pass:
    passes = available()
    if name not in passes:
        close = difflib.get_close_matches(name, passes, n=1)
        raise InputError(
            f"unknown pass {name!r}; " + (f"did you mean {close[0]!r}?" if close else "see `onnx-opt passes`")
        )
    return passes[name]
