"""Finds tensors that the runtime would refuse even at their smallest."""

import math
from collections.abc import Mapping

from runtime._formats.signature import (
    MAX_NARROW_SPAN,
    Dim,
    TensorRule,
    compact_strides,
    may_overlap,
)


def _least(dim: Dim, floor: int) -> int:
    return -(-max(dim.min, floor) // dim.multiple_of) * dim.multiple_of


def layout_problem(rule: TensorRule, dims: Mapping[str, Dim], is_only_output: bool) -> str | None:
    # A call whose only output is empty launches nothing, so it is of no use to a variant.
    shape = tuple(
        [n if isinstance(n, int) else _least(dims[n], is_only_output) for n in rule.shape]
    )
    if rule.strides is None and math.prod(shape) <= MAX_NARROW_SPAN:
        return None
    if 0 in shape:
        return None
    terms = compact_strides(shape) if rule.strides is None else rule.strides
    fixed, span = [], 1
    for term, extent in zip(terms, shape, strict=True):
        if isinstance(term, int):
            fixed += [(term, extent)] * (extent > 1)
            span += term * (extent - 1)
        elif not (rule.large and dims[term].bits == 64):
            span += _least(dims[term], 0) * (extent - 1)
    if span <= MAX_NARROW_SPAN and not (rule.written and may_overlap(fixed)):
        return None
    smallest = f"with shape {list(shape)} and strides [{', '.join(map(str, terms))}]"
    if span > MAX_NARROW_SPAN:
        return (
            f"expected a span of at most {MAX_NARROW_SPAN} elements, got {span} {smallest}. "
            "Give it `large: true` and a free outer stride, as in `strides: [_, 1]`."
        )
    return (
        f"expected a written tensor that does not overlap itself, but it does {smallest}. "
        "Make each stride at least the span of the axes with smaller strides."
    )
