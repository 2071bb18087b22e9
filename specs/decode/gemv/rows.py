"""A block's own copy of the rows of `a`, which it may normalise. A team of warps has each row."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from cutlass import Float32, Int32, Int64, cute

from access import VECTOR, WARP, copy_async, divide, lane_index, read_shared, write_shared
from builder.device import reductions, words
from builder.device.flow import fold, pick, repeat, when
from flexible.ring import shared_pointer

from .plan import ROWS, SQUARES, THREADS, WARPS, Plan


def meet() -> None:
    cute.arch.barrier(barrier_id=1, number_of_threads=THREADS)


def shared_floats(address: Int32, count: int) -> cute.Tensor:
    return cute.make_tensor(shared_pointer(Float32, address, min(4 * count, 16)), count)


def pairwise_sum(terms: Sequence[Any]) -> Any:
    """One after another, each addition would wait for the last."""
    half = len(terms) // 2
    return pairwise_sum(terms[:half]) + pairwise_sum(terms[half:]) if half else terms[0]


def _copy_row(target: Int32, source: Int64, threads: Int32, vectors: Int32) -> None:
    def copy(index: Int32) -> None:
        offset = 16 * threads * index
        copy_async(target + offset, source + Int64(offset))

    repeat(0, vectors, copy)


class Rows:
    """All of the threads that multiply call its methods. The norm's weight is one more row."""

    def __init__(self, base: Int32, plan: Plan, a: cute.Tensor) -> None:
        self._base, self._pitch, self._a = base, plan.pitch, a
        self._count, self._per_element = Int32(a.shape[0]), 1 / Float32(a.shape[1])
        self._thread = cute.arch.thread_idx()[0]
        self._team = pick(self._count > 2, Int32(THREADS // 4), THREADS >> (self._count - 1))
        self._row, self._place = divide(self._thread, self._team)
        self._vectors = pick(self._row < self._count, self._share(self._place, self._team), 0)
        self._source = words.address_of(a, self._row, VECTOR * self._place)

    def _share(self, place: Int32, threads: Int32) -> Int32:
        return divide(self._a.shape[1] // VECTOR - place + threads - 1, threads)[0]

    def address(self, row: Int32, vector: Int32) -> Int32:
        return self._base + ROWS + row * self._pitch + 16 * vector

    def fetch(self) -> None:
        _copy_row(self.address(self._row, self._place), self._source, self._team, self._vectors)

    def fetch_weight(self, weight: cute.Tensor) -> None:
        thread, threads = self._thread, Int32(THREADS)
        ends = self.address(self._count, thread), words.address_of(weight, VECTOR * thread)
        _copy_row(*ends, threads, self._share(thread, threads))

    def await_own_copies(self) -> None:
        cute.arch.cp_async_commit_group()
        cute.arch.cp_async_wait_group(0)

    def normalise(self, eps: Float32) -> None:
        dtype, squares = self._a.element_type, shared_floats(self._base + SQUARES, WARPS)

        def own(row: Int32, index: Int32) -> Int32:
            return self.address(row, self._place + index * self._team)

        def values(row: Int32, index: Int32) -> cute.TensorSSA:
            return words.to_floats(read_shared(own(row, index)), dtype)

        def add_squares(index: Int32, total: Float32) -> Float32:
            x = values(self._row, index)
            return total + pairwise_sum([x[column] * x[column] for column in range(VECTOR)])

        def of_team(warp: int) -> Float32:
            first = self._row * self._team
            in_team = (first <= warp * WARP) & (warp * WARP < first + self._team)
            return pick(in_team, each_warp[warp], Float32(0))

        def rewrite(index: Int32) -> None:
            scaled = values(self._row, index) * inverse_rms * values(self._count, index)
            write_shared(own(self._row, index), words.from_floats(scaled, dtype))

        total = fold(0, self._vectors, add_squares, Float32(0))
        (total,) = reductions.over_warp(reductions.SUM, (total,))
        when(lane_index() == 0, partial(squares.__setitem__, self._thread >> 5, total))
        meet()
        each_warp = squares.load()
        total = pairwise_sum([of_team(warp) for warp in range(WARPS)])
        inverse_rms = cute.math.rsqrt(total * self._per_element + eps)
        repeat(0, self._vectors, rewrite)
