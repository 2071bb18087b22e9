"""The skeleton of a kernel that reduces each row of a matrix, and may then rewrite it."""

from collections.abc import Callable
from functools import partial

from cutlass import Boolean, cute

from . import pdl, reductions
from ._row_geometry import RowPlan, vector_of
from ._row_passes import Compute, Passes
from ._row_share import Place, RowShare
from ._row_statistics import EXPONENTIALS, KEPT_EXPONENTIALS, MEAN_AND_SPREAD, SQUARES, Statistic
from ._row_tile import Tile
from ._row_unaligned import body_and_ends
from ._tracing import WARP, Number, either, is_fixed, repeat
from .reductions import Reduction, Values

__all__ = [
    "EXPONENTIALS",
    "KEPT_EXPONENTIALS",
    "MEAN_AND_SPREAD",
    "SQUARES",
    "Row",
    "RowPlan",
    "as_rows",
    "each_row",
]


def _over_lanes(reduction: Reduction, lanes: Number, values: Values) -> Values:
    many = partial(reductions.over_block, reduction, values, lanes)
    return either(
        lanes > WARP, many, partial(reductions.over_warp, reduction, values, lanes), values
    )


def _combiner(plan: RowPlan, place: Place, reduction: Reduction) -> Callable[[Values], Values]:
    """What makes a row's statistic from those of its threads."""
    lanes, _, blocks, _, _ = place.geometry
    if plan.form == "packed":
        return partial(reductions.over_warp, reduction, lanes=lanes)
    if is_fixed(blocks) and blocks == 1:
        return partial(_over_lanes, reduction, lanes)
    return reductions.ClusterReducer(reduction, blocks, lanes).reduce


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
        self,
        plan: RowPlan,
        x: cute.Tensor,
        statistic: Statistic,
        *columns: cute.Tensor | None,
        turn: Number | None = None,
    ) -> None:
        if turn is None and plan.turns > 1:
            raise ValueError(f"a plan with {plan.turns} turns gets its rows from each_row")
        place = Place(plan, x, 0 if turn is None else turn)
        self.index = place.row
        self.is_leader = Boolean(place.exists) & (place.rank == 0) & (place.lane == 0)
        self._x, self._tile = x, Tile(place, x) if plan.form == "packed" else None
        self.elements: cute.Tensor = self._row_of(x, 0)
        _, _, _, chunks, slots = place.geometry
        if plan.aligned:
            shares = [RowShare(place, x.element_type, vector_of(x), plan.vectors(x), chunks, slots)]
        else:
            shares = self._tile.body_and_ends() if self._tile else body_and_ends(place, x)
        given = [column for column in columns if column is not None]
        self._body = Passes(
            shares[0],
            statistic,
            given,
            chunks_in_shared=plan.chunks_in_shared(place.geometry),
            columns_in_shared=plan.columns_in_shared(x, *columns),
        )
        # A tile has the ends at hand. If they are not held, a row without any pays nothing.
        self._ends = [Passes(ends, statistic, given, holds=not self._tile) for ends in shares[1:]]
        self._combine = _combiner(plan, place, statistic.reduction)

    def _row_of(self, matrix: cute.Tensor | None, stage: int) -> cute.Tensor | None:
        if matrix is None:
            return None
        return self._tile.row(stage) if self._tile else matrix[self.index, None]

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
        parts, total = [self._body, *self._ends], self._row_of(residual_out, 1)
        for part in parts if early_columns else ():
            part.ask_for_columns()
        pdl.wait()
        pdl.release()
        if self._tile:
            self._tile.load(*([self._x] if residual is None else [self._x, residual]))
        for part in parts:
            part.ask(self.elements, self._row_of(residual, 1))
        for part in () if early_columns else parts:
            part.ask_for_columns()
        values = self._body.measure(total)
        self.first_statistic = self._body.first_statistic
        for ends in self._ends:
            values = ends.measure(total, values)
        if self._tile and residual_out is not None:
            self._tile.store(1, residual_out)
        return self._combine(values)

    def rewrite(self, out: cute.Tensor, compute: Compute, first: Compute | None = None) -> None:
        """Stores `compute(values, *columns)` for each vector, all in f32.

        `first` takes its place for the first chunk, whose own statistic is `first_statistic`.
        With `KEPT_EXPONENTIALS` it is given `exp(values - peak)`, for that statistic's peak.
        """
        target = self._row_of(out, 0)
        self._body.rewrite(target, compute, first)
        for ends in self._ends:
            ends.rewrite(target, compute)
        if self._tile:
            self._tile.store(0, out)


def each_row(
    work: Callable[[Row], None],
    plan: RowPlan,
    x: cute.Tensor,
    statistic: Statistic,
    *columns: cute.Tensor | None,
) -> None:
    """Calls `work` with each `Row` that this thread takes in turn."""
    turns = plan.turns_for(plan.geometry_in_kernel(x))
    repeat(0, turns, lambda turn: work(Row(plan, x, statistic, *columns, turn=turn)))
