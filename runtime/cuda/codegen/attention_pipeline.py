"""The kernel for large attention on Hopper, which attention_pipeline.cuh describes."""

from __future__ import annotations

from dataclasses import dataclass, replace

from onnx_opt.rewriter.ir import dims
from onnx_opt.runtime.cuda.codegen.attention import Heads, Writer, panels, sum_registers
from onnx_opt.runtime.cuda.codegen.emitter import Emitter
from onnx_opt.runtime.cuda.codegen.products import launch_bounds
from onnx_opt.runtime.cuda.codegen.source import Index, can_box
from onnx_opt.runtime.cuda.ir.expressions import Buffer, Expr, Load
from onnx_opt.runtime.cuda.ir.launches import Kernel
from onnx_opt.runtime.cuda.ir.sizes import fixed
from onnx_opt.runtime.cuda.ir.target import REGISTERS, Target

_QUERIES_OF_A_CONSUMER = 64
_GROUP_THREADS = 128
_ROW_BYTES = 128
_NOTE_BYTES = 256
_LEAST_STAGES = 2
_MOST_STAGES = 6
_CONSUMER_REGISTERS = {2: 232, 3: 160, 4: 112}
_OTHER_REGISTERS = 32


@dataclass(frozen=True)
class Teams:
    team: int
    """How many consumers share their keys."""
    teams: int
    keys: int
    """How many they take in one turn."""

    @property
    def queries(self) -> int:
        return _QUERIES_OF_A_CONSUMER * self.team

    def shared_bytes(self, heads: Heads, stages: int) -> int:
        rows = 2 * self.queries * panels(heads.k) + stages * self.keys * (panels(heads.k) + panels(heads.v))
        return self.teams * (_ROW_BYTES * rows + _NOTE_BYTES)

    def stages(self, heads: Heads, target: Target) -> int:
        fitting = (count for count in range(_MOST_STAGES + 1) if self.shared_bytes(heads, count) <= target.shared_bytes)
        return max(fitting, default=0)

    def fits(self, heads: Heads, target: Target) -> bool:
        """A thread holds its sums, the scores of one turn, and the weights of the turn before."""
        registers = sum_registers(heads) + 3 * self.keys // 4 + _OTHER_REGISTERS
        return registers <= _CONSUMER_REGISTERS[self.team * self.teams] and self.stages(heads, target) >= _LEAST_STAGES


def applies(heads: Heads, target: Target) -> bool:
    """The copy engine would bring what lies past a cache's length, where a NaN spoils even a weight of zero."""
    views = (each for each in (heads.q, heads.k, heads.v) if isinstance(each, Load))
    return target.has_warpgroups and not heads.lengths and dims.is_static(heads.q.shape) and all(map(can_box, views))


def kernel(heads: Heads, results: Buffer, epilogue: Expr, out: Load, plan: Teams, target: Target) -> Kernel:
    """As `attention.kernel`."""
    code = Emitter(fast_math=True)
    writer = Writer(code, heads, plan.queries)
    works = fixed(writer.works)
    stages = plan.stages(heads, target)
    is_computed = not isinstance(heads.q, Load)
    instance = writer.instance("AttentionPipeline", (plan.team, plan.teams, plan.keys, stages), is_computed)
    extent = f"{{{heads.q.shape[2]}, {', '.join(writer.extent(Index()))}}}"
    code.line(f"DYNAMIC_SHARED(shared); auto pipeline = {instance}; pipeline.shared = shared;")

    def number() -> str:
        return code.define("idx", code.in_either_direction("work", str(works))) if heads.past is None else "work"

    def copier(view: Expr, item: Index, head: Index, rows: int) -> str:
        if not isinstance(view, Load):
            return "nullptr"
        tensor_map = code.tensor_map(view, (1, 1, rows), _ROW_BYTES)
        copy = f"copy_box<1>(target, {tensor_map}, barrier, byte, row, {code.text(head)}, {code.text(item)});"
        return f"[&](u32 target, u32 barrier, idx row, int byte) {{ {copy} }}"

    with code.block("const auto on_producer = [&](idx work) {", "};"):
        item, head, top = writer.place(number())
        writer.write_score(number())
        copies = [copier(heads.q, item, head, plan.queries)]
        copies += [copier(view, item, writer.shared_head(head), plan.keys) for view in (heads.k, heads.v)]
        code.line(f"pipeline.produce({code.text(top)}, {extent}, score, {', '.join(copies)});")
    with code.block("const auto on_consumer = [&](idx work) {", "};"):
        functions = writer.write_functions(number(), results, epilogue, out)
        code.line(f"pipeline.consume({code.text(writer.place(number())[2])}, {extent}, {functions});")
    code.prefetch_tensor_maps()
    code.line(f"pipeline.run({works}, on_producer, on_consumer);")
    threads = (1 + plan.team * plan.teams) * _GROUP_THREADS
    shared_bytes = plan.shared_bytes(heads, stages)
    result = code.finish(
        "attention_pipeline",
        min(works, target.multiprocessors),
        threads,
        header="attention_pipeline.cuh",
        attributes=launch_bounds(target, threads, REGISTERS // threads, shared_bytes, 1),
        shared_bytes=shared_bytes,
    )
    return replace(result, flops=heads.flops, arithmetic="16-bit")
