"""Kernels that call a routine of `selection.cuh`, which reads its operands through generated functions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from onnx_opt.rewriter.ir import dims
from onnx_opt.rewriter.ir.dims import Dim, Sym
from onnx_opt.rewriter.ir.dtypes import DType
from onnx_opt.runtime.cuda.codegen.emitter import Emitter
from onnx_opt.runtime.cuda.codegen.scalars import register_type
from onnx_opt.runtime.cuda.codegen.source import Index
from onnx_opt.runtime.cuda.ir.expressions import Buffer, Expr, Load
from onnx_opt.runtime.cuda.ir.launches import Kernel
from onnx_opt.runtime.cuda.ir.sizes import dense_strides
from onnx_opt.runtime.cuda.ir.target import Target

_THREADS_OF_A_MULTIPROCESSOR = 2048
_MOST_COPIES = 32
_MOST_ARGUMENTS = 500
"""They take 8 bytes each, of 4 KB."""


def scratch(dtype: DType, *shape: Dim) -> Load:
    return Load(Buffer(dtype, dims.volume(shape)), dtype, shape, dense_strides(shape))


def grid(target: Target, threads: int, tasks: Dim) -> int:
    """The blocks of a kernel that loops over its tasks: no more than run at once."""
    resident = target.multiprocessors * min(_THREADS_OF_A_MULTIPROCESSOR // threads, 16)
    return resident if isinstance(tasks, Sym) else min(tasks, resident)


class Routine(Emitter):
    """Its operands must be `movable`."""

    def __init__(self) -> None:
        super().__init__(fast_math=False)
        self.line("follow_previous_kernel();")

    def reader(self, expr: Expr, *ranks: int, form: str = "{}") -> str:
        """A function with one argument for each rank: a row-major position in that many axes of `expr`.

        Without ranks, it takes an index for each axis. `form` is applied to its result.
        """
        ranks = ranks or (1,) * len(expr.shape)
        name = self.name()
        positions = [self.loop_variable() for _ in ranks]
        with self.block(f"const auto {name} = [&]({', '.join(f'idx {at}' for at in positions)}) {{", "};"):
            point: list[Index] = []
            for position, rank in zip(positions, ranks, strict=True):
                point += self.split(position, expr.shape[len(point) : len(point) + rank])
            self.line(f"return {form.format(f'{register_type(expr.dtype)}({self.value(expr, point)})')};")
        return name

    def number(self, expr: Expr) -> str:
        return self.value(expr, [Index()] * len(expr.shape))

    def integers(self, *sizes: Dim) -> list[str]:
        return [self.integer(size) for size in sizes]

    def address_of(self, view: Load, cast: str = "", *, written: bool = False) -> str:
        pointer, _ = self.pointer(view, written=written)
        return f"reinterpret_cast<{'' if written else 'const '}{cast}*>({pointer})" if cast else pointer

    def call(self, routine: str, *arguments: str) -> None:
        self.line(f"{routine}(Grid(BLOCKS), {', '.join(arguments)});")

    def kernel(self, name: str, blocks: int, threads: int) -> Kernel:
        return self.finish(name, blocks, threads, header="selection.cuh", preamble=f"constexpr idx BLOCKS = {blocks};")


def most_copies(routine: Kernel) -> int:
    return max(min(_MOST_COPIES, _MOST_ARGUMENTS // len(routine.arguments)), 1)


def batch_kernel(routines: Sequence[Kernel]) -> Kernel:
    """One launch for routines of the same source. Each block takes the arguments of the one that it belongs to."""
    first = routines[0]
    head, _, rest = first.body.partition(f" {first.name}(")
    parameters, _, statements = rest.partition(") {\n")
    declarations = parameters.split(", ")
    copies = range(len(routines))
    lines = [f"{head} {first.name}({', '.join(f'{each}_{copy}' for copy in copies for each in declarations)}) {{"]
    lines.append("  const int copy = blockIdx.x / BLOCKS;")
    for declaration in declarations:
        name = declaration.split()[-1]
        others = "".join(f"copy == {copy} ? {name}_{copy} : " for copy in copies[1:])
        lines.append(f"  {declaration} = {others}{name}_0;")
    extents = None if first.extents is None else tuple({size: None for each in routines for size in each.extents or ()})
    return replace(
        first,
        body="\n".join([*lines, statements]),
        arguments=tuple(argument for each in routines for argument in each.arguments),
        blocks=first.blocks * len(routines),
        reads=tuple({buffer: None for each in routines for buffer in each.reads}),
        writes=tuple({buffer: None for each in routines for buffer in each.writes}),
        extents=extents,
        traffic=tuple(entry for each in routines for entry in each.traffic),
    )
