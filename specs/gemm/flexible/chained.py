"""The tile for a few rows and large weights that are fetched early, as in a step of decoding.

The blocks then start while earlier kernels still run, on whichever SMs have room. Two of them on
one SM would read at half of the rate, so each may fill an SM unless they outnumber the SMs.
"""

from cutlass import Boolean, Int32

from builder.device.flow import ceil_div, choose
from products import MMA_ROWS, TILE_K

from .cost import FOR_FEW_ROWS, Choice, Problem
from .geometry import SLAB, Tile

MOST_ROWS = 4 * SLAB
FEWEST_WEIGHTS = 5 << 20  # Fewer fit in the stages of half SMs, and so arrive before the wait.


def applies(problem: Problem) -> Boolean:
    return (problem.m <= MOST_ROWS) & (problem.n * problem.k >= FEWEST_WEIGHTS)


def _fits(problem: Problem, parts: int) -> Boolean:
    return ceil_div(problem.n, MMA_ROWS) <= problem.resident[parts]


def takes_whole_sms(problem: Problem) -> Boolean:
    return applies(problem) & _fits(problem, 1)


def choose_tile(problem: Problem) -> Choice:
    """It has as many parts of K as run at once."""
    parts, resident = Int32(1), choose(_fits(problem, 1), 1, 2) * Int32(problem.resident[1])
    for more in (shape.parts for shape in FOR_FEW_ROWS[1:]):
        possible = _fits(problem, more) & (problem.k >= more * TILE_K)
        parts = choose(possible, more, parts)
        resident = choose(possible, problem.resident[more], resident)
    one = Int32(1)
    return Tile(one, Int32(ceil_div(problem.m, SLAB)), one, one, one, parts, one), resident
