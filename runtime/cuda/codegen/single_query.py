"""The attention kernel for one query. It computes that query, and can write the cache's new rows on its way."""

from __future__ import annotations

from dataclasses import dataclass, replace

from onnx_opt.rewriter.ir import dims
from onnx_opt.runtime.cuda.codegen.attention import Heads, write_score
from onnx_opt.runtime.cuda.codegen.bundles import Write
from onnx_opt.runtime.cuda.codegen.emitter import Emitter
from onnx_opt.runtime.cuda.codegen.scalars import storage_type
from onnx_opt.runtime.cuda.codegen.source import BLOCK, LANE, Index, combine
from onnx_opt.runtime.cuda.ir.expressions import Buffer, Expr, Load
from onnx_opt.runtime.cuda.ir.launches import Kernel
from onnx_opt.runtime.cuda.ir.sizes import ceil_div, fixed

KEYS_OF_A_WARP = 16
_MOST_QUERIES = 8


@dataclass(frozen=True)
class Appends:
    """The writes of one row of each head that the kernel takes over."""

    key: Write | None = None
    value: Write | None = None
    is_early: bool = False
    """Whether no kernel before it writes the cache or its lengths, so that it can read them ahead of its turn."""


@dataclass(frozen=True)
class Share:
    """`warps` warps in each of a cluster's `split_k` blocks share the keys."""

    warps: int
    split_k: int = 1

    def shared_bytes(self, heads: Heads) -> int:
        head = fixed(heads.k.shape[3])
        value_head = fixed(heads.v.shape[3])
        queries = _queries(heads)
        return 2 * ((queries + 1) * head + value_head) + (self.warps + self.split_k) * queries * 4 * (value_head + 4)


def grid_of(heads: Heads) -> dims.Shape:
    batch, key_heads = heads.k.shape[:2]
    return batch, key_heads, ceil_div(_group(heads), _MOST_QUERIES)


def kernel(heads: Heads, appends: Appends, results: Buffer, epilogue: Expr, out: Load, share: Share) -> Kernel:
    """`epilogue` and `out` are [*batch, heads * size]."""
    return _Writer(heads, appends, share).write(results, epilogue, out)


def _group(heads: Heads) -> int:
    return fixed(heads.q.shape[1]) // fixed(heads.k.shape[1])


def _queries(heads: Heads) -> int:
    return min(_group(heads), _MOST_QUERIES)


class _Writer:
    def __init__(self, heads: Heads, appends: Appends, share: Share) -> None:
        self._heads = heads
        self._appends = appends
        self._share = share
        self._code = Emitter(fast_math=True)
        self._ctype = storage_type(heads.k.buffer.dtype)
        self._item, self._key_head, self._part = self._code.split(BLOCK, grid_of(heads))

    def write(self, results: Buffer, epilogue: Expr, out: Load) -> Kernel:
        code = self._code
        heads = self._heads
        appends = self._appends
        share = self._share
        sizes = (heads.k.shape[3], heads.v.shape[3], _queries(heads), share.warps, share.split_k)
        code.line(f"using S = SingleQuery<{self._ctype}, {', '.join(map(str, sizes))}>; DYNAMIC_SHARED(shared);")
        code.line("release_next_kernel();" if appends.is_early else "follow_previous_kernel();")
        caches = [self._cached(heads.k, appends.key), self._cached(heads.v, appends.value)]
        code.line(f"S state{{{', '.join(caches)}, {self._count()}, *reinterpret_cast<S::Shared*>(shared)}};")
        code.line("state.begin();")
        code.line("await_previous_kernel();")
        with code.block("const auto compute_q = [&](idx query, idx piece, float (&values)[8]) {", "};"):
            self._compute(heads.q, self._own_head())
        self._write_append("k", appends.key)
        self._write_append("v", appends.value)
        code.line("state.stage(compute_q, compute_k, compute_v);")
        write_score(code, heads, lambda: [self._item, self._own_head(), Index()])
        self._write_epilogue(results, epilogue, out)
        code.line("state.run(score, write);")
        threads = 32 * share.warps
        cluster = f" __cluster_dims__(1, {share.split_k}, 1)" if share.split_k > 1 else ""
        result = code.finish(
            "single_query",
            dims.volume(grid_of(heads)),
            threads,
            header="single_query.cuh",
            attributes=f"__launch_bounds__({threads}){cluster}",
            shared_bytes=share.shared_bytes(heads),
        )
        return replace(result, split_k=share.split_k, flops=heads.flops, arithmetic="16-bit")

    def _cached(self, view: Load, append: Write | None) -> str:
        code = self._code
        start = code.text(combine([self._item, self._key_head], view.strides[:2]))
        fresh = code.value(append.shift, [self._item, *[Index()] * 3]) if append and append.shift else "-1"
        return f"{{{code.pointer(view)[0]} + ({start}), {code.integer(view.strides[2])}, idx({fresh})}}"

    def _count(self) -> str:
        code = self._code
        keys = code.integer(self._heads.k.shape[2])
        if not self._heads.lengths:
            return keys
        length = code.value(self._heads.lengths, [self._item])
        return code.define("idx", f"op::minimum<i64>(op::maximum<i64>({length}, 0), {keys})")

    def _in_group(self) -> str:
        return self._code.text(combine([self._part, Index.of("query")], [_MOST_QUERIES, 1]))

    def _own_head(self) -> Index:
        """A block's last queries may not exist, and then repeat the last that does."""
        group = _group(self._heads)
        member = self._code.define("idx", f"op::minimum<idx>({self._in_group()}, {group - 1})")
        return combine([self._key_head, Index.of(member)], [group, 1])

    def _compute(self, expr: Expr, head: Index) -> list[Index]:
        self._code.width = 8
        point = [self._item, head, Index(), Index.of("piece", 8)._replace(lane=1)]
        self._code.statement(f"values[{LANE}] = {self._code.value(expr, point)};")
        return point

    def _write_append(self, name: str, append: Write | None) -> None:
        """Every block computes the row for its own use, and the first stores it."""
        code = self._code
        with code.block(f"const auto compute_{name} = [&](idx piece, float (&values)[8]) {{", "};"):
            if append:
                point = self._compute(append.expr, self._key_head)
                is_first = f"blockIdx.y == 0 && {code.text(self._part)} == 0"
                shift = Index(((f"state.{name}.fresh", append.stride),))
                code.store(append.out, point, f"values[{LANE}]", is_first, shift=shift)

    def _write_epilogue(self, results: Buffer, epilogue: Expr, out: Load) -> None:
        code = self._code
        with code.block("const auto write = [&](idx query, idx piece, const float (&values)[4]) {", "};"):
            code.width = 4
            code.substitutes = {results: f"values[{LANE}]"}
            code.line(f"if ({self._in_group()} >= {_group(self._heads)}) return;")
            column = combine([self._own_head(), Index.of("piece")], [self._heads.v.shape[3], 4])._replace(lane=1)
            point = [*code.split(code.define("idx", code.text(self._item)), out.shape[:-1]), column]
            code.store(out, point, code.value(epilogue, point))
