"""The stages of weights in a block's shared memory, and the thread that fills them."""

from functools import partial
from typing import Any, NamedTuple

from cutlass import Boolean, Int32, Int64, cute
from cutlass.experimental.cuda.tensor_map import TensorMap

import boxes
from access import lane_index
from builder.device import pdl
from builder.device.flow import fold, least, pick, when
from flexible.ring import shared_pointer

from .plan import ATOM, CHUNK, GROUP, MOST_STAGES, STAGE_BYTES, WAITED, WARPS, Plan

Piece = tuple[Int32, Int32]  # a group, and a chunk of it


def make_map(b: cute.Tensor, gated: bool) -> TensorMap:
    """One box is a stage. A gated group has a row of the gate and its row of up, four times."""
    (n, k), pitch = b.shape, boxes.pitch_of(b)
    rows = [(2, pitch * (n // 2)), (n // 2, pitch)] if gated else [(n, pitch)]
    box = ATOM, *((2, GROUP // 2) if gated else (GROUP,)), CHUNK // ATOM
    return boxes.encode(b, box, ATOM, [*rows, (k // ATOM, Int64(2 * ATOM // 16))])


class Place(NamedTuple):
    stage: Int32
    phase: Int32


def first_place() -> Place:
    return Place(Int32(0), Int32(0))


class Ring:
    def __init__(self, base: Int32, plan: Plan) -> None:
        self._base, self.plan = base, plan

    def address(self, stage: Int32) -> Int32:
        return self._base + self.plan.ring + stage * STAGE_BYTES

    def full(self, stage: Any) -> cute.Pointer:
        return shared_pointer(Int64, self._base + 16 * stage, 8)

    def empty(self, stage: Int32) -> cute.Pointer:
        return self.full(stage) + 1

    def after(self, place: Place) -> Place:
        wraps = place.stage + 1 == self.plan.stages
        return Place(pick(wraps, Int32(0), place.stage + 1), place.phase ^ Int32(wraps))

    def prepare(self) -> None:
        """One warp calls it."""

        def prepare_stage(stage: Int32) -> None:
            cute.arch.mbarrier_init(self.full(stage), 1)
            cute.arch.mbarrier_init(self.empty(stage), WARPS)

        when(lane_index() < MOST_STAGES, partial(prepare_stage, lane_index()))
        when(lane_index() == 0, partial(cute.arch.mbarrier_init, self._waited(), 1))
        cute.arch.mbarrier_init_fence()

    def release(self, stage: Int32) -> None:
        """Each warp that multiplies calls it, if the stage is to be filled again."""
        cute.arch.fence_view_async_shared()  # Or TMA could do so before a read has ended.
        cute.arch.sync_warp()
        when(lane_index() == 0, partial(cute.arch.mbarrier_arrive, self.empty(stage)))

    def _waited(self) -> cute.Pointer:
        return shared_pointer(Int64, self._base + WAITED, 8)

    def end_waiting(self) -> None:
        """One thread calls it, after the PDL wait."""
        cute.arch.mbarrier_arrive(self._waited())

    def is_waiting(self) -> Boolean:
        return ~cute.arch.mbarrier_test_wait(self._waited(), 0)


def load(ring: Ring, tensor_map: Int64, turns: Int32, gated: bool, early: bool) -> None:
    """One thread calls it."""
    plan, first = ring.plan, (cute.arch.block_idx()[0], Int32(0))

    def corner(group: Int32, chunk: Int32) -> tuple[Any, ...]:
        rows = (0, group * (GROUP // 2)) if gated else (group * GROUP,)
        return 0, *rows, chunk * (CHUNK // ATOM)

    def fetch(stage: Int32, piece: Piece) -> Piece:
        (group, chunk), full = piece, ring.full(stage)
        cute.arch.mbarrier_arrive_and_expect_tx(full, STAGE_BYTES)
        target = ring.address(stage), Int32(full.toint())
        boxes.load(tensor_map, corner(*piece), *target, Int64(boxes.READ_ONCE), None)
        ends = chunk + 1 == plan.chunks
        following = pick(ends, group + cute.arch.grid_dim()[0], group)
        return following, pick(ends, Int32(0), chunk + 1)

    def fill(stage: Int32, piece: Piece) -> Piece:
        if early:  # One at a time, or the loads of the earlier kernel would queue behind these.
            await_last = partial(cute.arch.mbarrier_wait, ring.full(stage - 1), 0)
            when((stage > 0) & ring.is_waiting(), await_last)
        return fetch(stage, piece)

    def refill(_: Int32, carried: tuple[Place, Piece]) -> tuple[Place, Piece]:
        place, piece = carried
        cute.arch.mbarrier_wait(ring.empty(place.stage), place.phase)
        return ring.after(place), fetch(place.stage, piece)

    if not early:
        boxes.prefetch(tensor_map, corner(*first))
        pdl.wait()
    pieces = turns * plan.chunks
    following = fold(0, least(pieces, plan.stages), fill, first)
    fold(plan.stages, pieces, refill, (first_place(), following))
