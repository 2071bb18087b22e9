"""Entries with the signatures that libraries have. Each passes what it gets to one kernel."""

import dataclasses
import enum
import functools
import os
from typing import NamedTuple, Optional, Tuple  # noqa: UP035

import cutlass
from cuda.bindings import driver, runtime
from cutlass import Constexpr, Float32, Int32, Int64, cute


class Mode(enum.Enum):
    PLAIN = 11
    FANCY = 22


class Rounding(enum.IntEnum):
    DOWN = 33


class Inner(NamedTuple):
    count: Int32
    mode: Constexpr[Mode]
    absent: cute.Tensor | None = None


@dataclasses.dataclass(frozen=True)
class Outer:
    inner: Inner
    tables: tuple
    stages: Constexpr[int] = 3


@dataclasses.dataclass
class Tiling:
    shape: tuple
    dtype: type


def twice(value):
    return 2 * value


@cute.kernel
def keep(out, words):
    for index in cutlass.range_constexpr(len(words)):
        out[index] = words[index]


def words_of(value):
    if isinstance(value, (list, tuple)):
        return [word for item in value for word in words_of(item)]
    if isinstance(value, cute.Tensor):
        return words_of([value.iterator, value.shape, value.stride])
    if isinstance(value, cute.Pointer):
        return [value.toint()]
    return [Int64(-1 if value is None else value)]


def show(out, stream, *values):
    """The parameters after `out` are the values, each tagged: the compiler merges equal ones."""
    words = [word + (index << 56) for index, word in enumerate(words_of(values))]
    on = {} if stream is None else {"stream": stream}
    keep(out, words).launch(grid=1, block=1, **on)


@cute.jit
def one(out, value):
    show(out, None, value)


@cute.jit
def constants(
    out, text: str, mode: Mode, rounding: Constexpr, function: Constexpr, dtype, tiling: Constexpr
):
    show(out, None, len(text), mode.value, int(rounding), function(4), dtype.width, tiling.shape)


@cute.jit
def python_numbers(out, wide: Int64, plain, real: Float32, flag, left=9):
    show(out, None, wide, plain, real, flag, left)


@cute.jit
def sequences(out, typed: Tuple[cute.Tensor, ...], plain: tuple[Int32, ...], items: list):  # noqa: UP006
    kinds = [cutlass.const_expr(isinstance(each, tuple)) for each in (typed, plain, items)]
    show(out, None, kinds, typed, plain, items)


@cute.jit
def quoted(out: "cute.Tensor", n: "Constexpr[int]", wide: "Int64", parts: "tuple[Int32, ...]"):
    show(out, None, n, wide, cutlass.const_expr(isinstance(parts, tuple)), parts)


@cute.jit
def keywords(out, /, first: Int32, *, stream, second: Int64, n: Constexpr = 5, third: Int32 = 6):
    show(out, stream, first, second, n, third)


@cute.jit
def unused(before, n: Int32, out, pointer, value: Int64, after: Float32, stream):
    show(out, None, value)


@cute.jit
def nested(out, outer: Outer, maybe: Optional[Inner], window: Int32 | int | None):  # noqa: UP045
    inner = outer.inner
    values = (inner.count, inner.mode.value, inner.absent, outer.tables, outer.stages)
    show(out, None, values, maybe, window)


class Configured:
    def __init__(self, tiling, mode, tile):
        self.numbers = (tiling.shape, tiling.dtype.width, mode.value, tile)

    @cute.jit
    def __call__(self, out):
        show(out, None, self.numbers)

    @cute.jit
    def method(self, out, first: Int32):
        show(out, None, self.numbers[2], first)


def adapted(form):
    if form == "method":
        return Configured(Tiling((), Int32), Mode.PLAIN, ()).method
    return functools.partial(keywords, stream=None, second=7, n=8)


def streamed(kind):
    ambient = cute.runtime.make_fake_stream(use_tvm_ffi_env_stream=True)
    annotation = {
        "driver": driver.CUstream,
        "runtime": runtime.cudaStream_t,
        "optional": driver.CUstream | None,
        "quoted": "driver.CUstream",
        "ambient": driver.CUstream,
    }[kind]

    @cute.jit
    def entry(out, stream: annotation = ambient):
        show(out, stream, 1)

    return entry


@cute.jit
def from_environment(out):
    show(out, None, AT_IMPORT, int(os.environ["CUTE_DSL_ARCH"][3:5]))


AT_IMPORT = int(os.environ.get("GUEST_TILE", "0"))
