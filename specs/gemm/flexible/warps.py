"""What each warp of the flexible GEMM does: two load, and one or two warpgroups multiply."""

from collections.abc import Callable
from functools import partial
from typing import Any

from cutlass import Int32, Int64, cute

import boxes
from builder.device import pdl
from builder.device.flow import choose, either, fold, when
from products import MMA_ROWS, WARP, WARPGROUP

from . import loaders, results, slabs
from .bias import Bias
from .block import Block
from .geometry import MOST_GROUPS, ROW_BYTES
from .ring import Place, held


def compute(
    block: Block,
    dtype: Any,
    result: results.Rounded,
    outs: tuple[Int64, Int64],
    bias: cute.Tensor | None,
    possible_slabs: range,
    warp: Int32,
) -> None:
    ring, tile, exchange, total = block.ring, block.tile, block.exchange, slabs.make_total()
    swapped = result.always_swapped or tile.swapped != 0
    rigid = (warp >> 2) * MMA_ROWS + choose(swapped, tile.rows, 0)
    flexible = choose(swapped, 0, tile.rows)
    sides = held(ring.start + rigid * ROW_BYTES), held(ring.start + flexible * ROW_BYTES)
    threads = tile.groups * WARPGROUP
    meet = partial(cute.arch.barrier, barrier_id=1 + MOST_GROUPS, number_of_threads=threads)

    def one_tile(turn: Int32, place: Place) -> Place:
        corner = block.corner(turn)
        addends = None if bias is None else Bias(bias, corner[1], swapped)
        place = slabs.multiply(
            ring, place, dtype, sides, total, tile.slabs, possible_slabs, block.steps
        )
        when(tile.parts > 1, partial(exchange.add_up, total))
        if addends:
            addends.add_to(total, exchange.start, exchange.stop)
        when(~block.memory.has_several_tiles, meet)  # The result is about to replace the stages.
        results.store(result, total, block, outs, corner, warp)
        return place

    when(tile.parts > 1, exchange.begin)
    when(warp == 0, partial(boxes.prefetch_maps, *outs))
    pdl.wait()
    pdl.release()
    fold(0, block.turns, one_tile, ring.first)
    cute.arch.cp_async_bulk_wait_group(0, read=True)


def run_block(
    block: Block,
    maps: tuple[Int64, Int64],
    early_weight: bool,
    gated: bool,
    consume: Callable[[Int32], None],
) -> None:
    warp = held(cute.arch.thread_idx()[0] >> 5)
    loader, corner = warp - block.tile.groups * (WARPGROUP // WARP), block.corner(0)
    inputs, weights = loaders.inputs(block, maps[0]), loaders.weights(block, maps[1], gated)

    def load(operand: loaders.Operand, early: bool) -> None:
        if not early:
            pdl.wait()
        loaders.load(block, operand, corner)

    when(loader < 0, partial(block.prepare_barriers, warp))
    when(loader == 0, partial(boxes.prefetch_maps, *maps))
    when(loader == 1, partial(loaders.prefetch, block, weights, corner))
    block.meet()
    loads = partial(load, inputs, False), partial(load, weights, early_weight)
    either(loader < 0, partial(consume, warp), partial(either, loader == 0, *loads, None), None)
