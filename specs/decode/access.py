"""Loads that a condition guards, accesses to shared memory, and hints to the L2 cache."""

from collections.abc import Sequence
from typing import Any

from cutlass import Boolean, Int32, Int64, cute

from builder.device import words

WARP = 32
VECTOR = 8  # 16-bit elements in one access
FOUR_RESULTS = "{ {$w0}, {$w1}, {$w2}, {$w3} }"


def lane_index() -> Int32:
    return cute.arch.thread_idx()[0] & (WARP - 1)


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


def _guarded(
    instruction: str, wanted: Boolean, address: Any, count: int, otherwise: int
) -> tuple[Int32, ...]:
    names = [f"{{$w{index}}}" for index in range(count)]
    defaults = " ".join(f"mov.b32 {name}, {otherwise};" for name in names)
    target = f".v4.b32 {FOUR_RESULTS}" if count > 1 else f".b32 {names[0]}"
    loaded = cute.arch.inline_ptx(
        f"{{ .reg .pred p; setp.ne.b32 p, {{$r1}}, 0; {defaults} "
        f"@p {instruction}{target}, [{{$r0}}]; }}",
        write_only_types=[Int32] * count,
        read_only_args=[address, Int32(wanted)],
    )
    return tuple(loaded) if count > 1 else (loaded,)


def load_if(
    wanted: Boolean, address: Int64, count: int = 4, otherwise: int = 0
) -> tuple[Int32, ...]:
    """One or four words. They come from L2, and leave nothing in L1."""
    return _guarded("ld.global.cg", wanted, Int64(address), count, otherwise)


def read_shared_if(wanted: Boolean, address: Int32) -> tuple[Int32, ...]:
    return _guarded("ld.shared", wanted, address, 4, otherwise=0)


def read_shared(address: Int32, instruction: str = "ld.shared.v4.b32") -> list[Int32]:
    code = f"{instruction} {FOUR_RESULTS}, [{{$r0}}];"
    return list(cute.arch.inline_ptx(code, write_only_types=[Int32] * 4, read_only_args=[address]))


def write_shared(address: Int32, vector: Sequence[Int32]) -> None:
    code = "st.shared.v4.b32 [{$r0}], { {$r1}, {$r2}, {$r3}, {$r4} };"
    cute.arch.inline_ptx(code, read_only_args=[address, *vector])


def copy_async(shared: Int32, source: Int64, size: Int32 | int = 16) -> None:
    """Of a vector, whose bytes from `size` on become zeros."""
    cute.arch.inline_ptx(
        "cp.async.cg.shared.global [{$r0}], [{$r1}], 16, {$r2};",
        read_only_args=[shared, Int64(source), Int32(size)],
    )


@cute.jit
def prefetch_if(wanted: Boolean, address: Int64) -> None:
    if wanted:
        words.prefetch(address)
