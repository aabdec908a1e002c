"""Limits the kernels that are compiled only to be timed, so that a large model's first result is not late."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from onnx_opt.runtime.cuda.schedule.tuning import Question

MOST_CANDIDATES = 180
"""A pipeline counts twice, since it takes twice as long to compile."""
_LAUNCH_WORK = 3e9
"""The operations that the shortest kernel's time is worth."""
_CHANCE = 0.4
"""How likely a candidate is to win, against the one ranked before it."""


def within_budget(questions: Sequence[Question]) -> list[Question]:
    """Without the candidates that promise least: the late ones of rare, small problems. Libraries compile nothing."""
    counts = Counter(question.choice.problem for question in questions)
    promises: dict[tuple[str, str], float] = {}
    firsts = set()
    for question in questions:
        problem = question.choice.problem
        weight = counts[problem] * (question.point(question.choice.work) + _LAUNCH_WORK)
        own = [(problem, label) for label in question.candidates if "library" not in label]
        firsts.update(own[:1])
        promises |= {candidate: weight * _CHANCE**rank for rank, candidate in enumerate(own) if len(own) > 1}
    ranked = sorted(promises, key=lambda each: (each in firsts, promises[each]), reverse=True)
    spent = itertools.accumulate(2 if "Pipelining" in label or "Teams" in label else 1 for _, label in ranked)
    dropped = {each for each, total in zip(ranked, spent, strict=True) if total > MOST_CANDIDATES} - firsts

    def trimmed(question: Question) -> Question:
        problem = question.choice.problem
        kept = {label: each for label, each in question.candidates.items() if (problem, label) not in dropped}
        return replace(question, candidates=kept)

    return [*map(trimmed, questions)]
