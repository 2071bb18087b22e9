"""The skeleton of a kernel that reduces each row of a matrix, and may then rewrite it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import cutlass
from cutlass import Boolean, Float32, const_expr, cute

from . import pdl, reductions
from ._row_geometry import RowPlan
from ._row_share import RowShare
from ._tracing import WARP, Number, choose, fold, is_fixed, repeat, when
from .reductions import Reduction, Values

__all__ = ["EXPONENTIALS", "MEAN_AND_SPREAD", "SQUARES", "Row", "RowPlan"]


@dataclass(frozen=True)
class _Statistic:
    reduction: Reduction
    padding: float  # what stands in past the row's end
    measure: Callable[[cute.TensorSSA, Sequence[Any]], Values]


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


SQUARES = _Statistic(reductions.SUM, 0.0, lambda values, inside: (_total(values * values),))
MEAN_AND_SPREAD = _Statistic(reductions.MOMENTS, 0.0, _moments)
EXPONENTIALS = _Statistic(reductions.LOG_SUM_EXP, float("-inf"), _exponentials)


@cute.jit
def _over_lanes(reduction: cutlass.Constexpr, values: Values, lanes: Number) -> Values:
    if const_expr(is_fixed(lanes)):
        over = reductions.over_block if const_expr(lanes > WARP) else reductions.over_warp
        values = over(reduction, values, lanes)
    elif lanes > WARP:
        values = reductions.over_block(reduction, values, lanes)
    else:
        values = reductions.over_warp(reduction, values, lanes)
    return values


class Row:
    """This thread's part in one row of `x`. Every thread makes it first thing, and calls `reduce`.

    `columns` are vectors as long as a row, for `rewrite`; None among them stays None.
    """

    def __init__(
        self,
        plan: RowPlan,
        x: cute.Tensor,
        statistic: _Statistic,
        columns: Sequence[cute.Tensor | None] = (),
    ) -> None:
        self._plan = plan
        self._share = share = RowShare(plan, x)
        self._statistic, self._columns = statistic, columns
        self.index = share.row
        self.is_leader = Boolean(share.exists) & (share.first == 0)
        self._source = x[self.index, None]
        shared_bytes = plan.shared_bytes(x, share.geometry)
        self._shelved, self._read_twice = shared_bytes > 0, shared_bytes == 0
        blocks = share.geometry.blocks
        alone = is_fixed(blocks) and blocks == 1
        self._cluster = None if alone else reductions.ClusterReducer(statistic.reduction, blocks)

    def _load_columns(self, chunk: Number) -> list[cute.Tensor | None]:
        share = self._share
        return [
            None if column is None else share.load(column, chunk, share.fragment(), False)
            for column in self._columns
        ]

    def _later_chunk(self, chunk: Number) -> cute.Tensor:
        held = self._share.fragment(self._statistic.padding)
        when(self._shelved, partial(self._share.unshelve, chunk, held))
        when(self._read_twice, partial(self._share.load, self._source, chunk, held))
        return held

    def _add(self, held: cute.Tensor, chunk: Number, addend: cute.Tensor, to: cute.Tensor) -> None:
        share = self._share
        other = share.load(addend[self.index, None], chunk, share.fragment())
        share.put(share.values(held) + share.values(other), held)
        share.store(held, to[self.index, None], chunk)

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
        share, reduction = self._share, self._statistic.reduction
        if early_columns:
            self._first_columns = self._load_columns(0)
        pdl.wait()
        pdl.release()
        self._first = share.load(self._source, 0, share.fragment(self._statistic.padding))
        fetch = partial(share.fetch_to_shelf, self._source)
        when(self._shelved, partial(repeat, 1, share.chunks, fetch))
        when(self._shelved, cute.arch.cp_async_commit_group)
        if not early_columns and not self._plan.late_columns:
            self._first_columns = self._load_columns(0)
        if residual is not None:
            self._add(self._first, 0, residual, residual_out)
        values = self._measure(self._first, 0)
        when(self._shelved, partial(cute.arch.cp_async_wait_group, 0))

        def take_in(chunk: Number, values: Values) -> Values:
            held = self._later_chunk(chunk)
            if residual is not None:
                self._add(held, chunk, residual, residual_out)
                when(self._shelved, partial(share.shelve, held, chunk))
            return reduction.combine(values, self._measure(held, chunk))

        values = fold(1, share.chunks, take_in, values)
        if residual_out is not None:
            self._source = residual_out[self.index, None]
        values = _over_lanes(reduction, values, share.geometry.lanes)
        return values if self._cluster is None else self._cluster.reduce(values)

    def rewrite(self, out: cute.Tensor, compute: Callable[..., cute.TensorSSA]) -> None:
        """Stores `compute(values, *columns)` for each part of the row, all in f32."""

        def write(chunk: Number, held: cute.Tensor, columns: Sequence[Any]) -> None:
            wide = [None if part is None else self._share.values(part) for part in (held, *columns)]
            self._share.put(compute(*wide), held)
            self._share.store(held, out[self.index, None], chunk)

        write(0, self._first, self._load_columns(0) if self._plan.late_columns else self._first_columns)
        repeat(
            1,
            self._share.chunks,
            lambda chunk: write(chunk, self._later_chunk(chunk), self._load_columns(chunk)),
        )
