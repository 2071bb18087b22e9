"""Doubles as whole numbers in the same order, so that their ranges compare like any other."""

import bisect
import functools
import math

from runtime._formats.operations import bits_to_float, float_to_bits

_SHIFT = float_to_bits("f64", 1.0) - 1  # Searches start from 1, which then stands for 1.0.


def rank_of(value: float) -> int:
    bits = float_to_bits("f64", abs(value))
    return (-bits if value < 0 else bits) - _SHIFT


LOWEST, NAN = rank_of(-math.inf), rank_of(math.inf) + 1


def float_at(rank: int) -> float:
    return math.copysign(bits_to_float("f64", abs(rank + _SHIFT)), rank + _SHIFT)


@functools.cache
def greatest_finite(dtype: str) -> float:
    """The greatest double that does not round to infinity."""

    def overflows(rank: int) -> bool:
        return math.isinf(bits_to_float(dtype, float_to_bits(dtype, float_at(rank))))

    return float_at(bisect.bisect_left(range(NAN), True, key=overflows) - 1)
