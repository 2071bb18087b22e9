"""Kernels that write their arguments into `out`, so that a test sees what the GPU received."""

import dataclasses
import enum
from typing import NamedTuple

import cutlass
from cutlass import Float32, Float64, Int32, Int64, const_expr, cute


class Mode(enum.Enum):
    PLAIN = 11
    FANCY = 22


class Epilogue(NamedTuple):
    bias: cute.Tensor | None
    mode: cutlass.Constexpr
    alpha: Float32
    absent: cute.Tensor | None = None


@dataclasses.dataclass(frozen=True)
class Schedule:
    tiles: Int32
    table: cute.Tensor
    stages: cutlass.Constexpr[int] = 3
    spare: Int64 = 77


def words_of(value):
    """A tensor gives its address, extents and strides; a float gives its bits as a double."""
    if value is None:
        return [Int64(-1)]
    if isinstance(value, (list, tuple)):
        return [word for item in value for word in words_of(item)]
    if isinstance(value, cute.Tensor):
        # The DSL's `.shape` narrows a 64-bit extent to 32 bits, and `size` does not.
        extents = [cute.size(value, [axis]) for axis in range(len(value.shape))]
        return [value.iterator.toint(), *map(Int64, extents), *map(Int64, value.stride)]
    if isinstance(value, cute.Pointer):
        return [value.toint()]
    if isinstance(value, (Float64, Float32, cutlass.Float16, cutlass.BFloat16)):
        return [value.to(Float64).bitcast(Int64)]
    return [Int64(value)]


@cute.kernel
def write_words(out: cute.Tensor, values):
    words = words_of(values)
    for index in cutlass.range_constexpr(len(words)):
        out[index] = words[index]


def echo(out, stream, *values):
    write_words(out, list(values)).launch(grid=(1, 1, 1), block=(1, 1, 1), stream=stream)


@cute.jit
def scalars(stream, out, b, i8, i16, i32, i64, u8, u16, u32, u64, f16, bf16, f32, f64):
    echo(out, stream, b, i8, i16, i32, i64, u8, u16, u32, u64, f16, bf16, f32, f64)


@cute.jit
def tensors(packed, strided, compact, wide, optional, address, out, stream, rows, half_width):
    echo(out, stream, compact, strided, wide, packed, optional, address, rows, half_width)


@cute.jit
def groups(
    out, parts, pair: tuple, epilogue: Epilogue, schedule: Schedule, stream, kept: Int32 = 41
):
    mode = Int32(const_expr(epilogue.mode.value))
    fields = (schedule.tiles, schedule.table, Int32(schedule.stages), schedule.spare)
    echo(out, stream, parts, pair, epilogue.bias, mode, epilogue.alpha, *fields, kept)


@cute.jit
def device_facts(out, sms: Int32, clusters: Int32, scale: Float32, x, stream):
    echo(out, stream, sms, clusters, scale)
