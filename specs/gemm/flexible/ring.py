"""The stages between a block's loaders and its warpgroups, as many and as large as a call wants.

A step of a small tile takes no longer than its instructions do, so the loops only add and compare.
"""

from typing import Any, NamedTuple

from cutlass import AddressSpace, Int32, Int64, cute

from builder.device.flow import choose, least
from products import WARP, WARPGROUP

from .geometry import BARRIER_BYTES, MOST_STAGES, Memory, Tile

LOADERS = 2  # warps: one for each operand
OFFSET_BYTES = 1024
_TO_EMPTY = 8 * MOST_STAGES  # from the barrier that says that a stage is full


def shared_pointer(dtype: Any, address: Int32, alignment: int) -> cute.Pointer:
    return cute.make_ptr(dtype, address, AddressSpace.smem, assumed_align=alignment)


def held(value: Int32) -> Int32:
    """A value of the whole warp, which the compiler would otherwise work out again in each step."""
    return cute.arch.make_warp_uniform(value)


def _barrier(address: Int32) -> cute.Pointer:
    return shared_pointer(Int64, address, 8)


class Place(NamedTuple):
    full: Int32  # the address of the stage's barrier
    offset: Int32  # of the stage, in units of OFFSET_BYTES
    phase: Int32


class Ring:
    """Blocks that share operands load into each other, so a stage is empty once all are done."""

    def __init__(self, tile: Tile, memory: Memory) -> None:
        barriers = held(Int32(cute.arch.get_dyn_smem(Int64, BARRIER_BYTES).toint()))
        self.start, self.stages = barriers + BARRIER_BYTES, memory.stages
        self.first = Place(barriers, Int32(0), Int32(0))
        self.spare_barrier = _barrier(barriers + 2 * _TO_EMPTY)
        self._last, self._step = (
            held(barriers + 8 * (memory.stages - 1)),
            held(memory.stage_bytes // OFFSET_BYTES),
        )
        self._users = tile.sharers * tile.groups * (WARPGROUP // WARP)
        self.first_sharer = cute.arch.block_idx()[1] * tile.sharers
        # Each of a warp's first lanes releases the stage in one block.
        lane = cute.arch.thread_idx()[0] & (WARP - 1)
        block = self.first_sharer + least(lane, tile.sharers - 1)
        remote = Int32(cute.arch.map_dsmem_ptr(_barrier(barriers + _TO_EMPTY), block).toint())
        distance = choose(lane < tile.sharers, remote - barriers, 0)
        self._to_remote = cute.arch.shuffle_sync(distance, lane)  # as `held`, for each lane

    def prepare(self, stage: Int32) -> None:
        full = self.first.full + 8 * stage
        cute.arch.mbarrier_init(_barrier(full), LOADERS)
        cute.arch.mbarrier_init(_barrier(full + _TO_EMPTY), self._users)

    def after(self, place: Place) -> Place:
        wraps = place.full == self._last
        return Place(
            choose(wraps, self.first.full, place.full + 8),
            choose(wraps, 0, place.offset + self._step),
            place.phase ^ Int32(wraps),
        )

    def await_empty(self, place: Place) -> None:
        cute.arch.mbarrier_wait(_barrier(place.full + _TO_EMPTY), place.phase ^ 1)

    def expect(self, place: Place, size: Int32) -> None:
        cute.arch.mbarrier_arrive_and_expect_tx(_barrier(place.full), size)

    def await_full(self, place: Place) -> None:
        cute.arch.mbarrier_wait(_barrier(place.full), place.phase)

    def release(self, full: Int32, wanted: Any = True) -> None:
        """Each warp that multiplies calls it."""
        cute.arch.inline_ptx(
            "mbarrier.arrive.shared::cluster.b64 _, [{$r0}];",
            read_only_args=[full + self._to_remote],
            predicate=(self._to_remote != 0) & wanted,
        )
