"""Entries for structs.yaml. Its annotations are strings, which the builder has to evaluate."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, NamedTuple, Optional

import cutlass
import numpy
from cutlass import cute

if TYPE_CHECKING:
    from cutlass import Array, Int32


@cute.kernel
def read_second(table, out):
    out[0] = table[1]


class AsTuple(NamedTuple):
    table: cutlass.Array


class Quoted(NamedTuple):
    table: Optional[Array]  # noqa: UP045


@dataclasses.dataclass
class AsData:
    table: cutlass.Array | None


class AsTensor(NamedTuple):
    table: cute.Tensor


@dataclasses.dataclass
class Outer:
    inner: AsData
    pair: tuple[cute.Tensor, Array]


@cute.jit
def from_field(holder, out):
    read_second(holder.table, out).launch(grid=1, block=1)


@cute.jit
def from_nested(holder, out):
    for table in (holder.inner.table, *holder.pair):
        read_second(table, out).launch(grid=1, block=1)


@cute.jit
def from_list(tables: list[cutlass.Array], out):
    read_second(tables[1], out).launch(grid=1, block=1)


QUESTIONS = {
    "equal": lambda q, k, v: q.shape[0] == k.shape[0],
    "shapes": lambda q, k, v: q.shape != k.shape,
    "distinct": lambda q, k, v: len({q.shape[0], k.shape[0]}),
    "number": lambda q, k, v: q.shape[0] == 8,
    "numpy": lambda q, k, v: q.shape[0] == numpy.int64(8),
    "reflected": lambda q, k, v: numpy.int64(8) != q.shape[0],
    "array": lambda q, k, v: q.shape[0] in numpy.array([8, 16]),
    "typed": lambda q, k, v: q.shape[0] == cutlass.Int32(8),
    "typed_first": lambda q, k, v: cutlass.Int32(8) == q.shape[0],
    "stride": lambda q, k, v: q.stride[0] == 64,
    "empty": lambda q, k, v: not k.shape[0],
    "remainder": lambda q, k, v: q.shape[0] % 8,
    "divides": lambda q, k, v: 64 % q.shape[0],
    "order": lambda q, k, v: q.shape[0] > k.shape[0],
    "quotient": lambda q, k, v: q.shape[0] // k.shape[0],
    # These have one answer for every call.
    "same": lambda q, k, v: k.shape == v.shape,
    "fixed": lambda q, k, v: len(q.shape) == 2 and q.shape[1] == 64 and q.stride[1] == 1,
    "multiple": lambda q, k, v: q.shape[0] % 4 == 0 and q.shape[0] != 6 and bool(q.shape[0]),
}


@dataclasses.dataclass
class Asking:
    q: cute.Tensor
    k: cute.Tensor
    v: cute.Tensor
    question: cutlass.Constexpr
    answer: cutlass.Constexpr = None

    def __post_init__(self):
        if self.answer is None:
            self.answer = QUESTIONS[self.question](self.q, self.k, self.v)


@dataclasses.dataclass
class Keeping:
    q: cute.Tensor
    answer: Int32 = None

    def __post_init__(self):
        self.answer = self.q.shape[0]


@cute.jit
def answering(holder, out):
    read_second(holder.q, out).launch(grid=1 + holder.answer, block=1)
