"""The tile for a few rows and large weights that are fetched early, as in a step of decoding.

The blocks then start while earlier kernels still run, on whichever SMs have room. Two of them on
one SM would read at half of the rate, so each may fill an SM unless they outnumber the SMs.
"""

from cutlass import Boolean, Int32

from builder.device.flow import ceil_div, choose
from products import MMA_ROWS, TILE_K

from .cost import Choice, Problem
from .geometry import HALF_SM, SLAB, WHOLE_SM, Tile

MOST_ROWS = 4 * SLAB
FEWEST_WEIGHTS = 5 << 20  # Fewer fit in the stages of half SMs, and so arrive before the wait.


def applies(problem: Problem) -> Boolean:
    return (problem.m <= MOST_ROWS) & (problem.n * problem.k >= FEWEST_WEIGHTS)


def _fits(problem: Problem, parts: int) -> Boolean:
    return ceil_div(problem.n, MMA_ROWS) <= problem.resident[parts]


def room(problem: Problem) -> Int32:
    return choose(_fits(problem, 1), WHOLE_SM, HALF_SM)


def choose_tile(problem: Problem) -> Choice:
    """It has as many parts of K as run at once."""
    parts, resident = Int32(1), choose(_fits(problem, 1), 1, 2) * Int32(problem.resident[1])
    for more in (2, 3, 4, 8):
        possible = _fits(problem, more) & (problem.k >= more * TILE_K)
        parts = choose(possible, more, parts)
        resident = choose(possible, problem.resident[more], resident)
    one, slabs = Int32(1), Int32(ceil_div(problem.m, SLAB))
    return Tile(one, slabs, one, one, one, parts, one, holds=Int32(0)), resident
