"""Lets a product's kernel take over the kernel before it, and a normalization's statistics after it.

Each is first tuned apart. The winners are then timed in a row against the fused kernels, so a fusion never loses.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass

from onnx_opt.runtime.cuda.ir.expressions import Buffer, buffers_read
from onnx_opt.runtime.cuda.ir.launches import Launch
from onnx_opt.runtime.cuda.ir.sizes import Point
from onnx_opt.runtime.cuda.schedule import fused_products
from onnx_opt.runtime.cuda.schedule.choices import Candidate, Choice
from onnx_opt.runtime.cuda.schedule.fused_products import Offer
from onnx_opt.runtime.cuda.schedule.products import ProductChoice
from onnx_opt.runtime.cuda.schedule.statistics import Statistics
from onnx_opt.runtime.cuda.schedule.tuning import Pick, Question, Tuner

_APART = "apart"
Answers = Mapping[Choice, tuple[Pick, list[Launch]]]


@dataclass(frozen=True)
class Neighbours:
    product: ProductChoice
    before: Choice | None
    """It writes the first operand, which nothing else reads."""
    statistics: Statistics | None

    def taken_by(self, offer: Offer) -> tuple[Choice, ...]:
        before = (self.before,) if self.before and offer.takes_operand else ()
        return (*before, *(self.statistics.choices if self.statistics else ()))


@dataclass(frozen=True)
class Fused:
    product: Choice
    taken: tuple[Choice, ...]
    launches: list[Launch]
    """They stand in the product's place, and do the work of those others too."""


def find(choices: Sequence[Choice], statistics: Sequence[Statistics], results: Set[Buffer]) -> list[Neighbours]:
    """No buffer may be state, since a fusion moves kernels past others."""
    readers = Counter(buffer for choice in choices for buffer in choice.reads)
    writers = Counter(buffer for choice in choices for buffer in choice.writes)
    private = {
        buffer: choice
        for choice in choices
        for buffer in choice.writes
        if readers[buffer] == writers[buffer] == 1 and buffer not in results
    }
    present = set(choices)
    of_results = {(each.x.buffer, each.x.offset): each for each in statistics if present.issuperset(each.choices)}
    found = []
    for choice in choices:
        if isinstance(choice, ProductChoice) and (operand := fused_products.first_operand(choice.site)):
            after = of_results.get((choice.site.out.buffer, choice.site.out.offset))
            after = after if after and fused_products.can_sum(choice.site, after) else None
            is_read_again = operand.buffer in buffers_read(choice.site.expr, choice.site.product.operands.b)
            found.append(Neighbours(choice, None if is_read_again else private.get(operand.buffer), after))
    return found


def fuse(tuner: Tuner, found: Sequence[Neighbours], answers: Answers, point: Point) -> list[Fused]:
    """The fusions that win."""
    asked = []
    for neighbours in found:
        write = neighbours.before.write if neighbours.before else None
        winner = answers[neighbours.product][0].label
        if offers := fused_products.offers(neighbours.product.site, write, neighbours.statistics, winner, point):
            asked.append((neighbours, offers))
    picks = tuner.answer([_question(*each, answers, point) for each in asked], explore=True)
    fused = []
    for (neighbours, offers), (pick, launches) in zip(asked, picks, strict=True):
        if offer := offers.get(pick.label):
            fused.append(Fused(neighbours.product, neighbours.taken_by(offer), launches[-len(offer.kernels) :]))
    return fused


def _question(neighbours: Neighbours, offers: Mapping[str, Offer], answers: Answers, point: Point) -> Question:
    """Every candidate does the work of all the neighbours that any offer takes."""
    is_operand_taken = any(offer.takes_operand for offer in offers.values())
    before = [neighbours.before] if neighbours.before and is_operand_taken else []
    members = [*before, neighbours.product, *(neighbours.statistics.choices if neighbours.statistics else ())]

    def launches(offer: Offer | None) -> list[Launch]:
        if offer is None:
            return [launch for member in members for launch in answers[member][1]]
        left = () if offer.takes_operand else before
        return [*(launch for member in left for launch in answers[member][1]), *offer.kernels]

    candidates: dict[str, Candidate] = {
        label: functools.partial(launches, offer) for label, offer in {**offers, _APART: None}.items()
    }
    choice = Choice(
        problem=repr([(member.problem, answers[member][0]) for member in members]),
        work=neighbours.product.work,
        candidates=lambda _: candidates,
        reads=set(),
        writes=set(),
    )
    return Question(choice, point, candidates)
