"""Hopper's warpgroup products. An instruction names each of its registers, so it is written out for a tile's width."""

from __future__ import annotations

from collections.abc import Sequence

STEP_BYTES = 32
"""What one instruction takes of the inner axis."""
_PTX_TYPES = {"i8": "s8"}


def from_shared_memory(columns: int, types: Sequence[str], itemsize: int) -> str:
    """`Multiply` for product.cuh. `types` are those of the operands and of the sums."""
    count = columns // 2
    a, b = (_PTX_TYPES.get(name, name) for name in types[:2])
    total, kind = ("s32", "r") if types[2] == "i32" else ("f32", "f")
    scales = "" if total == "s32" else ", 1, 1"
    options = scales + (", 0, 0" if itemsize == 2 else "")  # only 16-bit operands can be transposed
    instruction = _instruction(columns, itemsize, f"{total}.{a}.{b}")
    return (
        f"struct Multiply {{ DEVICE void operator()({types[2]}* d, u64 a, u64 b) const {{\n"
        f'  asm volatile("{instruction}, %{count}, %{count + 1}, 1{options};"\n'
        f'    : {_sums(columns, "+" + kind)} : "l"(a), "l"(b));\n}} }};'
    )


def from_registers(columns: int) -> str:
    """`SplitMultiply` for split_product.cuh, whose first operand is in registers."""
    count = columns // 2
    operands = f"{{{', '.join(f'%{count + word}' for word in range(4))}}}, %{count + 4}"
    inputs = '"r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)'

    def method(opening: str, ctype: str, *, accumulates: bool) -> str:
        is_half = ctype == "bf16"
        instruction = _instruction(columns, 2 if is_half else 4, f"f32.{ctype}.{ctype}")
        options = f"{int(accumulates)}, 1, 1{', 0' if is_half else ''}"
        return (
            f"DEVICE void {opening}float* d, const u32* a, u64 b) const {{\n"
            f'  asm volatile("{instruction}, {operands}, {options};"\n'
            f"    : {_sums(columns, '+f' if accumulates else '=f')} : {inputs});\n}}"
        )

    methods = [method("start(", "bf16", accumulates=False)]
    methods += [method(f"add({ctype}*, ", ctype, accumulates=True) for ctype in ("bf16", "tf32")]
    return f"struct SplitMultiply {{ {' '.join(methods)} }};"


def _instruction(columns: int, itemsize: int, types: str) -> str:
    registers = ", ".join(f"%{number}" for number in range(columns // 2))
    return f"wgmma.mma_async.sync.aligned.m64n{columns}k{STEP_BYTES // itemsize}.{types} {{{registers}}}"


def _sums(columns: int, constraint: str) -> str:
    return ", ".join(f'"{constraint}"(d[{number}])' for number in range(columns // 2))
