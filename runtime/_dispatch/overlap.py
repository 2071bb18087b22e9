"""Refuses a call whose written tensors share memory with others. native/overlap.c is its twin."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from .._arguments.tensor import Tensor, Values
from .._errors import OverlapError
from .._formats.dtypes import DTYPES
from .._formats.family import Family
from .._formats.index import TENSOR_KINDS, Argument, Interface
from .._records import Record

_STEP_LIMIT = 1 << 14  # Views that take longer to tell apart count as overlapping.

Axis = tuple[int, int]  # a stride in bits, which packed dtypes need, and the last index


class Pair(Record):
    """Two leaves that must be kept apart."""

    written: str
    other: str
    may_be_same_view: bool


def pairs_to_check(interface: Interface) -> list[Pair]:
    sharing = interface.sharing
    leaves = [
        (argument, position, leaf)
        for argument in interface.arguments
        if argument.kind in TENSOR_KINDS and not (sharing and argument.name in sharing.unchecked)
        for position, leaf in enumerate(argument.leaves)
    ]

    def declares(one: Argument, other: Argument) -> bool:
        return sharing is not None and other.name in sharing.in_place.get(one.name, ())

    pairs = []
    for (a, i, first), (b, j, second) in itertools.combinations(leaves, 2):
        in_step = i == j or None in (a.items, b.items)  # Two lists go item by item.
        allowed = sharing is None or (in_step and (declares(a, b) or declares(b, a)))
        if b.kind != "input":
            pairs.append(Pair(second, first, allowed))
        elif a.kind != "input":
            pairs.append(Pair(first, second, allowed))
    return pairs


def unproven_pairs(interface: Interface) -> list[tuple[str, str]]:
    """Each written leaf with each input that may overlap it with no `in_place` to vouch for it."""
    sharing = interface.sharing
    return [
        pair
        for written, read in itertools.product(interface.arguments, repeat=2)
        if written.kind in ("output", "inout") and read.kind == "input"
        if sharing is None or {written.name, read.name} & set(sharing.unchecked)
        for pair in itertools.product(written.leaves, read.leaves)
    ]


def is_same_view(a: Tensor, b: Tensor) -> bool:
    def form(tensor: Tensor) -> object:
        strides = [step * (n > 1) for n, step in zip(tensor.shape, tensor.strides, strict=True)]
        return tensor.address, DTYPES[tensor.dtype].bits, tensor.shape, strides

    return form(a) == form(b)


def _footprint(tensor: Tensor) -> tuple[int, list[Axis]]:
    """Its lowest bit, and the axes that lead from there to all the others."""
    size = DTYPES[tensor.dtype].bits
    steps = [(step * size, n - 1) for n, step in zip(tensor.shape, tensor.strides, strict=True)]
    lowest = 8 * tensor.address + sum(step * last for step, last in steps if step < 0)
    return lowest, [(abs(step), last) for step, last in (*steps, (1, size - 1)) if step and last]


def _reach(axes: Sequence[Axis]) -> int:
    return sum(stride * last for stride, last in axes)


def _merged(axes: Sequence[Axis]) -> list[Axis]:
    """Widest first. Two axes become one where together they reach every multiple of a stride."""
    merged: list[Axis] = []
    for stride, last in sorted(axes):
        if (
            merged
            and stride % (inner := merged[-1][0]) == 0
            and stride // inner <= merged[-1][1] + 1
        ):
            merged[-1] = (inner, merged[-1][1] + stride // inner * last)
        else:
            merged.append((stride, last))
    return merged[::-1]


def _may_sum_to(axes: Sequence[Axis], total: int) -> bool:
    """Whether some index on each axis makes the offsets add up to `total`."""
    rests = [_reach(axes[depth + 1 :]) for depth in range(len(axes))]
    # The wide axes move only in multiples of their gcd, and the others must make up the rest.
    divisors = itertools.accumulate((stride for stride, _ in axes), math.gcd)
    if any(total % divisor > rest for divisor, rest in zip(divisors, rests, strict=True)):
        return False
    steps = itertools.count()

    def search(depth: int, left: int) -> bool:
        if depth == len(axes):
            return left == 0
        stride, last = axes[depth]
        indices = range(max(-((rests[depth] - left) // stride), 0), min(left // stride, last) + 1)
        return any(
            next(steps) >= _STEP_LIMIT or search(depth + 1, left - n * stride) for n in indices
        )

    return search(0, total)


def share_memory(a: Tensor, b: Tensor) -> bool:
    if 0 in a.shape or 0 in b.shape:
        return False
    (low_a, axes_a), (low_b, axes_b) = _footprint(a), _footprint(b)
    # Counted down from b's highest bit, its axes add to a's instead of opposing them.
    distance = low_b + _reach(axes_b) - low_a
    axes = axes_a + axes_b
    return 0 <= distance <= _reach(axes) and _may_sum_to(_merged(axes), distance)


def _error(family: Family, pair: Pair, written: Tensor, other: Tensor) -> OverlapError:
    name, other_name = (leaf.partition("[")[0] for leaf in pair[:2])
    remedy = f"Give {pair.written} memory of its own"
    if is_same_view(written, other):
        found = "the very same view for both"
        if name != other_name:
            remedy += (
                f"; if the kernel can work in place, give {name} `in_place: [{other_name}]` in "
                f"{family.interface.spec} and build again"
            )
    else:
        found = " and ".join(
            f"shape {list(t.shape)} with strides {list(t.strides)} at {t.address:#x}"
            for t in (written, other)
        )
        remedy += ", or pass the very same view for both" * pair.may_be_same_view
    message = (
        f"{family.name}: {pair.written} is written, so expected it to share no memory with "
        f"{pair.other}, got {found}. {remedy}."
    )
    return OverlapError(message, pair.written, pair.other)


def check_overlap(family: Family, pairs: Sequence[Pair], values: Values) -> None:
    for pair in pairs:
        a, b = values[pair.written], values[pair.other]
        if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
            continue
        if share_memory(a, b) and not (pair.may_be_same_view and is_same_view(a, b)):
            raise _error(family, pair, a, b)
