"""The cost model, which picks the flexible GEMM's tile on the host, for each new size of call.

Each shape of cluster gets the narrowest tile that needs no more waves than the widest one does.
The shape whose time is estimated to be the least wins. The estimate is for a call among others like
it, so one that holds the GPU is taken to follow one that did.

Times are in picoseconds. They were fitted to an H100's and an H200's times for many tiles, which
benchmarks/gemm_tiles.py measures.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Int32, Uint64

from builder.device.flow import ceil_div, choose, pick
from products import MMA_ROWS, TILE_K

from .geometry import FOLDED_SLABS, MOST_SLABS, SLAB, Tile
from .placement import HALF_GPC
from .shapes import CLUSTER_SIZES, SWAPPED, UNSWAPPED, Shape


class Fetching(NamedTuple):
    """The times for a row of `a`, and for one of the weights."""

    into_tpc: tuple[int, int]  # Two SMs share this path.
    into_gpc: tuple[int, int]  # One fetch serves all of its SMs that ask at once.
    unmerged: tuple[int, int]  # Blocks drift apart, so some of those fetches are made again.


# A step of K takes the longest of these, and a little of each besides.
LEAST_STEP = 81_900
PRODUCT = {1: 15_100, 2: 26_100}  # of a slab, by the number of warpgroups
ROW_INTO_SM = 521
SCATTERED = Fetching((286, 766), (122, 27), (203, 132))  # Blocks start wherever earlier ones end.
PLACED = Fetching((246, 447), (92, 126), (254, 117))  # The earlier grid held the GPU.
BLOCKS_THAT_MERGE = 24  # if they are scattered
# It also waits for each warpgroup and for the blocks that share, and the clock falls with the load.
GROUP_WAIT, SHARERS_WAIT = 7_780, 1_760
POWER = 685  # for each slab of each warpgroup, on a full GPU
# Merging fails at times, where multicast never does. So a step pays for the risk, by the row.
OUT_OF_STEP = 20, 20  # that a GPC fetches, if its blocks are scattered and have one tile each
DRIFT = 152, 152  # that a placed block fetches, in 1,024ths for each step of its tile
MOST_DRIFT = 256  # steps that count
# The steps overlap with reading the weights.
HUNDRED_WEIGHTS = 39
# What comes before and after the steps.
WAVE, STORE = 223_000, 119_000  # The second is for each slab of each warpgroup.
MULTICAST, HOLD = 488_000, 736_000
SPLIT, EACH_PART = 241_000, 18_800
RECEIVE, SEND = 168_000, 174_000  # a slab. Sending is slower when more SMs do.

FULL = 256  # how busy the GPU is with one block on each SM
NEVER = 1 << 62


class Problem(NamedTuple):
    m: Uint64
    n: Uint64
    k: Uint64
    resident: Mapping[int, Uint64]  # clusters of each size, at one block to an SM
    slabs: int | None = None  # if they are not to be chosen
    transposed: Boolean | None = None  # whether `m` and `n` have changed places


Choice = tuple[Tile, Int32]  # and how many of its clusters are resident


def pose(m: Int32, n: Int32, k: Int32, resident: Sequence[Int32], slabs: int | None) -> Problem:
    """The limits here and below change no choice that matters. They show the builder that nothing
    overflows, where it would add ten times as many instructions to check it."""
    m, n, k = (Uint64(cutlass.min(size, 1 << 18)) for size in (m, n, k))
    counts = (Uint64(cutlass.min(cutlass.max(count, 0), 1024)) for count in resident)
    return Problem(m, n, k, dict(zip(CLUSTER_SIZES, counts, strict=True)), slabs=slabs)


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
    resident = cutlass.max(problem.resident[shape.blocks], 1)
    fewest, most = (FOLDED_SLABS[0], FOLDED_SLABS[-1]) if shape.folds > 1 else (1, MOST_SLABS)
    lines = ceil_div(rigid, shape.totals * MMA_ROWS * rigid_blocks)
    all_slabs = ceil_div(flexible, SLAB * flexible_blocks)
    waves = ceil_div(lines * ceil_div(all_slabs, problem.slabs or most), resident)
    slabs = problem.slabs or ceil_div(all_slabs, cutlass.max(waves * resident // lines, 1))
    slabs = cutlass.min(cutlass.max(slabs, fewest), most)
    strips = ceil_div(all_slabs, slabs)
    blocks = cutlass.min(lines * strips, resident) * shape.blocks
    busy = cutlass.min(blocks * FULL // cutlass.max(problem.resident[1], 1), FULL)
    down, across = (strips, lines) if shape.swapped else (lines, strips)
    return Cover(Uint64(slabs), down, across, cutlass.min(waves, 1 << 18), busy)


def _in_a_gpc(shape: Shape, cover: Cover) -> tuple[Uint64, Uint64]:
    """About how many rows of tiles its clusters have, and how many columns, in parts of FULL."""
    down, across = cover.down, cover.across
    if not shape.holds:  # Each draws a tile at random.
        draws = max(BLOCKS_THAT_MERGE // shape.blocks, 2)
        return tuple(tiles * (draws * FULL) // (tiles + (draws - 1)) for tiles in (down, across))
    clusters = 2 * HALF_GPC // shape.blocks

    def along(line: Uint64, lines: Uint64) -> tuple[Uint64, Uint64]:
        touched = (line + (clusters - 1)) * FULL // cutlass.max(line, 1)
        return cutlass.min(line, clusters) * FULL, cutlass.min(touched, lines * FULL)

    if shape.wide > 1 or shape.high == 1:
        return along(down, across)
    both = zip(along(across, down)[::-1], along(down, across), strict=True)
    return tuple(pick(cover.waves == 1, *ways) for ways in both)


def _step_time(m: Uint64, steps: Uint64, shape: Shape, cover: Cover) -> Uint64:
    groups, swapped, high, wide, parts, folds, holds = shape
    rows, columns = (cover.slabs * SLAB, shape.totals * MMA_ROWS)[:: 1 if swapped else -1]
    rows, fetching = cutlass.min(m, rows), PLACED if holds else SCATTERED
    down, across = _in_a_gpc(shape, cover)

    def own_fetches(times: tuple[int, int]) -> Uint64:
        return rows * (times[0] // wide) + columns * (times[1] // high)

    def gpc_fetches(times: tuple[int, int]) -> Uint64:
        each_part = down * rows * (high * times[0]) + across * columns * (wide * times[1])
        return each_part * parts // FULL

    products, into_sm = cover.slabs * (folds * PRODUCT[groups]), (rows + columns) * ROW_INTO_SM
    into_tpc = own_fetches(fetching.into_tpc) * ceil_div(cover.busy, FULL // 2)
    into_gpc = gpc_fetches(fetching.into_gpc) + own_fetches(fetching.unmerged)
    into_gpc = into_gpc * cover.busy // FULL
    time = cutlass.max(LEAST_STEP, products, into_sm, into_tpc, into_gpc)
    time += (products + into_sm + into_tpc + 5 * into_gpc) // 15
    if holds:
        unsure = own_fetches(DRIFT) * cutlass.min(steps, MOST_DRIFT) // 1024
    else:
        unsure = pick(cover.waves == 1, gpc_fetches(OUT_OF_STEP), 0)
    time += (unsure + cover.slabs * (shape.totals * POWER)) * cover.busy // FULL
    return cutlass.min(time + (groups * GROUP_WAIT + (high * wide > 1) * SHARERS_WAIT), 1 << 24)


def _call_time(problem: Problem, shape: Shape, cover: Cover) -> Uint64:
    groups, _, high, wide, parts, _, holds = shape
    steps, share = ceil_div(problem.k, TILE_K), ceil_div(cover.slabs, parts)
    own_steps = ceil_div(steps, parts)
    stepping = cover.waves * own_steps * _step_time(problem.m, own_steps, shape, cover)
    reading = problem.n * problem.k * HUNDRED_WEIGHTS // 100
    time = cutlass.max(stepping, reading) + cutlass.min(stepping, reading) // 4
    time += cover.waves * (WAVE + share * (shape.totals * STORE))
    time += (high * wide > 1) * MULTICAST + holds * HOLD
    possible = problem.resident[shape.blocks] > 0
    if shape.folds > 1:
        # Over several waves, the narrowest folded tile takes longer than estimated.
        possible &= (cover.waves == 1) | (cover.slabs > FOLDED_SLABS[0])
        if problem.transposed is not None:
            possible &= ~problem.transposed  # Its mirror image would be folded but not swapped.
    if parts > 1:
        time += SPLIT + parts * EACH_PART + share * ((parts - 1) * groups * RECEIVE)
        time += cover.slabs * cover.busy * (groups * SEND // FULL)
        possible &= (cover.waves == 1) & (steps >= parts)  # A block that splits K has one tile.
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
        best = _where(time < shortest, tile, best)
        resident = choose(time < shortest, problem.resident[shape.blocks], resident)
        shortest = cutlass.min(time, shortest)
    return best, resident


def no_choice() -> Choice:
    return Tile(*[Int32(1)] * len(Tile._fields)), Int32(0)


def choose_tile(problem: Problem, always_swapped: bool) -> Choice:
    if always_swapped:
        return best_of(problem, SWAPPED)
    # What counts is which operand is the larger, so such a call is planned as its transpose.
    m, n = problem.m, problem.n
    upright = problem._replace(m=cutlass.min(m, n), n=cutlass.max(m, n), transposed=m > n)
    tile, resident = best_of(upright, SWAPPED + UNSWAPPED)
    mirrored = tile._replace(swapped=1 - tile.swapped, high=tile.wide, wide=tile.high)
    return _where(m > n, mirrored, tile), resident
