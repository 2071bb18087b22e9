"""The cost model, which picks the flexible GEMM's tile on the host, for each new size of call.

Each shape of cluster gets the narrowest tile that needs no more waves than the widest one does.
The shape whose time is estimated to be the least wins.

Times are in picoseconds. They were fitted on an H100 to what benchmarks/gemm_tiles.py measures.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, Uint64

from builder.device.flow import choose, either
from products import MMA_ROWS, TILE_K

from .geometry import MOST_GROUPS, MOST_SLABS, SLAB, Tile

# A step of K takes the longest of these, and a little of the last two besides.
LEAST_STEP = 91_000
PRODUCT = {1: 15_600, 2: 29_200}  # of a slab, by the number of warpgroups
ROW_INTO_SM = 780
ROW_INTO_TPC = (470, 640)  # of `a` and of the weights. Two SMs share this path.
ROW_INTO_GPC = (117, 92)  # The same, but one fetch serves all its SMs that ask at the same time.
BLOCKS_THAT_MERGE = 24
# The steps overlap with reading the weights, which is between an H100's speed and an H200's.
WEIGHT = (11, 20)  # as a fraction
# What comes before and after the steps.
STORE = 112_000  # for each slab of each warpgroup
MULTICAST = 275_000
SPLIT, EACH_PART = 264_000, 21_000
RECEIVE, SEND = 142_000, 59_000  # a slab. Sending is slower when more SMs do.

FULL = 256  # how busy the GPU is with one block on each SM
_NEVER = 1 << 62
CLUSTER_SIZES = (1, 2, 3, 4, 8, 16)
FEW_ROWS = 2 * SLAB  # Up to here, a block takes half an SM.


class Shape(NamedTuple):
    """A `Tile` but for its slabs."""

    groups: int
    swapped: bool
    high: int = 1
    wide: int = 1
    parts: int = 1

    @property
    def blocks(self) -> int:
        return self.high * self.wide * self.parts


def _shapes(groups: int, swapped: bool, *clusters: tuple[int, int, int]) -> list[Shape]:
    return [Shape(groups, swapped, *cluster) for cluster in clusters]


# Only shapes that are the best for some calls, since each one costs the host time.
FOR_FEW_ROWS = [Shape(1, True, parts=parts) for parts in (1, 2, 3, 4, 8)]
SWAPPED = [
    *FOR_FEW_ROWS,
    *_shapes(1, True, (1, 4, 1), (2, 1, 1), (2, 1, 4)),
    *_shapes(2, True, (1, 1, 1), (2, 1, 1), (4, 1, 1), (1, 2, 2), (2, 2, 2), (2, 2, 4)),
]
UNSWAPPED = [
    *_shapes(1, False, (1, 1, 1), (1, 4, 1), (1, 1, 2), (2, 2, 2), (4, 1, 2), (1, 1, 4)),
    *_shapes(2, False, (1, 1, 1), (2, 1, 1), (1, 4, 1), (2, 1, 2), (1, 4, 2), (1, 4, 4)),
]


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


Choice = tuple[Tile, Int32]  # and how many of its clusters are resident


def pose(m: Int32, n: Int32, k: Int32, resident: Sequence[Int32], slabs: int | None) -> Problem:
    """The limits here and below change no choice. They let the builder see that nothing overflows,
    where it would add ten times as many instructions to check it."""
    m, n, k = (Uint64(cutlass.min(size, 1 << 18)) for size in (m, n, k))
    counts = (Uint64(cutlass.min(cutlass.max(count, 0), 1024)) for count in resident)
    return Problem(m, n, k, dict(zip(CLUSTER_SIZES, counts, strict=True)), slabs=slabs)


def _cover(value: Any, unit: Any) -> Any:
    return (value + (unit - 1)) // unit


def _distinct(tiles: Uint64, rows: Any, draws: int) -> Uint64:
    """About how many rows those clusters want, if each draws one of the tiles at random."""
    return rows * draws * tiles // (tiles + (draws - 1))


def _estimate(problem: Problem, shape: Shape) -> tuple[Uint64, Uint64]:
    (m, n, k, *_), (groups, swapped, high, wide, parts) = problem, shape
    size = shape.blocks
    rigid, flexible, along_rigid, along_flexible = (
        (n, m, wide, high) if swapped else (m, n, high, wide)
    )
    resident = cutlass.max(problem.resident[size], 1) * problem.blocks_per_sm
    lines = _cover(rigid, groups * MMA_ROWS * along_rigid)
    all_slabs = _cover(flexible, SLAB * along_flexible)
    waves = _cover(lines * _cover(all_slabs, problem.slabs or MOST_SLABS), resident)
    slabs = problem.slabs or _cover(all_slabs, cutlass.max(waves * resident // lines, 1))
    slabs = problem.slabs or cutlass.min(cutlass.max(slabs, 1), MOST_SLABS)
    if along_rigid == 4:  # Each of those blocks fetches whole swizzles, of 8 rows.
        slabs += slabs & 1
    strips = _cover(all_slabs, slabs)
    down, across = (strips, lines) if swapped else (lines, strips)
    rows, columns = (slabs * SLAB, groups * MMA_ROWS)[:: 1 if swapped else -1]
    rows = cutlass.min(m, rows)

    busy = (
        cutlass.min(lines * strips, resident) * (size * FULL) // cutlass.max(problem.resident[1], 1)
    )
    busy = cutlass.min(busy, 2 * FULL)
    fetched = rows * (ROW_INTO_TPC[0] // wide) + columns * (ROW_INTO_TPC[1] // high)
    into_tpc = fetched * _cover(busy, FULL // 2)
    draws = max(BLOCKS_THAT_MERGE // size, 2)
    merged = _distinct(down, rows * (high * ROW_INTO_GPC[0]), draws)
    merged += _distinct(across, columns * (wide * ROW_INTO_GPC[1]), draws)
    into_gpc = merged * parts * busy // FULL
    limits = LEAST_STEP, slabs * PRODUCT[groups], (rows + columns) * ROW_INTO_SM, into_tpc, into_gpc
    step = cutlass.min(cutlass.max(*limits) + into_tpc // 13 + into_gpc // 4, 1 << 24)

    steps = _cover(k, TILE_K)
    waves = cutlass.min(waves, 1 << 18)
    own, reading = waves * _cover(steps, parts) * step, n * k * WEIGHT[0] // WEIGHT[1]
    share = _cover(slabs, parts)
    time = cutlass.max(own, reading) + cutlass.min(own, reading) * 2 // 7
    time += waves * share * (groups * STORE) + (MULTICAST if high * wide > 1 else 0)
    possible = problem.resident[size] > 0
    if parts > 1:
        time += SPLIT + parts * EACH_PART + share * ((parts - 1) * groups * RECEIVE)
        time += slabs * busy * (groups * SEND // FULL)
        possible &= (waves == 1) & (steps >= parts)  # Only a block with one tile can exchange.
    return Uint64(cutlass.select_(possible, time, Uint64(_NEVER))), Uint64(slabs)


def _where(condition: Any, first: Tile, second: Tile) -> Tile:
    return Tile(*(choose(condition, *both) for both in zip(first, second, strict=True)))


def best_of(problem: Problem, shapes: Sequence[Shape]) -> Choice:
    """A tie goes to the earlier shape."""
    least, (best, resident) = Uint64(_NEVER + 1), _no_choice()
    for shape in shapes:
        time, slabs = _estimate(problem, shape)
        tile = Tile(*map(Int32, (shape.groups, slabs, *shape[1:])))
        clusters = problem.resident[shape.blocks] * problem.blocks_per_sm
        best, resident = _where(time < least, tile, best), choose(time < least, clusters, resident)
        least = cutlass.min(time, least)
    return best, resident


def _no_choice() -> Choice:
    return Tile(*[Int32(1)] * len(Tile._fields)), Int32(0)


def choose_tile(problem: Problem, always_swapped: bool) -> Choice:
    m, n = problem.m, problem.n

    def for_many_rows() -> Choice:
        if always_swapped:
            return best_of(problem, SWAPPED)
        # What counts is which operand is the larger, so such a call is planned as its transpose.
        upright = problem._replace(m=cutlass.min(m, n), n=cutlass.max(m, n))
        tile, resident = best_of(upright, SWAPPED + UNSWAPPED)
        mirrored = tile._replace(swapped=1 - tile.swapped, high=tile.wide, wide=tile.high)
        return _where(m > n, mirrored, tile), resident

    for_few_rows = partial(best_of, problem._replace(blocks_per_sm=2), FOR_FEW_ROWS)
    return either(m <= FEW_ROWS, for_few_rows, for_many_rows, _no_choice())
