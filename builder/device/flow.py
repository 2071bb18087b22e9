"""Branches and loops for plain Python, whose objects the DSL's own cannot carry into them.

All but `pick` also take Python's numbers, and then leave nothing to decide at run time.
"""

from ._tracing import (
    ceil_div,
    choose,
    either,
    fold,
    greatest,
    least,
    pick,
    power_of_two_below,
    repeat,
    when,
)

__all__ = [
    "ceil_div",
    "choose",
    "either",
    "fold",
    "greatest",
    "least",
    "pick",
    "power_of_two_below",
    "repeat",
    "when",
]
