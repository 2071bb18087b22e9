"""Branches and loops for plain Python, whose objects the DSL's own cannot carry into them.

Each also takes Python's numbers, and then leaves nothing to decide at run time.
"""

from ._tracing import choose, either, fold, greatest, least, repeat, when

__all__ = ["choose", "either", "fold", "greatest", "least", "repeat", "when"]
