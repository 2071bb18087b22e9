"""Doubles as whole numbers in the same order, so that their ranges compare like any other."""

import bisect
import functools
import math

from runtime._formats.dtypes import DTYPES
from runtime._formats.operations import FLOAT_FORMATS, bits_to_float, float_to_bits

from .terms import FALSE, Operator, Term, opaque, within

_SHIFT = float_to_bits("f64", 1.0) - 1  # Searches start from 1, which then stands for 1.0.


def rank_of(value: float) -> int:
    bits = float_to_bits("f64", abs(value))
    return (-bits if value < 0 else bits) - _SHIFT


LOWEST, NAN = rank_of(-math.inf), rank_of(math.inf) + 1


def float_at(rank: int) -> float:
    return math.copysign(bits_to_float("f64", abs(rank + _SHIFT)), rank + _SHIFT)


@functools.lru_cache(1024)
def _ranks_rounding_to(dtype: str, value: float) -> tuple[int, int]:
    """The first that rounds to no less, and the last that rounds to no more."""

    def rounded(rank: int) -> float:
        return bits_to_float(dtype, float_to_bits(dtype, float_at(rank)))

    zero = rank_of(0.0)
    halves = range(LOWEST, zero), range(zero, NAN)  # One range would be too long for `bisect`.
    first = LOWEST + sum(bisect.bisect_left(half, value, key=rounded) for half in halves)
    return first, LOWEST + sum(bisect.bisect_right(half, value, key=rounded) for half in halves) - 1


def greatest_finite(dtype: str) -> float:
    """The greatest double that does not round to infinity."""
    return float_at(_ranks_rounding_to(dtype, math.inf)[0] - 1)


@functools.cache
def rounding(dtype: str, from_rank: bool) -> Operator:
    """Gives the bits of a scalar that is passed as a double, or else as an integer."""
    convert = float_at if from_rank else float
    return opaque(lambda n: float_to_bits(dtype, convert(n)), DTYPES[dtype].bits)


def comparison(name: str, scalar: Term, limit: float, limit_first: bool) -> Term | None:
    """`feq`, `flt` or `fle` as a range of ranks, if the term is a rounded double."""
    for dtype in FLOAT_FORMATS:
        if scalar.operator is rounding(dtype, True):
            if math.isnan(limit):
                return FALSE
            (low, high), strict = _ranks_rounding_to(dtype, limit), name == "flt"
            if name != "feq" and limit_first:
                low, high = high + 1 if strict else low, NAN - 1
            elif name != "feq":
                low, high = LOWEST, low - 1 if strict else high
            return within(scalar.operands[0], low, high)
    return None
