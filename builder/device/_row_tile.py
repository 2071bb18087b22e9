"""Short rows with no gaps between them, which a block moves as one piece through shared memory.

Global memory then sees only whole lines, whatever the width. It needs sm_90, matrices that start on
16 bytes, and a multiple of 8 rows in a block, so that every block's piece starts on 16 bytes too.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from cutlass import Int32, Int64, cute

from ._row_geometry import vector_of
from ._row_share import Place, RowShare, check_dtype
from ._tracing import Number, either, least, when

_SHARED = cute.AddressSpace.smem


@dataclass
class _Share(RowShare):
    """A vector moves in the largest pieces on which all the rows start."""

    row_bytes: Number  # or a number that is known to divide them

    def of(self, row: cute.Tensor) -> RowShare:
        if row.memspace == _SHARED:
            return self
        sizes = self.vector, self.stop, self.chunks, self.slots
        return RowShare(self.place, self.dtype, *sizes, start=self.start).of(row)

    def _at(self, row: cute.Tensor, index: Int32) -> cute.Tensor:
        return cute.zipped_divide(row, cute.make_layout(self.vector))[None, index]

    def _in_pieces(self, access: Callable[[int], Any], like: Any, elements: int) -> Any:
        size = elements * self.dtype.width // 8
        fits = elements == 1 or self.row_bytes & (size - 1) == 0
        smaller = partial(self._in_pieces, access, like, elements // 2)
        return either(fits, partial(access, size), smaller, like)

    def _copy(self, op: Any, source: cute.Tensor, target: cute.Tensor) -> None:
        def pieces(vector: cute.Tensor, size: int) -> tuple[cute.CopyAtom, cute.Tensor]:
            start = cute.make_ptr(self.dtype, vector.iterator.toint(), _SHARED, assumed_align=size)
            atom = cute.make_copy_atom(op, self.dtype, num_bits_per_copy=8 * size)
            return atom, cute.make_tensor(start, vector.layout)

        def elements(held: cute.Tensor) -> cute.Tensor:
            return cute.make_tensor(cute.recast_ptr(held.iterator, dtype=self.dtype), self.vector)

        def units(held: cute.Tensor) -> tuple[Any, ...]:
            return tuple(held[index] for index in range(self._units))

        def load(size: int) -> tuple[Any, ...]:
            """As values: a fragment that all these branches wrote could end in local memory."""
            held = cute.make_rmem_tensor(self._units, self._unit)
            cute.copy(*pieces(source, size), elements(held))
            return units(held)

        def store(size: int) -> None:
            atom, shared = pieces(target, size)
            cute.copy(atom, elements(source), shared)

        if target.memspace == _SHARED:
            self._in_pieces(store, None, self.vector)
            return
        for index, value in enumerate(self._in_pieces(load, units(target), self.vector)):
            target[index] = value


class Tile:
    """A block's rows, for all its turns. Each stage of shared memory holds those of one matrix."""

    def __init__(self, place: Place, x: cute.Tensor) -> None:
        self._place, self._x, self._width = place, x, x.shape[1]
        rows = place.geometry.rows * place.turns
        self._first_row = cute.arch.block_idx()[0] * rows
        self._stage_size = rows * self._width
        self._size = least(cute.size(x, [0]) - self._first_row, rows) * self._width
        # The copy engine takes whole vectors. Only the last block can have elements beyond them.
        self._in_bulk = self._size & -vector_of(x)
        self._bytes = self._in_bulk * (x.element_type.width // 8)

    def body_and_ends(self) -> list[RowShare]:
        """After the whole vectors may come half a vector, then a quarter, down to one element."""
        place, dtype, vector = self._place, self._x.element_type, vector_of(self._x)
        has_ends = cute.get_divisibility(self._width) % vector != 0
        row_bytes = (self._width if has_ends else vector) * (dtype.width // 8)
        share = partial(_Share, place, dtype, slots=1, row_bytes=row_bytes)
        shares: list[RowShare] = [share(vector, self._width // vector, place.geometry.chunks)]
        while has_ends and (vector := vector // 2):
            stop = self._width // vector
            shares.append(share(vector, stop, chunks=stop & 1, start=stop & -2))
        return shares

    def _in_shared(self, stage: int) -> cute.Pointer:
        memory = cute.arch.get_dyn_smem(self._x.element_type, alignment=128)
        return memory + stage * self._stage_size

    def _in_global(self, matrix: cute.Tensor) -> cute.Pointer:
        check_dtype(matrix, self._x.element_type)
        return matrix[self._first_row, None].iterator

    def row(self, stage: int) -> cute.Tensor:
        """This thread's, in this turn."""
        start = self._in_shared(stage) + (self._place.row - self._first_row) * self._width
        return cute.make_tensor(start, cute.make_layout(self._width))

    def _copy_rest(self, source: cute.Pointer, target: cute.Pointer) -> None:
        index = self._in_bulk + self._place.thread
        ends = [cute.make_tensor(end + index, cute.make_layout(1)) for end in (source, target)]
        when(index < self._size, partial(cute.basic_copy, *ends))

    def load(self, *matrices: cute.Tensor) -> None:
        """In the first turn, each to the stage of its position."""
        when(self._place.turn == 0, partial(self._load, matrices))

    def _load(self, matrices: tuple[cute.Tensor, ...]) -> None:
        arrived = cute.arch.alloc_smem(Int64, 1, alignment=8)
        copies = [(self._in_global(m), self._in_shared(stage)) for stage, m in enumerate(matrices)]

        def start() -> None:
            cute.arch.mbarrier_init(arrived, 1)
            cute.arch.mbarrier_init_fence()
            cute.arch.mbarrier_arrive_and_expect_tx(arrived, len(copies) * self._bytes)
            for source, target in copies:
                when(self._bytes > 0, partial(_bulk_load, source, target, self._bytes, arrived))

        when(self._place.thread == 0, start)
        for source, target in copies:
            self._copy_rest(source, target)
        cute.arch.barrier()
        cute.arch.mbarrier_wait(arrived, 0)

    def store(self, stage: int, matrix: cute.Tensor) -> None:
        """In the last turn."""
        when(self._place.turn + 1 == self._place.turns, partial(self._store, stage, matrix))

    def _store(self, stage: int, matrix: cute.Tensor) -> None:
        source, target = self._in_shared(stage), self._in_global(matrix)
        cute.arch.fence_view_async_shared()
        cute.arch.barrier()
        self._copy_rest(source, target)
        starts = (self._place.thread == 0) & (self._bytes > 0)
        when(starts, partial(_bulk_store, source, target, self._bytes))


def _bulk_load(
    source: cute.Pointer, shared: cute.Pointer, size: Int32, barrier: cute.Pointer
) -> None:
    """The DSL's own bulk copies take only a fixed size."""
    cute.arch.inline_ptx(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes "
        "[{$r0}], [{$r1}], {$r2}, [{$r3}];",
        read_only_args=[Int32(shared.toint()), Int64(source.toint()), size, Int32(barrier.toint())],
    )


def _bulk_store(shared: cute.Pointer, target: cute.Pointer, size: Int32) -> None:
    """Returns once shared memory has been read, so that the block may leave."""
    cute.arch.inline_ptx(
        "cp.async.bulk.global.shared::cta.bulk_group [{$r0}], [{$r1}], {$r2};",
        read_only_args=[Int64(target.toint()), Int32(shared.toint()), size],
    )
    cute.arch.cp_async_bulk_commit_group()
    cute.arch.cp_async_bulk_wait_group(0, read=True)
