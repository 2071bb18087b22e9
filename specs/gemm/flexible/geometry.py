"""How one call of the flexible GEMM is divided among blocks, and where a block keeps things.

WGMMA multiplies 64 rows of one operand by any multiple of 16 rows of the other. So a tile has a
rigid side, with 64 rows for each product, and a flexible side of up to 16 slabs. Either operand
can take either side: a tile is *swapped* if the weights are on the rigid one.

A swapped tile of two warpgroups may have two *folds* side by side, and so 256 rows of the weights.
A warpgroup holds a total for each, so they have at most half as many slabs. K is then not split.
"""

from typing import Any, NamedTuple

from cutlass import Boolean, Int32, Uint32

from builder.device.flow import choose, greatest, least
from products import MMA_ROWS, TILE_K

SLAB = 16
MOST_SLABS = 16
MOST_GROUPS = 2
MOST_STAGES = 32
PIECE = 4  # slabs that leave together
PIECE_BUFFERS = 2  # for each warpgroup of a block that has several tiles
FOLD = MOST_GROUPS * MMA_ROWS
FOLDED_SLABS = range(PIECE, MOST_SLABS // 2 + 1)
ROW_BYTES = 2 * TILE_K  # of an operand, in a stage
PARTIAL_SLAB_BYTES = 4 * MMA_ROWS * SLAB
WHOLE_SM, HALF_SM = 227 << 10, 113 << 10  # shared memory
SMALL_INBOX = 16 << 10  # It has memory of its own, so that nobody waits for it to open.
BARRIER_BYTES = 1024  # They come first, and keep the stages aligned for their swizzle.


def divide(value: Any, divisor: Any) -> Int32:
    """Of numbers that are not negative, which takes fewer instructions than Python's floor."""
    return Int32(Uint32(value) // Uint32(divisor))


def ceil_divide(value: Any, unit: Any) -> Int32:
    return divide(value + unit - 1, unit)


class Tile(NamedTuple):
    """What the cost model chooses."""

    groups: Int32  # warpgroups that multiply
    slabs: Int32
    swapped: Int32
    high: Int32  # blocks, one above the other, that share their weights by multicast
    wide: Int32  # blocks, side by side, that share their rows of `a`
    parts: Int32  # of K, each with blocks of its own in the cluster
    folds: Int32
    # Whether it keeps the next grid waiting, which is then dealt out as placement.py expects.
    holds: Int32

    @property
    def rigid(self) -> Int32:
        return self.folds * self.groups * MMA_ROWS

    @property
    def rows(self) -> Int32:
        return choose(self.swapped != 0, self.slabs * SLAB, self.rigid)

    @property
    def columns(self) -> Int32:
        return choose(self.swapped != 0, self.rigid, self.slabs * SLAB)

    @property
    def sharers(self) -> Int32:
        return self.high * self.wide

    def cover(self, m: Int32, n: Int32) -> tuple[Int32, Int32]:
        """The clusters' tiles, down and across the result."""
        return ceil_divide(m, self.rows * self.high), ceil_divide(n, self.columns * self.wide)


class Memory(NamedTuple):
    """A block's shared memory after its barriers, which starts with the stages."""

    stages: Int32
    stage_bytes: Int32
    share: Int32  # the slabs that each part of K adds up and stores
    inbox: Int32  # where the other parts' sums for those arrive
    staging: Int32  # where the result waits to leave
    slots: Int32  # there, for each warpgroup's slabs
    reuses_stages: Int32  # for the inbox
    size: Int32

    @property
    def has_several_tiles(self) -> Boolean:
        """With only one, the result waits where the stages were."""
        return self.staging != 0


def lay_out(tile: Tile, steps: Int32, several_tiles: Any, slab_bytes: int, room: Int32) -> Memory:
    """A block with a single tile uses its stages again, for the partial sums and the result."""
    stage_bytes = (tile.rigid + tile.slabs * SLAB) * ROW_BYTES
    share = ceil_divide(tile.slabs, tile.parts)
    slabs = tile.folds * tile.slabs
    slots = choose(several_tiles, least(slabs, PIECE * PIECE_BUFFERS), slabs)
    result = slots * tile.groups * slab_bytes
    sums = share * (tile.parts - 1) * tile.groups * PARTIAL_SLAB_BYTES
    reuses = sums > SMALL_INBOX
    reserved = choose(several_tiles, result, choose(reuses, 0, sums))
    stages = least(divide(room - BARRIER_BYTES - reserved, stage_bytes), MOST_STAGES)
    stages = choose(several_tiles, stages, least(stages, steps))
    ring = stages * stage_bytes
    staging = choose(several_tiles, ring, 0)
    inbox = greatest(staging + result, choose(reuses, 0, ring))
    size = BARRIER_BYTES + greatest(inbox + sums, ring)
    return Memory(stages, stage_bytes, share, inbox, staging, slots, Int32(reuses), size)
