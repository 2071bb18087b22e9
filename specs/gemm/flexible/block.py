"""One block's view of a call of the flexible GEMM: which tiles it has, and which steps of K.

The grid's axes are a block's place among those that share operands, its part of K, and its cluster.
"""

from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, cute

from builder.device.flow import choose, either, greatest, least, when
from products import TILE_K, WARP, WARPGROUP
from schedules import BAND_ROWS

from .exchange import Exchange
from .geometry import Memory, Tile, ceil_divide, divide
from .placement import Deal, deal_out, rank_of
from .ring import Ring, held


class Job(NamedTuple):
    """The host's divisions, which would delay each block's first load."""

    last_row: Int32  # at which a tile starts
    last_column: Int32
    down: Int32  # clusters' tiles
    across: Int32
    band: Int32  # Tiles are numbered down each band of this many.
    turns: Int32  # tiles for each cluster
    longer_clusters: Int32  # that have one more
    steps: Int32  # of K, for each part
    longer_parts: Int32
    fetched_rows: Int32  # of `a`, by one block in each step
    fetched_columns: Int32
    side_by_side: Int32  # the mask of the first blocks that share their rows
    deal: Deal


def share_out(tile: Tile, m: Int32, n: Int32, k: Int32, resident: Int32) -> tuple[Job, Int32]:
    """The job, and the clusters that it needs of the `resident` ones."""
    down, across = tile.cover(m, n)
    tiles, all_steps, rows = down * across, ceil_divide(k, TILE_K), least(tile.rows, m)
    clusters = least(tiles, greatest(resident, 1))  # With none resident, the runtime refuses it.
    turns, steps = divide(tiles, clusters), divide(all_steps, tile.parts)
    # In one wave, a GPC's clusters share the operand that is not multicast, or else the larger.
    row_by_row = (tiles == clusters) & (tile.wide == 1) & ((tile.high > 1) | (m > n))
    job = Job(
        last_row=m - rows,
        last_column=greatest(n - tile.columns, 0),
        down=down,
        across=across,
        band=choose(row_by_row, 1, divide(BAND_ROWS, tile.rows * tile.high)),
        turns=turns,
        longer_clusters=tiles - turns * clusters,
        steps=steps,
        longer_parts=all_steps - steps * tile.parts,
        # The swizzle follows the address, so a block's part of a stage may start at any row.
        fetched_rows=ceil_divide(rows, tile.wide),
        fetched_columns=divide(tile.columns, tile.high),
        side_by_side=divide((1 << tile.sharers) - 1, (1 << tile.high) - 1),
        deal=deal_out(clusters, tile.sharers * tile.parts),
    )
    return job, clusters


@cute.jit
def _prepare_stages(prepare: Any, first: Int32, stages: Int32, warps: Int32) -> None:
    for stage in cutlass.range(first, stages, warps, unroll=1):
        prepare(stage)


class Block:
    def __init__(self, job: Job, tile: Tile, memory: Memory) -> None:
        self.job, self.tile, self.memory = job, tile, memory
        self.ring = Ring(tile, memory)
        self.exchange = Exchange(self.ring, tile, memory)
        place, part, cluster = cute.arch.block_idx()
        self._cluster = held(rank_of(cluster, job.deal))
        self.lower, self.right = place & (tile.high - 1), place >> (tile.high >> 1)
        # The parts take the steps in turn, so that they read neighbouring memory.
        self.first_k, self.k_stride = part * TILE_K, tile.parts * TILE_K
        self.steps = held(job.steps + Int32(part < job.longer_parts))
        self.turns = job.turns + Int32(self._cluster < job.longer_clusters)

    def corner(self, turn: Any) -> tuple[Int32, Int32]:
        """TMA makes up zeros slowly, so a tile at the edge is moved back inside. Where it then
        overlaps another, both store the same bits."""
        job, tile, number = self.job, self.tile, self._cluster + turn * cute.arch.grid_dim()[2]
        top = either(
            job.band < job.down,
            lambda: divide(number, job.band * job.across) * job.band,
            lambda: Int32(0),
            number,
        )
        within, height = number - top * job.across, greatest(least(job.down - top, job.band), 1)
        across = divide(within, height)
        down = top + within - across * height
        return (
            least((down * tile.high + self.lower) * tile.rows, job.last_row),
            least((across * tile.wide + self.right) * tile.columns, job.last_column),
        )

    def prepare_barriers(self, warp: Int32) -> None:
        """The warps that multiply call it."""
        warps = self.tile.groups * (WARPGROUP // WARP)
        with cute.arch.elect_one():
            _prepare_stages(self.ring.prepare, warp, self.ring.stages, warps)
            when((warp == warps - 1) & (self.tile.parts > 1), self.exchange.prepare)
        cute.arch.mbarrier_init_fence()

    def meet(self) -> None:
        """A block's warps arrive at the cluster's barrier together, or else once the loaders need
        nothing more. It can hang if one arrives and then has work that the others wait for."""
        shares = self.tile.sharers > 1
        cute.arch.barrier()
        when(shares | self.exchange.waits_late, cute.arch.cluster_arrive_relaxed)
        when(shares, cute.arch.cluster_wait)
