"""A thread's two passes over its share of a row: one measures it, and one rewrites it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from cutlass import cute

from ._row_share import RowShare
from ._row_statistics import Statistic
from ._tracing import Number, either, fold, is_hopper_or_later, least, repeat, when
from .reductions import Values

Compute = Callable[..., cute.TensorSSA]


def _await_all_but(groups: Number) -> None:
    """`cp.async` takes only a fixed count, and a smaller one is safe."""
    for count in range(3):
        when(least(groups, 2) == count, partial(cute.arch.cp_async_wait_group, count))


class Passes:
    """If it `holds` the first chunk, that stays in registers from one pass to the next."""

    def __init__(
        self,
        share: RowShare,
        statistic: Statistic,
        columns: Sequence[cute.Tensor],
        holds: bool = True,
        chunks_in_shared: Any = False,
        columns_in_shared: bool = False,
    ) -> None:
        self._share, self._statistic, self._holds = share, statistic, holds
        self._columns = [(share.of(column), column) for column in columns]
        self._chunks_in_shared, self._columns_in_shared = chunks_in_shared, columns_in_shared

    def _load_columns(self, chunk: Number) -> list[cute.Tensor]:
        return [share.load(column, chunk, share.fragment()) for share, column in self._columns]

    def _prefetch_columns(self, chunk: Number) -> None:
        for share, column in self._columns:
            share.prefetch(column, chunk)

    def ask_for_columns(self) -> None:
        if self._columns_in_shared:
            for stage, (share, column) in enumerate(self._columns):
                share.fetch(column, 0, stage, cached=True)
        elif self._holds:
            self._held_columns = self._load_columns(0)
            # `rewrite` would wait for memory again at each later chunk. One row asks for all.
            asks = is_hopper_or_later() and self._share.place.row == 0  # NVVM refuses it on sm_80.
            when(asks, partial(repeat, 1, self._share.chunks, self._prefetch_columns))

    def _first_columns(self) -> list[cute.Tensor]:
        if not self._columns_in_shared:
            return self._held_columns
        cute.arch.cp_async_wait_group(0)
        share = self._share
        return [
            share.from_shared(stage, 0, share.fragment()) for stage in range(len(self._columns))
        ]

    def ask(self, source: cute.Tensor, residual: cute.Tensor | None) -> None:
        share = self._share
        self._source, self._reader, self._residual = source, share, residual
        if self._holds:
            self._first = share.load(source, 0, share.fragment(self._statistic.padding))

        def fetch(chunk: Number) -> None:
            share.fetch(source, chunk, chunk - 1)

        when(self._chunks_in_shared, partial(repeat, 1, share.chunks, fetch))
        if residual is not None:
            self._addends = share.of(residual)
            self._addend = self._addends.load(residual, 0, self._addends.fragment())

    def _later_chunk(self, chunk: Number) -> cute.Tensor:
        reader, padding = self._reader, self._statistic.padding
        held = self._share.fragment(padding)

        def from_shared() -> None:
            self._share.from_shared(chunk - 1, chunk, held)

        def from_source() -> None:
            held.store(reader.contents(reader.load(self._source, chunk, reader.fragment(padding))))

        either(self._chunks_in_shared, from_shared, from_source, None)
        return held

    def _add_residual(self, held: cute.Tensor, chunk: Number, total: cute.Tensor) -> None:
        """Meanwhile, it loads the residual's next chunk."""
        share, addends, addend = self._share, self._addends, self._addend
        share.put(share.values(held) + addends.values(addend), held)
        addend.fill(0)
        when(chunk + 1 < share.chunks, partial(addends.load, self._residual, chunk + 1, addend))
        share.store(held, total, chunk)

    def measure(self, total: cute.Tensor | None, values: Values | None = None) -> Values:
        """Adds the share's statistic to `values`. `total` gets the row plus its residual."""
        share, statistic, in_shared = self._share, self._statistic, self._chunks_in_shared
        combine = statistic.reduction.combine

        def of_chunk(held: cute.Tensor, chunk: Number) -> Values:
            if total is not None:
                self._add_residual(held, chunk, total)
            return statistic.measure(share.values(held), share.inside(chunk))

        def take_in(chunk: Number, so_far: Values) -> Values:
            when(in_shared, partial(_await_all_but, share.chunks - 1 - chunk))
            held = self._later_chunk(chunk)
            own = of_chunk(held, chunk)
            when(total is not None and in_shared, partial(share.to_shared, held, chunk, chunk - 1))
            return combine(so_far, own)

        if self._holds:
            self.first_statistic = own = of_chunk(self._first, 0)
            keep = statistic.keep if values is None else None  # A row's ends keep nothing.
            self._kept = keep(share.values(self._first), own) if keep else None
            values = own if values is None else combine(values, own)
        result: Values = fold(int(self._holds), share.chunks, take_in, values)
        if total is not None:
            self._source, self._reader = total, share.of(total)
        return result

    def rewrite(self, out: cute.Tensor, compute: Compute, first: Compute | None = None) -> None:
        share, shares = self._share, [self._share, *(own for own, _ in self._columns)]

        def write(
            how: Compute, chunk: Number, held: cute.Tensor, columns: list[Any], kept: Any = None
        ) -> None:
            # Vector by vector: all unpacked at once, they would take twice the registers.
            for slot in range(share.slots):
                parts = [part[None, slot] for part in (held, *columns)]
                given = [own.values(part) for own, part in zip(shares, parts, strict=True)]
                if kept is not None:
                    given[0] = kept[None, slot]
                share.put(how(*given), parts[0])
            share.store(held, out, chunk)

        def write_later(chunk: Number) -> None:
            write(compute, chunk, self._later_chunk(chunk), self._load_columns(chunk))

        if self._holds:
            kept = self._kept if first else None
            write(first or compute, 0, self._first, self._first_columns(), kept)
        repeat(int(self._holds), share.chunks, write_later)
