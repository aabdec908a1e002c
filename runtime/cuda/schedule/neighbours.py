"""Lets a product's kernel take over the kernel before it, and a normalization or its statistics after it.

Each is first tuned apart. The winners are then timed in a row against the fused kernels, so a fusion never loses.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass

from onnx_opt.rewriter.ir import dims
from onnx_opt.runtime.cuda.codegen.loops import unrolled_windows
from onnx_opt.runtime.cuda.codegen.normalizing import Normalization
from onnx_opt.runtime.cuda.ir.expressions import Buffer, buffers_read
from onnx_opt.runtime.cuda.ir.launches import Launch
from onnx_opt.runtime.cuda.ir.sizes import Point, typical
from onnx_opt.runtime.cuda.schedule import fused_products
from onnx_opt.runtime.cuda.schedule.choices import Candidate, Choice
from onnx_opt.runtime.cuda.schedule.fused_products import Offer
from onnx_opt.runtime.cuda.schedule.normalizing import normalizes_rows
from onnx_opt.runtime.cuda.schedule.products import ProductChoice
from onnx_opt.runtime.cuda.schedule.statistics import Statistics
from onnx_opt.runtime.cuda.schedule.tuning import Pick, Question, Tuner

_APART = "apart"
_MOST_KINDS = 12
_LAUNCH_ELEMENTS = 1 << 20
Answers = Mapping[Choice, tuple[Pick, list[Launch]]]


@dataclass(frozen=True, eq=False)
class Neighbours:
    product: ProductChoice
    before: Choice | None = None
    """It writes the first operand, which nothing else reads."""
    after: tuple[Choice, ...] = ()
    """They compute the statistics, or the normalization."""
    statistics: Statistics | None = None
    normalization: Normalization | None = None

    @property
    def takes_windows(self) -> bool:
        return bool(self.before and self.before.write and unrolled_windows(self.before.write.expr))

    def offers(self, winner: str, point: Point) -> dict[str, Offer]:
        site = self.product.site
        if self.normalization:
            return fused_products.normalizing_offers(site, self.normalization, point)
        return fused_products.offers(site, self.before.write if self.before else None, self.statistics, winner, point)

    def taken_by(self, offer: Offer) -> tuple[Choice, ...]:
        before = (self.before,) if self.before and offer.takes_operand else ()
        return (*before, *self.after)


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
    normalized = _normalizations(choices)
    found = []
    for choice in choices:
        if not isinstance(choice, ProductChoice):
            continue
        out = choice.site.out
        if sequel := normalized.get(choice):
            normalization = Normalization(sequel.by_rows, readers[out.buffer] > 1 or out.buffer in results)
            found.append(Neighbours(choice, after=(sequel,), normalization=normalization))
        elif operand := fused_products.first_operand(choice.site):
            sums = of_results.get((out.buffer, out.offset))
            sums = sums if sums and fused_products.can_sum(choice.site, sums) else None
            is_read_again = operand.buffer in buffers_read(choice.site.expr, choice.site.product.operands.b)
            before = None if is_read_again else private.get(operand.buffer)
            found.append(Neighbours(choice, before, sums.choices if sums else (), sums))
    return found


def _normalizations(choices: Sequence[Choice]) -> dict[Choice, Choice]:
    """For each product, the first kernel that normalizes its rows and needs nothing which is written later."""
    written = {buffer: time for time, choice in enumerate(choices) for buffer in choice.writes}
    found: dict[Choice, Choice] = {}
    for choice in choices:
        times = [written[buffer] for buffer in choice.reads if buffer in written] if choice.by_rows else []
        if times and isinstance(last := choices[max(times)], ProductChoice) and last.site.product.has_own_kernel:
            out = last.site.out
            if dims.is_static((*out.shape, *out.strides)) and normalizes_rows(choice.by_rows, out):
                found.setdefault(last, choice)
    return found


def fuse(tuner: Tuner, found: Sequence[Neighbours], answers: Answers, point: Point) -> list[Fused]:
    """The fusions that win."""
    asked = []
    for neighbours in _most_promising(found):
        if offers := neighbours.offers(answers[neighbours.product][0].label, point):
            asked.append((neighbours, offers))
    settled = (launch for _, launches in answers.values() for launch in launches)
    picks = tuner.answer([_question(*each, answers, point) for each in asked], explore=True, needed_later=settled)
    fused = []
    for (neighbours, offers), (pick, launches) in zip(asked, picks, strict=True):
        if offer := offers.get(pick.label):
            fused.append(Fused(neighbours.product, neighbours.taken_by(offer), launches[-len(offer.kernels) :]))
    return fused


def _most_promising(found: Sequence[Neighbours]) -> list[Neighbours]:
    """Each kind takes kernels to compile. A fusion spares a launch, and a trip of about the product's results."""
    kinds = {each: (each.product.problem, len(each.after)) for each in found if each.after or each.takes_windows}
    gains: Counter[tuple[str, int]] = Counter()
    for each, kind in kinds.items():
        gains[kind] += typical(each.product.site.out.size) + _LAUNCH_ELEMENTS
    kept = dict(gains.most_common(_MOST_KINDS))
    return [each for each, kind in kinds.items() if kind in kept]


def _question(neighbours: Neighbours, offers: Mapping[str, Offer], answers: Answers, point: Point) -> Question:
    """Every candidate does the work of all the neighbours that any offer takes."""
    is_operand_taken = any(offer.takes_operand for offer in offers.values())
    before = [neighbours.before] if neighbours.before and is_operand_taken else []
    members = [*before, neighbours.product, *neighbours.after]

    def launches(offer: Offer | None) -> list[Launch]:
        if offer is None:
            return [launch for member in members for launch in answers[member][1]]
        left = () if offer.takes_operand else before
        return [*(launch for member in left for launch in answers[member][1]), *offer.kernels]

    candidates: dict[str, Candidate] = {
        label: functools.partial(launches, offer) for label, offer in {**offers, _APART: None}.items()
    }
    keeps_input = bool(neighbours.normalization and neighbours.normalization.keeps_input)
    choice = Choice(
        problem=repr([keeps_input, *((member.problem, answers[member][0]) for member in members)]),
        work=neighbours.product.work,
        candidates=lambda _: candidates,
        reads=set(),
        writes=set(),
    )
    return Question(choice, point, candidates)
