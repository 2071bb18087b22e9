"""A warpgroup's total, whose width is chosen at run time, and the products that make it.

Registers cannot be indexed at run time, so there is code for each width and for each slab, and
branches choose among it.

Of a slab, lane l of warp w holds eight values. On the rigid side they are at 16 * w + l // 4, and
the values 2, 3, 6 and 7 are eight further. On the flexible side they are at 2 * (l % 4), the odd
values are one further, and the last four are eight further.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import cutlass
from cutlass import Float32, Int32, cute
from cutlass.cute.nvgpu import warpgroup

from builder.device import swizzle
from builder.device.flow import either, fold, when
from products import MMA_ROWS, TILE_K, make_mma

from .geometry import FOLD, MOST_SLABS, ROW_BYTES, SLAB
from .ring import OFFSET_BYTES, Place, Ring, shared_pointer

HELD = 8  # values of a slab in one thread


def make_totals(folds: int) -> list[cute.Tensor]:
    totals = [cute.make_rmem_tensor((HELD, MOST_SLABS // folds), Float32) for _ in range(folds)]
    for total in totals:
        total.fill(0)  # If it had no value, ptxas would wait for each product before the next.
    return totals


def each_slab(
    total: cute.Tensor, start: Any, stop: Int32, action: Callable[[int], None], slab: int = 0
) -> None:
    """The branches are nested, so that one jump leaves all the slabs past `stop`."""

    def from_here() -> None:
        when(slab >= start, partial(action, slab))
        each_slab(total, start, stop, action, slab + 1)

    if slab < cute.size(total, [1]):
        when(slab < stop, from_here)


def _operand(dtype: Any, address: Int32, rows: int) -> cute.Tensor:
    layout = swizzle.tile_layout(dtype, (rows, TILE_K))
    pointer = cute.recast_ptr(shared_pointer(dtype, address, 1024), layout.inner, dtype)
    offsets = cute.make_layout(256, stride=OFFSET_BYTES * 8 // dtype.width)
    return cute.make_tensor(pointer, cute.append(layout.outer, offsets))


def multiply(
    ring: Ring,
    place: Place,
    dtype: Any,
    sides: tuple[Int32, Int32],
    totals: Sequence[cute.Tensor],
    slabs: Int32,
    possible_slabs: range,
    steps: Int32,
) -> Place:
    """Over the next `steps` stages. The first stage has the rigid and flexible `sides` there."""

    def at_width(width: int) -> tuple[Place, Int32]:
        mma = make_mma(dtype, width)
        shape, own = mma.partition_shape_C((MMA_ROWS, width)), mma.get_slice(0)
        sums = [cute.make_tensor(total.iterator, shape) for total in totals]
        rigid = (sides[0] + index * FOLD * ROW_BYTES for index in range(len(totals)))
        operands = (
            *(mma.make_fragment_A(own.partition_A(_operand(dtype, at, MMA_ROWS))) for at in rigid),
            mma.make_fragment_B(own.partition_B(_operand(dtype, sides[1], width))),
        )

        def take_stage(step: Int32, carried: tuple[Place, Int32]) -> tuple[Place, Int32]:
            (place, last), mma = carried, make_mma(dtype, width)
            *lefts, right = (operand[None, None, None, place.offset] for operand in operands)
            ring.await_full(place)
            warpgroup.fence()
            for part in range(cute.size(right, [2])):
                mma.set(warpgroup.Field.ACCUMULATE, part > 0 or step > 0)
                for left, into in zip(lefts, sums, strict=True):
                    cute.gemm(mma, into, left[None, None, part], right[None, None, part], into)
            warpgroup.commit_group()
            following = ring.after(place)
            warpgroup.wait_group(1)  # One stage's products stay in flight.
            ring.release(last, step > 0)
            return following, place.full

        # If the loop could be skipped, ptxas would wait for each product before the next.
        ended: tuple[Place, Int32] = fold(0, cutlass.max(steps, 1), take_stage, (place, place.full))
        warpgroup.wait_group(0)
        return ended

    def among(first: int, last: int) -> tuple[Place, Int32]:
        if first == last:
            return at_width(first * SLAB)
        middle = (first + last) // 2
        halves = partial(among, first, middle), partial(among, middle + 1, last)
        return either(slabs <= middle, *halves, (place, place.full))

    following, stage = among(possible_slabs[0], possible_slabs[-1])
    ring.release(stage)
    return following
