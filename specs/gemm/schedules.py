"""Which tiles of the output a cluster of the grouped GEMM computes, and in what order."""

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Int32, cute

from products import WARP

BAND_ROWS = 2048  # Clusters that run together cover a squarish patch, whose operands stay in L2.


class Work(NamedTuple):
    """One block's tile. Its group has the rows from `start` to `stop`, and `row` counts in it."""

    exists: Boolean
    row: Int32
    column: Int32
    group: Int32
    start: Int32
    stop: Int32
    number: Int32  # of the cluster's tile, among all
    window: Int32  # the first of the 32 groups that the search has reached
    passed: Int32  # the tiles of all groups before those


class Tiling:
    def __init__(self, tile: tuple[int, int], cluster: tuple[int, int]) -> None:
        self.tile, self.cluster = tile, cluster
        self.span = (tile[0] * cluster[0], tile[1] * cluster[1])

    def count(self, axis: int, extent: Int32) -> Int32:
        return (extent + self.span[axis] - 1) // self.span[axis]

    def corner(self, number: Int32, rows: Int32, columns: Int32) -> tuple[Int32, Int32]:
        """This block's corner of a matrix, whose tiles are numbered down each band of rows."""
        number, down, across = (
            cutlass.Uint32(value) for value in (number, self.count(0, rows), self.count(1, columns))
        )
        band = BAND_ROWS // self.span[0]
        top = number // (band * across) * band
        within, height = number - top * across, cutlass.max(cutlass.min(down - top, band), 1)
        place = cute.arch.block_in_cluster_idx()
        return (
            Int32(top + within % height) * self.span[0] + place[0] * self.tile[0],
            Int32(within // height) * self.span[1] + place[1] * self.tile[1],
        )


def before_first() -> Work:
    zero = Int32(0)
    number = cute.arch.block_idx()[2] - cute.arch.grid_dim()[2]
    return Work(Boolean(False), zero, zero, zero, zero, zero, number, zero, zero)


@cute.jit
def _bounds(offsets: cute.Tensor, group: Int32, rows: Int32) -> tuple[Int32, Int32]:
    """Whatever the offsets hold, these are in order and within the matrix."""
    start, stop = Int32(0), Int32(0)
    if group < offsets.shape[0]:
        stop = offsets[group]
        if group > 0:
            start = offsets[group - 1]
    start = cutlass.min(cutlass.max(start, 0), rows)
    return start, cutlass.min(cutlass.max(stop, start), rows)


@cute.jit
def _running_total(value: Int32) -> Int32:
    for step in cutlass.range_constexpr(5):
        earlier = cute.arch.shuffle_sync_up(value, 1 << step)
        if cute.arch.lane_idx() >= 1 << step:
            value += earlier
    return value


@cute.jit
def next_tile(
    tiling: cutlass.Constexpr, offsets: cute.Tensor, rows: Int32, columns: Int32, last: Work
) -> Work:
    """A whole warp calls it, and looks at 32 groups at a time, one in each lane."""
    number, window, passed = last.number + cute.arch.grid_dim()[2], last.window, last.passed
    across, count = tiling.count(1, columns), tiling.count
    start, stop, first, later_lanes = Int32(0), Int32(0), Int32(0), Int32(0)
    while later_lanes == 0 and window < offsets.shape[0]:
        start, stop = _bounds(offsets, window + cute.arch.lane_idx(), rows)
        tiles = count(0, stop - start) * across
        through = passed + _running_total(tiles)
        first = through - tiles
        later_lanes = Int32(cute.arch.vote_ballot_sync(number < through))
        all_lanes = cute.arch.shuffle_sync(through, WARP - 1)
        if later_lanes == 0:
            window, passed = window + WARP, all_lanes
    lane = WARP - cute.arch.popc(later_lanes)
    start, stop, first = (cute.arch.shuffle_sync(value, lane) for value in (start, stop, first))
    row, column = tiling.corner(number - first, stop - start, columns)
    return Work(later_lanes != 0, row, column, window + lane, start, stop, number, window, passed)
