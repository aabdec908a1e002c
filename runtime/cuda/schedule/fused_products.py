"""The kernels in which a product also computes its first operand, or all or part of the normalization after it."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

from onnx_opt.rewriter.ir import dims
from onnx_opt.runtime.cuda.codegen import loops, pipeline, products
from onnx_opt.runtime.cuda.codegen.bundles import Write
from onnx_opt.runtime.cuda.codegen.emitter import NeedsMemoryError
from onnx_opt.runtime.cuda.codegen.moments import OWNED_COLUMNS
from onnx_opt.runtime.cuda.codegen.normalizing import Normalization
from onnx_opt.runtime.cuda.codegen.pipeline import Pipelining
from onnx_opt.runtime.cuda.codegen.products import Operands, Tiling
from onnx_opt.runtime.cuda.ir import movement
from onnx_opt.runtime.cuda.ir.expressions import HALVES, Expr, Load
from onnx_opt.runtime.cuda.ir.launches import Kernel
from onnx_opt.runtime.cuda.ir.sizes import Point, ceil_div, dense_strides, divides, fixed
from onnx_opt.runtime.cuda.schedule.pipelinings import normalizing
from onnx_opt.runtime.cuda.schedule.products import Site
from onnx_opt.runtime.cuda.schedule.statistics import Statistics
from onnx_opt.runtime.cuda.schedule.tilings import tilings, widest

_MOST_REPEATED_WINDOWS = 4
"""Each tile of columns computes them again."""
_NORMALIZING_PLANS = 2

Plan = Tiling | Pipelining


@dataclass(frozen=True)
class Offer:
    kernels: tuple[Kernel, ...]
    takes_operand: bool


def first_operand(site: Site) -> Load | None:
    """Its memory, if the product is one that can take over its neighbours."""
    operands = site.product.operands
    if not site.product.has_own_kernel or operands.a_type not in HALVES or operands.b.shape[0] != 1:
        return None
    if not dims.is_static((*operands.a.shape, *operands.b.shape)):
        return None
    view = operands.halo.image if operands.halo else operands.raw or site.product.first
    return view if isinstance(view, Load) else None


def can_sum(site: Site, statistics: Statistics) -> bool:
    """Whether they are those of the product's very results."""
    x = statistics.x
    out = movement.reshape(site.out, x.shape) if site.out.size == x.size else None
    is_same = out is not None and out.strides == x.strides and site.out.shape[-1] == x.shape[-1]
    return is_same and x.buffer.dtype in HALVES and divides(OWNED_COLUMNS, x.shape[-1])


def offers(
    site: Site, write: Write | None, statistics: Statistics | None, winner: str, point: Point
) -> dict[str, Offer]:
    """`write` makes the first operand, and `winner` labels the fastest candidate. All offers give the `statistics`."""
    plain = site.product.operands

    def possible(operands: Operands, plans: Sequence[Plan]) -> list[Plan]:
        ranked = sorted(plans, key=lambda plan: repr(plan) != winner)
        return [plan for plan in ranked if not statistics or _pieces(operands, plan, statistics)]

    ways: list[tuple[Operands, Plan]] = []
    if write and (operands := _with_windows(site, write)):
        target = site.options.target
        plans = dict.fromkeys([*possible(operands, tilings(operands, target, point))[:1], widest(operands, target)])
        few = (p for p in plans if ceil_div(fixed(operands.b.shape[1]), p.columns) <= _MOST_REPEATED_WINDOWS)
        ways += [(operands, plan) for plan in possible(operands, [*few])]
    if statistics:
        ways += [(plain, plan) for plan in possible(plain, site.plans(point))[:1]]
    found = {}
    for operands, plan in ways:
        if kernels := _kernels(site, operands, plan, statistics):
            takes_operand = operands is not plain
            found[f"{'fused' if takes_operand else 'summing'} {plan}"] = Offer(kernels, takes_operand)
    return found


def normalizing_offers(site: Site, normalization: Normalization, point: Point) -> dict[str, Offer]:
    operands = site.product.operands
    found = {}
    for plan in normalizing(operands, site.expr, site.options.target, point)[:_NORMALIZING_PLANS]:
        with contextlib.suppress(NeedsMemoryError):
            kernel = site.kernel(operands, plan, normalization=normalization)
            found[f"normalizing {plan}"] = Offer((kernel,), takes_operand=False)
    return found


def _pieces(operands: Operands, plan: Plan, statistics: Statistics) -> int | None:
    if isinstance(plan, Pipelining):
        return pipeline.pieces(operands, plan, statistics.images)
    return products.pieces(operands, plan, statistics.images)


def _kernels(site: Site, operands: Operands, plan: Plan, statistics: Statistics | None) -> tuple[Kernel, ...]:
    try:
        if not statistics:
            return (site.kernel(operands, plan),)
        moments = statistics.moments(_pieces(operands, plan, statistics) or 0)
        return site.kernel(operands, plan, moments=moments), statistics.kernel(site.options, moments)
    except NeedsMemoryError:
        return ()


def _with_windows(site: Site, write: Write) -> Operands | None:
    """As where a pointwise convolution follows a depthwise one."""
    operands = site.product.operands
    if not isinstance(operands.a, Load) or operands.packed or loops.long_reductions(write.expr):
        return None
    expr = _as_stored(write, operands.a)
    if expr is None or len(expr.shape) < 2 or expr.shape[-1] != operands.a.shape[-1]:
        return None
    return replace(operands, computed=expr) if loops.unrolled_windows(expr) else None


def _as_stored(write: Write, view: Load) -> Expr | None:
    """What is written, with its axes in the order of memory, if that is all of this view and nothing else."""
    order = loops.loop_order(write.out)
    shape = tuple(write.out.shape[axis] for axis in order)
    sources: list[movement.Source] = [(axis, 1) for axis in order]
    for each in (view, write.out.moved(shape, [write.out.strides[axis] for axis in order], write.out.offset)):
        dense = each.moved(each.shape, dense_strides(each.shape), 0)
        if (each.strides, each.offset, each.size) != (dense.strides, 0, view.buffer.size):
            return None
    return movement.remap(write.expr, shape, sources)
