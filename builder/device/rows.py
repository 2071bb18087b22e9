"""The skeleton of a kernel that reduces each row of a matrix, and may then rewrite it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import cutlass
from cutlass import Boolean, Float32, cute

from . import pdl, reductions
from ._row_geometry import RowPlan
from ._row_share import RowShare
from ._tracing import (
    WARP,
    Number,
    choose,
    either,
    fold,
    is_fixed,
    is_hopper_or_later,
    least,
    repeat,
    when,
)
from .reductions import Reduction, Values

__all__ = [
    "EXPONENTIALS",
    "KEPT_EXPONENTIALS",
    "MEAN_AND_SPREAD",
    "SQUARES",
    "Row",
    "RowPlan",
    "as_rows",
]

Compute = Callable[..., cute.TensorSSA]


@dataclass(frozen=True)
class _Statistic:
    reduction: Reduction
    padding: float  # what stands in past the row's end
    measure: Callable[[cute.TensorSSA, Sequence[Any]], Values]
    keep: Callable[[cute.TensorSSA, Values], cute.TensorSSA] | None = None  # of the first chunk


def _total(values: cute.TensorSSA) -> Float32:
    return values.reduce(cute.ReductionOp.ADD, 0.0, 0)


def _moments(values: cute.TensorSSA, inside: Sequence[Any]) -> Values:
    count = Float32(sum(choose(present, values.shape[0], 0) for present in inside))
    mean = _total(values) * cute.arch.rcp_approx(cute.arch.fmax(count, 1.0))
    spread = Float32(0)
    for slot, present in enumerate(inside):
        gaps = values[None, slot] - mean
        spread += Float32(cutlass.select_(Boolean(present), _total(gaps * gaps), Float32(0)))
    return count, mean, spread


def _exponentials(values: cute.TensorSSA, inside: Sequence[Any]) -> Values:
    peak = values.reduce(cute.ReductionOp.MAX, reductions.LOG_SUM_EXP.identity[0], 0)
    return peak, _total(reductions.exp(values - peak))


def _pinned_exponentials(values: cute.TensorSSA, statistic: Values) -> cute.TensorSSA:
    """Behind a move that the compiler cannot repeat, or it would compute them again when used."""
    held = cute.make_rmem_tensor(values.shape, Float32)
    held.store(reductions.exp(values - statistic[0]))
    for index in range(cute.size(held)):
        held[index] = cute.arch.inline_ptx(
            "mov.f32 {$w0}, {$r0};", write_only_types=[Float32], read_only_args=[held[index]]
        )
    return held.load()


SQUARES = _Statistic(reductions.SUM, 0.0, lambda values, inside: (_total(values * values),))
MEAN_AND_SPREAD = _Statistic(reductions.MOMENTS, 0.0, _moments)
EXPONENTIALS = _Statistic(reductions.LOG_SUM_EXP, float("-inf"), _exponentials)
KEPT_EXPONENTIALS = replace(EXPONENTIALS, keep=_pinned_exponentials)


def _over_lanes(reduction: Reduction, lanes: Number, values: Values) -> Values:
    many = partial(reductions.over_block, reduction, values, lanes)
    return either(
        lanes > WARP, many, partial(reductions.over_warp, reduction, values, lanes), values
    )


def _await_all_but(groups: Number) -> None:
    """`cp.async` takes only a fixed count, and a smaller one is safe."""
    for count in range(3):
        when(least(groups, 2) == count, partial(cute.arch.cp_async_wait_group, count))


def as_rows(tensor: cute.Tensor) -> cute.Tensor:
    """A matrix of all the rows of [tokens, heads, width], whatever their strides."""
    if cute.rank(tensor) == 2:
        return tensor
    by_head = cute.make_tensor(tensor.iterator, cute.select(tensor.layout, [1, 0, 2]))
    return cute.group_modes(by_head, 0, 2)


class Row:
    """This thread's part in one row of `x`. Every thread makes it first thing, and calls `reduce`.

    `columns` are vectors as long as a row, for `rewrite`, in its dtype or in f32. None among them
    is left out.
    """

    def __init__(
        self, plan: RowPlan, x: cute.Tensor, statistic: _Statistic, *columns: cute.Tensor | None
    ) -> None:
        self._plan, self._statistic = plan, statistic
        self._share = share = RowShare(plan, x)
        self._columns = [column for column in columns if column is not None]
        self._columns_in_shared = plan.columns_in_shared(x, *columns)
        self._column_shares = [share.of_column(column) for column in self._columns]
        self.index = share.row
        self.is_leader = Boolean(share.exists) & (share.first == 0)
        self._source = x[self.index, None]
        lanes, _, blocks, _, _ = share.geometry
        self._combine: Callable[[Values], Values] = partial(_over_lanes, statistic.reduction, lanes)
        if not is_fixed(blocks) or blocks > 1:
            self._combine = reductions.ClusterReducer(statistic.reduction, blocks, lanes).reduce

    def _load_columns(self, chunk: Number) -> list[cute.Tensor]:
        pairs = zip(self._column_shares, self._columns, strict=True)
        return [share.load(column, chunk, share.fragment()) for share, column in pairs]

    def _prefetch_columns(self, chunk: Number) -> None:
        for share, column in zip(self._column_shares, self._columns, strict=True):
            share.prefetch(column, chunk)

    def _ask_for_first_columns(self) -> None:
        if not self._columns_in_shared:
            self._held_columns = self._load_columns(0)
            # `rewrite` would wait for memory again at each later chunk. One row asks for all.
            asks = is_hopper_or_later() and self.index == 0  # NVVM refuses a prefetch on sm_80.
            when(asks, partial(repeat, 1, self._share.chunks, self._prefetch_columns))
            return
        for stage, column in enumerate(self._columns):
            self._share.fetch(column, 0, stage, cached=True)

    def _first_columns(self) -> list[cute.Tensor]:
        if not self._columns_in_shared:
            return self._held_columns
        cute.arch.cp_async_wait_group(0)
        share = self._share
        return [
            share.from_shared(stage, 0, share.fragment()) for stage in range(len(self._columns))
        ]

    def _later_chunk(self, chunk: Number) -> cute.Tensor:
        held = self._share.fragment(self._statistic.padding)
        if self._plan.chunks_in_shared:
            return self._share.from_shared(chunk - 1, chunk, held)
        return self._share.load(self._source, chunk, held)

    def _adder(self, residual: cute.Tensor, total: cute.Tensor) -> Callable[..., None]:
        """Adds the residual to each chunk in turn, and meanwhile loads its next one."""
        share = self._share
        addend = share.load(residual, 0, share.fragment())

        def add(held: cute.Tensor, chunk: Number) -> None:
            share.put(share.values(held) + share.values(addend), held)
            addend.fill(0)
            when(chunk + 1 < share.chunks, partial(share.load, residual, chunk + 1, addend))
            share.store(held, total, chunk)

        return add

    def _measure(self, held: cute.Tensor, chunk: Number) -> Values:
        return self._statistic.measure(self._share.values(held), self._share.inside(chunk))

    def reduce(
        self,
        residual: cute.Tensor | None = None,
        residual_out: cute.Tensor | None = None,
        early_columns: bool = False,
    ) -> Values:
        """Makes the PDL wait and release, and gives the row's statistic to all its threads.

        With a residual, the row is the sum as it is rounded and stored in `residual_out`.
        """
        if (residual is None) != (residual_out is None):
            raise TypeError("residual and residual_out go together, but only one was given")
        share, source, in_shared = self._share, self._source, self._plan.chunks_in_shared
        if early_columns:
            self._ask_for_first_columns()
        pdl.wait()
        pdl.release()
        self._first = share.load(source, 0, share.fragment(self._statistic.padding))
        if in_shared:
            repeat(1, share.chunks, lambda chunk: share.fetch(source, chunk, chunk - 1))
        if not early_columns:
            self._ask_for_first_columns()
        add = None
        if residual is not None and residual_out is not None:
            add = self._adder(residual[self.index, None], residual_out[self.index, None])
            add(self._first, 0)
        self.first_statistic = self._measure(self._first, 0)
        keep = self._statistic.keep
        self._kept = keep(share.values(self._first), self.first_statistic) if keep else None

        def take_in(chunk: Number, values: Values) -> Values:
            if in_shared:
                _await_all_but(share.chunks - 1 - chunk)
            held = self._later_chunk(chunk)
            if add is not None:
                add(held, chunk)
                when(in_shared, partial(share.to_shared, held, chunk, chunk - 1))
            return self._statistic.reduction.combine(values, self._measure(held, chunk))

        values = fold(1, share.chunks, take_in, self.first_statistic)
        if residual_out is not None:
            self._source = residual_out[self.index, None]
        return self._combine(values)

    def rewrite(self, out: cute.Tensor, compute: Compute, first: Compute | None = None) -> None:
        """Stores `compute(values, *columns)` for each vector, all in f32.

        `first` takes its place for the first chunk, whose own statistic is `first_statistic`.
        With `KEPT_EXPONENTIALS` it is given `exp(values - peak)`, for that statistic's peak.
        """
        share, shares = self._share, [self._share, *self._column_shares]

        def write(
            how: Compute, chunk: Number, held: cute.Tensor, columns: list[Any], kept: Any = None
        ) -> None:
            # Vector by vector: all unpacked at once, they would take twice the registers.
            for slot in range(share.geometry.slots):
                parts = [part[None, slot] for part in (held, *columns)]
                given = [own.values(part) for own, part in zip(shares, parts, strict=True)]
                if kept is not None:
                    given[0] = kept[None, slot]
                share.put(how(*given), parts[0])
            share.store(held, out[self.index, None], chunk)

        def write_later(chunk: Number) -> None:
            write(compute, chunk, self._later_chunk(chunk), self._load_columns(chunk))

        write(
            first or compute, 0, self._first, self._first_columns(), self._kept if first else None
        )
        repeat(1, share.chunks, write_later)
