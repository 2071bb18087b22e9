"""Puts the names that `--size` gives into calls that have only numbers, by the specs' names."""

import copy
import functools
import math
from collections.abc import Collection
from typing import Any

from .._arguments.folding import trailing_axes
from .._formats.dtypes import DTYPES
from .._formats.family import Family


@functools.lru_cache(64)
def size_places(family: Family) -> dict[tuple[str, int, int], str]:
    """The dim at each leaf, rank and axis, and each integer scalar with a rank and axis of -1."""
    places = {}
    for variant in family.variants():
        signature = variant.plan.signature
        for rule in signature.tensors:
            for axis, term in enumerate(rule.shape):
                if isinstance(term, str) and term.isidentifier():
                    places[rule.name, len(rule.shape), axis] = term
        for scalar in signature.scalars:
            if not DTYPES[scalar.dtype].is_float:
                places[scalar.name, -1, -1] = scalar.name
    return places


def _fold(tensor: Any, trailing: int) -> None:
    """So that a leading dim has one place to go. Strides would no longer fit."""
    if isinstance(tensor, dict) and "strides" not in tensor and type(tensor.get("shape")) is list:
        lead = tensor["shape"][: max(len(tensor["shape"]) - trailing, 0)]
        if len(tensor["shape"]) >= trailing and all(type(n) is int and n >= 0 for n in lead):
            tensor["shape"][: len(lead)] = [math.prod(lead)]


def with_names(args: dict[str, Any], family: Family, names: Collection[str]) -> dict[str, Any]:
    places = {place: name for place, name in size_places(family).items() if name in names}
    args = copy.deepcopy(args)
    leaves = dict(args)
    for name, value in args.items():
        if isinstance(value, list):
            leaves |= {f"{name}[{index}]": item for index, item in enumerate(value)}
    for group in trailing_axes(family.interface):
        for leaf, trailing in group.items():
            _fold(leaves.get(leaf), trailing)
    for (leaf, rank, axis), name in places.items():
        value = leaves.get(leaf)
        shape = value.get("shape") if isinstance(value, dict) else None
        if rank < 0 and type(value) is int:
            args[leaf] = name
        elif isinstance(shape, list) and len(shape) == rank and type(shape[axis]) is int:
            shape[axis] = name
    return args
