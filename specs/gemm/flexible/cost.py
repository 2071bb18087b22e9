"""The cost model, which picks the flexible GEMM's tile on the host, for each new size of call.

Each shape of cluster gets the narrowest tile that needs no more waves than the widest one does.
The shape whose time is estimated to be the least wins.

Times are in picoseconds. They were fitted to an H100's and an H200's times for many tiles, which
benchmarks/gemm_tiles.py measures.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Int32, Uint64

from builder.device.flow import ceil_div, choose, either, pick
from products import MMA_ROWS, TILE_K

from .geometry import FOLDED_SLABS, MOST_GROUPS, MOST_SLABS, SLAB, Tile

# A step of K takes the longest of these, and a little of each besides.
LEAST_STEP = 79_500
PRODUCT = {1: 17_300, 2: 30_800}  # of a slab, by the number of warpgroups
ROW_INTO_SM = 627
ROW_INTO_TPC = (342, 742)  # of `a` and of the weights. Two SMs share this path.
ROW_INTO_GPC = (99, 51)  # The same, but one fetch serves all of its SMs that ask at once.
BLOCKS_THAT_MERGE = 24
UNMERGED_ROW = (174, 106)  # Blocks drift apart, so some of those fetches are made again.
# It also waits for each warpgroup and for the blocks that share, and the clock falls with the load.
GROUP_WAIT, SHARERS_WAIT = 5_320, {1: 0, 2: 2_300, 4: 3_810}
POWER = 878  # for each slab of each warpgroup, on a full GPU
# The steps overlap with reading the weights.
HUNDRED_WEIGHTS = 38
# What comes before and after the steps.
STORE = 97_000  # for each slab of each warpgroup
MULTICAST = 720_000
SPLIT, EACH_PART = 314_000, 21_200
RECEIVE, SEND = 248_000, 116_000  # a slab. Sending is slower when more SMs do.

FULL = 256  # how busy the GPU is with one block on each SM
NEVER = 1 << 62


class Shape(NamedTuple):
    """A `Tile` but for its slabs."""

    groups: int
    swapped: bool
    high: int = 1
    wide: int = 1
    parts: int = 1
    folds: int = 1

    @property
    def blocks(self) -> int:
        return self.high * self.wide * self.parts

    @property
    def totals(self) -> int:
        """That a block's warpgroups hold, each for 64 rows of the rigid side."""
        return self.groups * self.folds


def _shapes(
    groups: int, swapped: bool, *clusters: tuple[int, int, int], folds: int = 1
) -> list[Shape]:
    return [Shape(groups, swapped, *cluster, folds) for cluster in clusters]


# Only shapes that are the best for some calls, since each one costs the host time.
# Shape(1, True, high=2) is left out: on an H100 it can take half as long again as estimated.
FEW_ROWS = 2 * SLAB  # Their tiles take half an SM, so two blocks fit on one.
FOR_FEW_ROWS = [Shape(1, True, parts=parts) for parts in (1, 2, 3, 4, 8)]
SWAPPED = [
    *FOR_FEW_ROWS,
    *_shapes(1, True, (4, 1, 1), (1, 4, 1)),
    *_shapes(1, True, (4, 1, 2), (2, 2, 4)),
    *_shapes(2, True, (1, 1, 1), (2, 1, 1), (4, 1, 1), (1, 4, 1)),
    *_shapes(2, True, (1, 1, 2), (4, 1, 2), (2, 2, 2), (2, 1, 3), (2, 2, 4)),
    *_shapes(2, True, (1, 2, 1), folds=2),
]
UNSWAPPED = [
    *_shapes(1, False, (1, 1, 1), (4, 1, 1)),
    *_shapes(1, False, (1, 1, 2), (4, 1, 2), (1, 1, 4), (2, 2, 4), (1, 1, 8)),
    *_shapes(2, False, (1, 1, 1), (2, 1, 1), (1, 4, 1)),
    *_shapes(2, False, (1, 1, 2), (2, 2, 2), (1, 4, 2)),
]
CLUSTER_SIZES = sorted({shape.blocks for shape in SWAPPED + UNSWAPPED})  # as the specs list them


def shapes_of(tile: tuple[int, int], cluster: tuple[int, int]) -> tuple[int, list[Shape]]:
    """The slabs and the shapes that make a tile of these rows and columns."""
    rows, columns = tile
    swapped = columns <= MOST_GROUPS * MMA_ROWS
    rigid, flexible = (columns, rows) if swapped else (rows, columns)
    splits = (1, 2, 4, 8) if rigid == MMA_ROWS else (1,)
    return flexible // SLAB, _shapes(rigid // MMA_ROWS, swapped, *((*cluster, n) for n in splits))


class Problem(NamedTuple):
    m: Uint64
    n: Uint64
    k: Uint64
    resident: Mapping[int, Uint64]  # clusters of each size, at one block to an SM
    blocks_per_sm: int = 1
    slabs: int | None = None  # if they are not to be chosen
    transposed: Boolean | None = None  # whether `m` and `n` have changed places


Choice = tuple[Tile, Int32]  # and how many of its clusters are resident


def pose(m: Int32, n: Int32, k: Int32, resident: Sequence[Int32], slabs: int | None) -> Problem:
    """The limits here and below change no choice that matters. They show the builder that nothing
    overflows, where it would add ten times as many instructions to check it."""
    m, n, k = (Uint64(cutlass.min(size, 1 << 18)) for size in (m, n, k))
    counts = (Uint64(cutlass.min(cutlass.max(count, 0), 1024)) for count in resident)
    return Problem(m, n, k, dict(zip(CLUSTER_SIZES, counts, strict=True)), slabs=slabs)


def _distinct(tiles: Uint64, rows: Any, draws: int) -> Uint64:
    """About how many rows those clusters want, if each draws one of the tiles at random."""
    return rows * draws * tiles // (tiles + (draws - 1))


class Cover(NamedTuple):
    """How the clusters of one shape cover the result."""

    slabs: Uint64
    down: Uint64
    across: Uint64
    waves: Uint64
    busy: Uint64  # in the first wave


def _cover_with(problem: Problem, shape: Shape) -> Cover:
    sides = (problem.n, shape.wide), (problem.m, shape.high)
    (rigid, rigid_blocks), (flexible, flexible_blocks) = sides if shape.swapped else sides[::-1]
    resident = cutlass.max(problem.resident[shape.blocks], 1) * problem.blocks_per_sm
    fewest, most = (FOLDED_SLABS[0], FOLDED_SLABS[-1]) if shape.folds > 1 else (1, MOST_SLABS)
    lines = ceil_div(rigid, shape.totals * MMA_ROWS * rigid_blocks)
    all_slabs = ceil_div(flexible, SLAB * flexible_blocks)
    waves = ceil_div(lines * ceil_div(all_slabs, problem.slabs or most), resident)
    slabs = problem.slabs or ceil_div(all_slabs, cutlass.max(waves * resident // lines, 1))
    slabs = cutlass.min(cutlass.max(slabs, fewest), most)
    if rigid_blocks == 4:  # Each of those fetches a part of the slabs, in whole swizzles of 8 rows.
        slabs += slabs & 1
    strips = ceil_div(all_slabs, slabs)
    blocks = cutlass.min(lines * strips, resident) * shape.blocks
    busy = cutlass.min(blocks * FULL // cutlass.max(problem.resident[1], 1), 2 * FULL)
    down, across = (strips, lines) if shape.swapped else (lines, strips)
    return Cover(Uint64(slabs), down, across, cutlass.min(waves, 1 << 18), busy)


def _step_time(m: Uint64, shape: Shape, cover: Cover) -> Uint64:
    groups, swapped, high, wide, parts, folds = shape
    rows, columns = (cover.slabs * SLAB, shape.totals * MMA_ROWS)[:: 1 if swapped else -1]
    rows, draws = cutlass.min(m, rows), max(BLOCKS_THAT_MERGE // shape.blocks, 2)
    products, into_sm = cover.slabs * (folds * PRODUCT[groups]), (rows + columns) * ROW_INTO_SM
    fetches = rows * (ROW_INTO_TPC[0] // wide) + columns * (ROW_INTO_TPC[1] // high)
    into_tpc = fetches * ceil_div(cover.busy, FULL // 2)
    merged = _distinct(cover.down, rows * (high * ROW_INTO_GPC[0]), draws)
    merged += _distinct(cover.across, columns * (wide * ROW_INTO_GPC[1]), draws)
    unmerged = rows * (UNMERGED_ROW[0] // wide) + columns * (UNMERGED_ROW[1] // high)
    into_gpc = (merged * parts + unmerged) * cover.busy // FULL
    time = cutlass.max(LEAST_STEP, products, into_sm, into_tpc, into_gpc)
    time += (products + into_sm + into_tpc + 5 * into_gpc) // 18
    time += cover.slabs * cover.busy * (shape.totals * POWER) // FULL
    return cutlass.min(time + (groups * GROUP_WAIT + SHARERS_WAIT[high * wide]), 1 << 24)


def _call_time(problem: Problem, shape: Shape, cover: Cover) -> Uint64:
    groups, _, high, wide, parts, _ = shape
    steps, share = ceil_div(problem.k, TILE_K), ceil_div(cover.slabs, parts)
    stepping = cover.waves * ceil_div(steps, parts) * _step_time(problem.m, shape, cover)
    reading = problem.n * problem.k * HUNDRED_WEIGHTS // 100
    time = cutlass.max(stepping, reading) + cutlass.min(stepping, reading) // 6
    time += cover.waves * share * (shape.totals * STORE) + (MULTICAST if high * wide > 1 else 0)
    possible = problem.resident[shape.blocks] > 0
    if shape.folds > 1 and problem.transposed is not None:
        possible &= ~problem.transposed  # Its mirror image would be folded but not swapped.
    if parts > 1:
        time += SPLIT + parts * EACH_PART + share * ((parts - 1) * groups * RECEIVE)
        time += cover.slabs * cover.busy * (groups * SEND // FULL)
        possible &= (cover.waves == 1) & (steps >= parts)  # A block that splits K has one tile.
        if problem.blocks_per_sm > 1:  # If only some SMs got two blocks, those would end late.
            possible &= cover.busy <= FULL
    return pick(possible, Uint64(time), NEVER)


def _where(condition: Any, first: Tile, second: Tile) -> Tile:
    return Tile(*(choose(condition, *both) for both in zip(first, second, strict=True)))


def best_of(problem: Problem, shapes: Sequence[Shape]) -> Choice:
    """A tie goes to the earlier shape."""
    shortest, (best, resident) = Uint64(NEVER + 1), no_choice()
    for shape in shapes:
        cover = _cover_with(problem, shape)
        time = _call_time(problem, shape, cover)
        tile = Tile(*map(Int32, (shape.groups, cover.slabs, *shape[1:])))
        clusters = problem.resident[shape.blocks] * problem.blocks_per_sm
        best, resident = (
            _where(time < shortest, tile, best),
            choose(time < shortest, clusters, resident),
        )
        shortest = cutlass.min(time, shortest)
    return best, resident


def no_choice() -> Choice:
    return Tile(*[Int32(1)] * len(Tile._fields)), Int32(0)


def choose_tile(problem: Problem, always_swapped: bool) -> Choice:
    m, n = problem.m, problem.n

    def for_many_rows() -> Choice:
        if always_swapped:
            return best_of(problem, SWAPPED)
        # What counts is which operand is the larger, so such a call is planned as its transpose.
        upright = problem._replace(m=cutlass.min(m, n), n=cutlass.max(m, n), transposed=m > n)
        tile, resident = best_of(upright, SWAPPED + UNSWAPPED)
        mirrored = tile._replace(swapped=1 - tile.swapped, high=tile.wide, wide=tile.high)
        return _where(m > n, mirrored, tile), resident

    for_few_rows = partial(best_of, problem._replace(blocks_per_sm=2), FOR_FEW_ROWS)
    return either(m <= FEW_ROWS, for_few_rows, for_many_rows, no_choice())
