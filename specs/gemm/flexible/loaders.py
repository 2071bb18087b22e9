"""The two warps of the flexible GEMM that fill its stages, each with one operand."""

from collections.abc import Callable
from typing import Any, NamedTuple

import cutlass
from cutlass import Int16, Int32, Int64, cute

import boxes
from builder.device.flow import choose, either, fold, least, repeat

from .block import Block
from .geometry import ROW_BYTES
from .ring import OFFSET_BYTES, Place

Corner = tuple[Int32, Int32]
PREFETCHED_STEPS = 6


class Operand(NamedTuple):
    """Of what blocks share, each fetches a part for all."""

    tensor_map: Int64
    locate: Callable[[Corner, Int32], tuple[Any, ...]]  # the box, from the tile's corner and K
    row: Int32  # of this block's part, in a stage
    rows: Int32  # of all the parts
    sharers: Int32
    mask: Int32
    policy: Int64


def inputs(block: Block, tensor_map: Int64) -> Operand:
    job, tile, first = block.job, block.tile, block.right * block.job.fetched_rows
    return Operand(
        tensor_map,
        lambda corner, k: (k, corner[0] + first),
        row=first,
        rows=job.fetched_rows * tile.wide,
        sharers=tile.wide,
        mask=job.side_by_side << (block.ring.first_sharer + block.lower),
        policy=Int64(boxes.KEEP),
    )


def weights(block: Block, tensor_map: Int64, gated: bool) -> Operand:
    job, tile, first = block.job, block.tile, block.lower * block.job.fetched_columns

    def locate(corner: Corner, k: Int32) -> tuple[Any, ...]:
        return (k, 0, 0, (corner[1] + first) >> 4) if gated else (k, corner[1] + first)

    return Operand(
        tensor_map,
        locate,
        row=tile.rows + first,
        rows=tile.columns,
        sharers=tile.high,
        mask=((1 << tile.high) - 1) << (block.ring.first_sharer + block.right * tile.high),
        policy=Int64(cutlass.select_(job.down == 1, Int64(boxes.READ_ONCE), Int64(boxes.KEEP))),
    )


def prefetch(block: Block, operand: Operand, corner: Corner) -> None:
    """Asks for the first steps while the barriers are made, and the last kernel ends."""

    def ask(step: Int32) -> None:
        k = block.first_k + step * block.k_stride
        boxes.prefetch(operand.tensor_map, operand.locate(corner, k))

    topmost = corner[0] < block.tile.rows * block.tile.high
    with cute.arch.elect_one():
        repeat(0, choose(topmost, least(block.steps, PREFETCHED_STEPS), 0), ask)


def load(block: Block, operand: Operand, first_corner: Corner) -> None:
    ring, start = block.ring, block.ring.start + operand.row * ROW_BYTES

    def fill_tile(turn: Int32, carried: tuple[Place, Corner]) -> tuple[Place, Corner]:
        place, corner = carried

        def fill_stages(mask: Int16 | None) -> Place:
            def fill(_: Int32, carried: tuple[Place, Int32]) -> tuple[Place, Int32]:
                place, k = carried
                ring.await_empty(place)
                ring.expect(place, operand.rows * ROW_BYTES)
                source, target = operand.locate(corner, k), start + OFFSET_BYTES * place.offset
                boxes.load(operand.tensor_map, source, target, place.full, operand.policy, mask)
                return ring.after(place), k + block.k_stride

            ended: Place = fold(0, block.steps, fill, (place, block.first_k))[0]
            return ended

        ways = (lambda: fill_stages(None)), (lambda: fill_stages(Int16(operand.mask)))
        return either(operand.sharers == 1, *ways, place), block.corner(turn + 1)

    def await_release(_: Int32, place: Place) -> Place:
        ring.await_empty(place)
        return ring.after(place)

    with cute.arch.elect_one():
        place, _ = fold(0, block.turns, fill_tile, (ring.first, first_corner))
        # The other blocks release stages here until then.
        fold(0, choose(block.tile.sharers > 1, ring.stages, 0), await_release, place)
