"""Loads that a condition guards, and hints to the L2 cache."""

from typing import Any

from cutlass import Boolean, Int32, Int64, cute

from builder.device import words

WARP = 32
VECTOR = 8  # 16-bit elements in one access


def within(index: Int32, count: Any) -> Boolean:
    return (index >= 0) & (index < count)


def unsigned(instruction: str, *operands: Any, result: Any = Int32) -> Any:
    """As PTX, since the DSL still treats a Uint32 that was made from an Int32 as signed."""
    names = ", ".join(f"{{$r{index}}}" for index in range(len(operands)))
    return cute.arch.inline_ptx(
        f"{instruction} {{$w0}}, {names};",
        write_only_types=[result],
        read_only_args=[Int32(operand) for operand in operands],
    )


def divide(value: Int32, divisor: Any) -> tuple[Int32, Int32]:
    """`divmod` without the corrections that a negative value would need."""
    quotient = unsigned("div.u32", value, divisor)
    return quotient, value - quotient * divisor


def load_if(
    wanted: Boolean, address: Int64, count: int = 4, otherwise: int = 0
) -> tuple[Int32, ...]:
    """One or four words. They come from L2, and leave nothing in L1."""
    names = [f"{{$w{index}}}" for index in range(count)]
    defaults = " ".join(f"mov.b32 {name}, {otherwise};" for name in names)
    target = f".v4.b32 {{ {', '.join(names)} }}" if count > 1 else f".b32 {names[0]}"
    loaded = cute.arch.inline_ptx(
        f"{{ .reg .pred p; setp.ne.b32 p, {{$r1}}, 0; {defaults} "
        f"@p ld.global.cg{target}, [{{$r0}}]; }}",
        write_only_types=[Int32] * count,
        read_only_args=[Int64(address), Int32(wanted)],
    )
    return tuple(loaded) if count > 1 else (loaded,)


@cute.jit
def prefetch_if(wanted: Boolean, address: Int64) -> None:
    if wanted:
        words.prefetch(address)
