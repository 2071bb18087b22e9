"""What each warp of the flexible GEMM does: two load, and one or two warpgroups multiply."""

from collections.abc import Callable, Mapping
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
from .geometry import FOLD, MOST_GROUPS, ROW_BYTES
from .ring import Place, held


def compute(
    block: Block,
    dtype: Any,
    result: results.Rounded,
    outs: tuple[Int64, Int64],
    bias: cute.Tensor | None,
    possible_slabs: Mapping[int, range],  # for each number of folds
    warp: Int32,
) -> None:
    ring, tile, exchange = block.ring, block.tile, block.exchange
    chosen_swapped = result.always_swapped or tile.swapped != 0
    rigid = (warp >> 2) * MMA_ROWS + choose(chosen_swapped, tile.rows, 0)
    flexible = choose(chosen_swapped, 0, tile.rows)
    sides = held(ring.start + rigid * ROW_BYTES), held(ring.start + flexible * ROW_BYTES)
    threads = tile.groups * WARPGROUP
    meet = partial(cute.arch.barrier, barrier_id=1 + MOST_GROUPS, number_of_threads=threads)

    def all_tiles(folds: int) -> None:
        """Each number of folds has code of its own: ptxas overlaps no products whose registers
        are grouped in two ways."""
        totals, swapped = slabs.make_totals(folds), folds > 1 or chosen_swapped

        def one_tile(turn: Int32, place: Place) -> Place:
            corner = block.corner(turn)
            columns = [] if bias is None else [corner[1] + at * FOLD for at in range(folds)]
            addends = [Bias(bias, column, swapped) for column in columns]
            place = slabs.multiply(
                ring, place, dtype, sides, totals, tile.slabs, possible_slabs[folds], block.steps
            )
            when(folds == 1 and tile.parts > 1, partial(exchange.add_up, totals[0]))
            for addend, total in zip(addends, totals, strict=False):
                addend.add_to(total, exchange.start, exchange.stop)
            when(~block.memory.has_several_tiles, meet)  # The result is to replace the stages.
            results.store(result, totals, block, outs, corner, warp, swapped)
            return place

        fold(0, block.turns, one_tile, ring.first)

    when(warp == 0, partial(boxes.prefetch_maps, *outs))
    pdl.wait()
    when(tile.holds == 0, pdl.release)
    folded = 2 in possible_slabs and tile.folds == 2
    either(folded, partial(all_tiles, 2), partial(all_tiles, 1), None)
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
        when(block.exchange.waits_late, cute.arch.cluster_wait)

    when(loader < 0, partial(block.prepare_barriers, warp))
    when(loader == 0, partial(boxes.prefetch_maps, *maps))
    when(loader == 1, partial(loaders.prefetch, block, weights, corner))
    block.meet()
    loads = partial(load, inputs, False), partial(load, weights, early_weight)
    either(loader < 0, partial(consume, warp), partial(either, loader == 0, *loads, None), None)
